"""Compares an engine's results with the host's, and tells a fault from rounding."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.verify.measures import relative_error, same_number, signature
from fxsplit_backend.verify.rounding import RoundingProbe
from fxsplit_backend.verify.uninitialised import arbitrary_elements, initialised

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


def tolerance_of(module: GraphModule) -> float:
    """The error allowed without question, by the coarsest floats in the graph."""
    tensors = [tensor for node in module.graph.nodes for tensor in tensors_of(node)]
    dtypes = {t.dtype.to_real() if t.is_complex() else t.dtype for t in tensors}
    return next((t for dtype, t in _TOLERANCES.items() if dtype in dtypes), _FLOAT64_TOLERANCE)


def difference(
    module: GraphModule,
    args: Sequence[Any],
    got: Sequence[Any],
    rewind: Callable[[], None] = lambda: None,
) -> str | None:
    """How the worst wrong result differs, in words, or None if rounding explains every difference.

    After `rewind()`, the graph draws the random numbers that the engine drew for `got`.
    """
    arbitrary, module = arbitrary_elements(module, args, rewind), initialised(module, 0)
    rewind()
    want = module.forward(*args)
    tolerance = tolerance_of(module)
    got = [_ignoring(arbitrary.get(i), *pair) for i, pair in enumerate(zip(got, want, strict=True))]
    errors = dict(enumerate(map(relative_error, got, want)))
    allowed = {i: tolerance if _is_inexact(want[i]) else 0.0 for i in errors}
    wrong = [i for i in errors if errors[i] > allowed[i]]
    if not wrong:
        return None

    probe = RoundingProbe(module, args)
    for pattern in range(2):
        rewind()
        shaken = probe.smooth(pattern) if wrong else None
        if shaken is None:
            break
        for i in wrong:
            noise = relative_error(shaken[i], want[i])
            allowed[i] = max(allowed[i], _NOISE_MARGIN * noise if noise < math.inf else 0.0)
        wrong = [i for i in wrong if errors[i] > allowed[i]]
    if wrong and probe.decisions:
        tipped = []
        for pattern, sign in itertools.product(range(2), (1, -1)):
            rewind()
            tipped.append(probe.tipped(pattern, sign * _PUSH * tolerance))
        runs = [run for run in tipped if run is not None]
        if any(_rounds_to_bytes(node) for node in probe.decisions):
            for i in filter(lambda i: _is_inexact(want[i]), wrong):
                moved = filter(math.isfinite, (relative_error(run[i], want[i]) for run in runs))
                allowed[i] = max(allowed[i], _CASCADE_MARGIN * max(moved, default=0.0))
        wrong = [i for i in wrong if errors[i] > allowed[i]]
        wrong = [i for i in wrong if not _tipped(got[i], want[i], [r[i] for r in runs], allowed[i])]
    if not wrong:
        return None
    worst = max(wrong, key=errors.__getitem__)
    return _in_words(got[worst], want[worst], errors[worst], allowed[worst])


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
        moved = torch.stack([(other - want).abs().nan_to_num(0) for other in others]).amax(0)
        size = want.abs().nan_to_num(0, 0, 0)
        excused = moved > allowed / _NOISE_MARGIN * (size + size.median())
        excused &= (got - want).abs() <= _NOISE_MARGIN * moved.max()
        return relative_error(torch.where(excused, want, got), want) <= allowed
    excused = torch.stack([other != want for other in others]).any(0)
    return int(((got != want) & ~excused).sum()) <= _MISSED * int(excused.sum())


def _in_words(got: Any, want: Any, error: float, allowed: float) -> str:
    tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    if not tensors or signature(got) != signature(want):
        return f"gives {_kind(got)} where PyTorch gives {_kind(want)}"
    if not _is_inexact(want):
        count = round(error * want.numel())
        return f"differs from PyTorch in {count} of {want.numel()} elements (error {error:.1e})"
    special = " in its NaNs or infinities" if error == math.inf else ""
    return f"differs from PyTorch by {error:.1e}{special} (allowed {allowed:.0e})"


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
