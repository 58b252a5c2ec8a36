"""Compares an engine's results with the host's, and tells a fault from rounding."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend._torch.host import once_per_module
from fxsplit_backend.graph.values import is_call, op_name, tensors_of
from fxsplit_backend.verify.measures import relative_error, same_number, signature
from fxsplit_backend.verify.rounding import RoundingProbe, Smooth, Tipped, computed_in
from fxsplit_backend.verify.side_by_side import Variation, side_by_side
from fxsplit_backend.verify.uninitialised import arbitrary_elements, fillings, is_scratch

_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4}
_FLOAT64_TOLERANCE = 1e-9
#: An error up to this many times the host's own sensitivity to rounding is no fault.
_NOISE_MARGIN = 10
#: Decisions are pushed by this share of the tolerance, which is far more than rounding moves them.
_PUSH = 0.25
#: Of many close decisions the pushes miss a few: up to this share of those that they tipped.
_MISSED = 0.05
#: In a quantized model one tipped rounding tips others, all over the result. So an error up to
#: this many times that of the pushes is no fault, wherever it is.
_CASCADE_MARGIN = 3
#: Stands in a message for the allowed error, which is known last.
_ALLOWED = "<allowed>"


def tolerance_of(module: GraphModule) -> float:
    """The error allowed without question, by the coarsest floats in the graph."""
    dtypes = {computed_in(*kind) for kind in _kinds_of_values(module)}
    return next((t for dtype, t in _TOLERANCES.items() if dtype in dtypes), _FLOAT64_TOLERANCE)


@once_per_module
def _kinds_of_values(module: GraphModule) -> set[tuple[str, torch.dtype, torch.device]]:
    """Each operator's name, with the dtype and device of each of its results."""
    named = ((op_name(node) if is_call(node) else "", node) for node in module.graph.nodes)
    return {(name, t.dtype, t.device) for name, node in named for t in tensors_of(node)}


@dataclass
class _Mismatch:
    """A result that is off by more than rounding has explained so far."""

    got: Any
    error: float
    allowed: float
    words: str


def difference(
    module: GraphModule,
    args: Sequence[Any],
    got: Sequence[Any],
    rewind: Callable[[], None] = lambda: None,
    times: list[float] | None = None,
) -> str | None:
    """How the worst wrong result differs, in words, or None if rounding explains every difference.

    After `rewind()`, the graph draws the random numbers that the engine drew for `got`.
    """
    tolerance, mismatches = tolerance_of(module), {}
    results: Any = module.graph.output_node().args[0]
    rewind()
    for i, want, filled in side_by_side(module, args, fillings(module), times):
        mine = _ignoring(arbitrary_elements(want, filled), got[i], want)
        error, allowed = relative_error(mine, want), tolerance if _is_inexact(want) else 0.0
        if error > allowed and not is_scratch(results[i]):
            mismatches[i] = _Mismatch(mine, error, allowed, _in_words(mine, want, error))
        del want, filled  # Before the next is made.
    if not mismatches:
        return None

    def explain_by(variations: Sequence[Variation], explains: Callable[..., bool]) -> None:
        rewind()
        runs, waiting = side_by_side(module, args, variations), set(mismatches)
        while waiting:
            i, want, others = next(runs)
            waiting.discard(i)
            if i in mismatches and explains(mismatches[i], want, others):
                del mismatches[i]
            del want, others

    probe = RoundingProbe(module)
    for pattern in range(2):
        explain_by([Smooth(probe, pattern)], functools.partial(_is_within, _NOISE_MARGIN))
    if probe.decisions:
        cascades = any(map(_rounds_to_bytes, probe.decisions))
        pushes = itertools.product(range(2), (_PUSH * tolerance, -_PUSH * tolerance))
        explain_by(
            [Tipped(probe, *push) for push in pushes], functools.partial(_is_tipped, cascades)
        )
    if not mismatches:
        return None
    worst = max(mismatches.values(), key=lambda mismatch: mismatch.error)
    return worst.words.replace(_ALLOWED, f"{worst.allowed:.0e}")


def _is_within(margin: float, mismatch: _Mismatch, want: Any, others: Sequence[Any]) -> bool:
    moved = filter(math.isfinite, (relative_error(other, want) for other in others))
    mismatch.allowed = max(mismatch.allowed, margin * max(moved, default=0.0))
    return mismatch.error <= mismatch.allowed


def _is_tipped(cascades: bool, mismatch: _Mismatch, want: Any, others: Sequence[Any]) -> bool:
    if cascades and _is_inexact(want) and _is_within(_CASCADE_MARGIN, mismatch, want, others):
        return True
    return _tipped(mismatch.got, want, others, mismatch.allowed)


def _rounds_to_bytes(node: Node) -> bool:
    return any(tensor.dtype in (torch.int8, torch.uint8) for tensor in tensors_of(node))


def _ignoring(arbitrary: torch.Tensor | None, got: Any, want: Any) -> Any:
    if arbitrary is None or not isinstance(got, torch.Tensor) or signature(got) != signature(want):
        return got
    return torch.where(arbitrary, want, got)


def _tipped(got: Any, want: Any, others: Sequence[Any], allowed: float) -> bool:
    """Whether `got` differs only where a close decision changes the host's own result as much."""
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return any(
            same_number(got, other) for other in others if not isinstance(other, torch.Tensor)
        )
    if any(other.shape != want.shape for other in others):  # A decision gives it its shape.
        return got.dtype == want.dtype and got.dim() == want.dim()
    if not others or signature(got) != signature(want) or want.layout != torch.strided:
        return False
    if _is_inexact(want):
        moved = functools.reduce(torch.maximum, ((o - want).abs().nan_to_num(0) for o in others))
        size = want.abs().nan_to_num(0, 0, 0)
        excused = moved > allowed / _NOISE_MARGIN * (size + size.median())
        excused &= (got - want).abs() <= _NOISE_MARGIN * moved.max()
        return relative_error(torch.where(excused, want, got), want) <= allowed
    excused = torch.stack([other != want for other in others]).any(0)
    return int(((got != want) & ~excused).sum()) <= _MISSED * int(excused.sum())


def _in_words(got: Any, want: Any, error: float) -> str:
    tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    if not tensors or signature(got) != signature(want):
        return f"gives {_kind(got)} where PyTorch gives {_kind(want)}"
    if not _is_inexact(want):
        count = round(error * want.numel())
        return f"differs from PyTorch in {count} of {want.numel()} elements (error {error:.1e})"
    special = " in its NaNs or infinities" if error == math.inf else ""
    return f"differs from PyTorch by {error:.1e}{special} (allowed {_ALLOWED})"


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
