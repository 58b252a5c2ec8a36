"""Estimates of a node's arithmetic and of its result's size, at the traced shapes."""

import math
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils.flop_counter import flop_registry

from fxsplit_backend import _torch
from fxsplit_backend._torch.recurrent import RECURRENT
from fxsplit_backend.graph.values import (
    GROUPED_PRODUCTS,
    is_call,
    makes_view,
    tensors_of,
    unpacked_from,
    value_of,
)

#: The key in `meta` for FLOPs that were counted while a plain FX node ran.
FLOPS = "fxsplit_flops"

#: The one model of the machine: rough rates of a core, to tell microseconds from milliseconds.
FLOPS_A_SECOND, BYTES_A_SECOND, OPERATORS_A_SECOND = 5e10, 5e9, 2.5e5


def flops(node: Node) -> int:
    """Exact for matrix products, convolutions and attention; otherwise one for each result."""
    if FLOPS in node.meta:
        return int(node.meta[FLOPS])
    if not is_call(node) or unpacked_from(node) is not None:
        return 0
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    return operator_flops(node.target, args, kwargs, value_of(node))


def operator_flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    if makes_view(op):
        return 0
    packet = getattr(op, "overloadpacket", None)
    results = [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    if any(tensor.is_nested for tensor in results):
        return sum(_torch.hint(tensor.numel()) for tensor in results)
    if packet is _CPU_ATTENTION:
        query, key, value = (tensor.shape for tensor in _concrete(args[:3]))
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if op in RECURRENT.values():
        matrices = sum(_elements(weight) for weight in args[2] if weight.dim() == 2)
        return 2 * matrices * math.prod(map(_torch.hint, args[0].shape[:2]))
    is_grouped = str(op) in GROUPED_PRODUCTS and args[1].dim() == 3
    if is_grouped or str(packet) in _QUANTIZED_PRODUCTS:
        return 2 * _elements(results[0]) * _torch.hint(args[0].shape[-1])
    if packet in flop_registry:
        named = {name: _concrete(value) for name, value in kwargs.items() if name != "out"}
        return int(flop_registry[packet](*_concrete(args), **named, out_val=_concrete(result)))
    return sum(map(_elements, results))


def result_bytes(node: Node) -> int:
    return sum(_elements(tensor) * tensor.element_size() for tensor in tensors_of(node))


def _elements(tensor: torch.Tensor) -> int:
    return math.prod(map(_torch.hint, tensor.shape))


def _concrete(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_concrete(item) for item in value]
    if isinstance(value, torch.Tensor):
        return torch.empty([_torch.hint(size) for size in value.shape], device="meta")
    return _torch.hint(value) if isinstance(value, torch.SymInt) else value


_QUANTIZED_PRODUCTS = (
    *("aten._int_mm", "aten._weight_int8pack_mm", "aten._weight_int4pack_mm"),
    *("aten._weight_int4pack_mm_for_cpu", "aten._dyn_quant_matmul_4bit", "quantized.linear"),
    *("quantized.linear_dynamic", "onednn.qlinear_pointwise"),
)
_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
