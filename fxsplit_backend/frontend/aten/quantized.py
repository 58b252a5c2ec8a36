"""PT2E's quantize and dequantize operators, as the ATen arithmetic that their kernels do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxsplit_backend.graph.values import value_of

_NAMESPACE = "quantized_decomposed"


def decompositions_for(graph: GraphModule) -> dict[Any, Callable[..., Any]]:
    """The operators exist only once something has imported them, as this graph may have."""
    if not any(str(node.target).startswith(f"{_NAMESPACE}.") for node in graph.graph.nodes):
        return {}
    ops = getattr(torch.ops, _NAMESPACE)
    found: dict[Any, Callable[..., Any]] = {
        ops.dequantize_per_channel.default: _dequantize_channels,
        ops.choose_qparams.tensor: _choose,
    }
    for overload in ("default", "tensor"):
        found[getattr(ops.quantize_per_tensor, overload)] = _quantize
        found[getattr(ops.dequantize_per_tensor, overload)] = _dequantize
    return found


def _in_float32(number: Any) -> Any:
    return number.to(torch.float32).reshape(()) if isinstance(number, Tensor) else number


def _quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int, dtype: torch.dtype) -> Any:
    if dtype.is_floating_point:
        return NotImplemented
    steps = torch.round(x.float() * (1.0 / _in_float32(scale)))
    return torch.clamp(steps + _in_float32(zero), low, high).to(dtype)


def _dequantize(codes: Tensor, scale: Any, zero: Any, *_range: Any, out_dtype: Any = None) -> Any:
    if out_dtype not in (None, torch.float32):
        return NotImplemented
    return (codes.float() - _in_float32(zero)) * _in_float32(scale)


def _dequantize_channels(
    codes: Tensor, scales: Tensor, zeros: Any, axis: int, *_range: Any, out_dtype: Any = None
) -> Any:
    if out_dtype not in (None, torch.float32) or scales.dtype is not torch.float32:
        return NotImplemented
    shape = [-1 if i == axis % codes.dim() else 1 for i in range(codes.dim())]
    return (codes if zeros is None else codes - zeros.view(shape)) * scales.view(shape)


def _choose(x: Tensor, low: int, high: int, eps: float, _dtype: torch.dtype) -> Any:
    if x.dtype is not torch.float32:
        return NotImplemented
    least, most = x.amin().clamp_max(0), x.amax().clamp_min(0)
    scale = ((most - least) / float(high - low)).clamp_min(eps)
    zero = (low - torch.round(least / scale)).clamp(low, high)
    return scale.reshape(1).double(), zero.reshape(1).long()


def without_float64_scales(graph: GraphModule) -> None:
    """A scale is widened only to be narrowed again, and no engine has float64."""
    for narrow in graph.graph.find_nodes(
        op="call_function", target=torch.ops.aten._to_copy.default
    ):
        wide = narrow.args[0]
        if wide.target is narrow.target and value_of(wide).dtype is torch.float64:
            source = wide.args[0]
            is_inner = all(user.op != "output" for user in narrow.users)
            if is_inner and value_of(source).dtype is value_of(narrow).dtype is torch.float32:
                narrow.replace_all_uses_with(source)
                graph.graph.erase_node(narrow)
                if not wide.users:
                    graph.graph.erase_node(wide)
    graph.recompile()
