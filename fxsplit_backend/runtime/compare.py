"""Measures how far an engine's results are from the host's, and tells a fault from rounding."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from fxsplit_backend import _torch
from fxsplit_backend.plan.values import is_weight, op_name, tensors_of

_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4}
_FLOAT64_TOLERANCE = 1e-9
#: An error up to this many times the host's own sensitivity to rounding is no fault.
_NOISE_MARGIN = 10
#: Values this large are masks, and say nothing about the scale of the others.
_MASK = 1e30

_ROUNDS = re.compile(
    r"mm\.|convolution|attention|norm|softmax|sum|mean|var|exp\.|log|tan|sig|elu|silu|erf|sin|cos"
    r"|pow|sqrt|div|mul|add|sub"
)


def relative_error(got: Any, want: Any) -> float:
    """The largest |got - want| / (|want| + the root mean square of want).

    For integers and booleans it is the share of elements that differ. A different shape, dtype, or
    pattern of NaNs and infinities is an infinite error.
    """
    if not isinstance(want, torch.Tensor):
        return 0.0 if not isinstance(got, torch.Tensor) and _same(got, want) else math.inf
    if not isinstance(got, torch.Tensor) or _signature(got) != _signature(want):
        return math.inf
    if want.numel() == 0 or want.is_meta:
        return 0.0
    got, want = (t.detach().to_dense().resolve_conj() for t in (got, want))
    if want.is_complex():
        got, want = torch.view_as_real(got), torch.view_as_real(want)
    if not want.is_floating_point():
        return float((got != want).sum()) / want.numel()
    if want.element_size() < 4:
        got, want = got.float(), want.float()
    size = want.abs()
    if not bool(size.max() < _MASK):
        special = ~want.isfinite()
        if not torch.allclose(got[special], want[special], equal_nan=True):
            return math.inf
        got, want = got.masked_fill(special, 0), want.masked_fill(special, 0)
        size = want.abs()
    ordinary = size.masked_fill(size >= _MASK, 0)
    scale = float(torch.linalg.vector_norm(ordinary, dtype=torch.float64)) / want.numel() ** 0.5
    tiny = torch.finfo(want.dtype).tiny
    error = float((got - want).abs_().div_(size.add_(max(scale, tiny))).max())
    return math.inf if math.isnan(error) else error


def _same(got: Any, want: Any) -> bool:
    return bool(got == want or (got != got and want != want))


def _signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def excess(
    module: GraphModule, got: Sequence[Any], want: Sequence[Any], shake: Callable[[], Any]
) -> tuple[float, float] | None:
    """The worst (error, allowed error) among the results that are wrong, or None if none is.

    `shake` gives the `shaken_results`, which are needed only past the plain tolerance.
    """
    dtypes = {tensor.dtype for node in module.graph.nodes for tensor in tensors_of(node)}
    tolerance = next((t for dtype, t in _TOLERANCES.items() if dtype in dtypes), _FLOAT64_TOLERANCE)
    if torch.complex64 in dtypes:
        tolerance = max(tolerance, _TOLERANCES[torch.float32])
    results: Any = module.graph.output_node().args[0]
    arbitrary = _uninitialised(module)
    wrong = {}
    for index, node in enumerate(results):
        error = 0.0 if node in arbitrary else relative_error(got[index], want[index])
        allowed = tolerance if _is_inexact(want[index]) else 0.0
        if error > allowed:
            wrong[index] = (error, allowed)
    if wrong and (shaken := shake()) is not None:
        for index, (error, _) in list(wrong.items()):
            noise = relative_error(shaken[index], want[index])
            if error <= _NOISE_MARGIN * noise < math.inf:
                del wrong[index]
    return max(wrong.values(), default=None)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _uninitialised(module: GraphModule) -> set[Node]:
    """Results of `empty` that nothing has overwritten as a whole."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        name = op_name(node)
        inherits = node.args and isinstance(node.args[0], Node) and node.args[0] in found
        if name.startswith(("aten.empty", "aten.new_empty")) or (
            inherits and not name.startswith(("aten.copy.", "aten.fill.", "aten.zero."))
        ):
            found.add(node)
    return found


def shaken_results(module: GraphModule, args: Sequence[Any]) -> Any:
    """What the host gives when it rounds differently: a measure of the graph's sensitivity."""
    try:
        return _Shaken(module).run(*args)
    except (RuntimeError, IndexError):  # The wobble moved an index out of range.
        return None


class _Shaken(Interpreter):
    """Runs a graph with each rounded value off by a few units in its last place."""

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        given = node.op == "placeholder" and not is_weight(node)
        if given or (node.op == "call_function" and _ROUNDS.search(op_name(node))):
            return _torch.tree_map_only(torch.Tensor, _wobble, result)
        return result


def _wobble(tensor: torch.Tensor) -> torch.Tensor:
    """The wobble is a function of the value: it draws no random number, and keeps ties tied."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or 0 in tensor.stride():
        return tensor
    wide = tensor.double()
    step = torch.finfo(tensor.dtype).eps * (4 if tensor.element_size() >= 4 else 1)
    shaken = wide * (1 + step * torch.sin(torch.frexp(wide).mantissa * 1e9))
    # Whole numbers are masks, counts and positions, which no engine rounds.
    return torch.empty_like(tensor).copy_(torch.where(wide == wide.round(), wide, shaken))
