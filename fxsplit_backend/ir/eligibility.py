"""What no rule can help, whatever the operator."""

import itertools

import torch
from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_opaque, is_random, tensors_of, value_of, why_opaque
from fxsplit_backend.ir.memory import NUMPY_DTYPES
from fxsplit_backend.ir.value import BOOL, FLOAT, INT, Kind, Unsupported

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
#: Work on constants is done once, by PyTorch, unless it adds more than this many elements.
MAX_GROWTH = 1 << 22


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype not in NUMPY_DTYPES:
        raise Unsupported(f"the engine has no {str(dtype).removeprefix('torch.')}")
    return BOOL if dtype is torch.bool else FLOAT if dtype.is_floating_point else INT


def require_eligible(node: Node) -> None:
    reason = next(filter(None, (rule(node) for rule in _RULES)), None)
    if reason is not None:
        raise Unsupported(reason)


def _inputs(node: Node) -> list[torch.Tensor]:
    return [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]


def _is_empty(tensor: torch.Tensor) -> bool:
    return any(_torch.expression(size) == 0 for size in tensor.shape)


def _opaque(node: Node) -> str | None:
    return why_opaque(node) or "the engine has no such operator" if is_opaque(node) else None


def _effects(node: Node) -> str | None:
    if is_random(node):
        return "random numbers have to come from torch's generator"
    return "it writes in place" if _torch.mutates(node.target) else None


def _is_of_a_meta_model(node: Node) -> bool:
    """A preview takes its tensors for the CPU's. Elsewhere they are meant to have no data."""
    inputs = itertools.takewhile(lambda each: each.op == "placeholder", node.graph.nodes)
    return any(tensor.is_meta for each in inputs for tensor in tensors_of(each))


def _tensors(node: Node) -> str | None:
    for tensor in (*_inputs(node), *tensors_of(node)):
        kind_of(tensor.dtype)
        if tensor.device.type != "cpu" and not (tensor.is_meta and _is_of_a_meta_model(node)):
            return f"the engine takes tensors from the CPU, not from {tensor.device.type}"
        if tensor.is_nested:
            return "the engine has no nested tensors"
        if tensor.layout != torch.strided:
            return f"the engine has no {tensor.layout} tensors"
    return None


def _data_dependent(node: Node) -> str | None:
    tags = getattr(node.target, "tags", ())
    if node.meta.get("unbacked_bindings") or torch.Tag.data_dependent_output in tags:
        return "its result or the result's shape has to be read from the data"
    return None


def _not_a_size(node: Node) -> str | None:
    scalar = isinstance(value_of(node), torch.SymFloat | torch.SymBool | float | bool)
    return "Python computes it in float64 or as a bool" if scalar else None


def _reads_nothing(node: Node) -> str | None:
    """Engines disagree about the sum, the mean and the product of nothing."""
    results = tensors_of(node)
    only_shape = node.target is aten.cat.default or "new_" in str(node.target)
    if not results or only_shape or not any(map(_is_empty, _inputs(node))):
        return None
    one_empty_result = isinstance(value_of(node), torch.Tensor) and _is_empty(results[0])
    return None if one_empty_result else "one of its inputs has no elements"


def _checks_values(node: Node) -> str | None:
    if getattr(node.target, "overloadpacket", None) in _CHECKED_BY_KERNEL:
        return "PyTorch's kernel rejects values that torch's definition of it lets through"
    return None


_CHECKED_BY_KERNEL = (aten.binary_cross_entropy, aten.max_unpool2d, aten.max_unpool3d)
_RULES = (_opaque, _effects, _tensors, _data_dependent, _not_a_size, _reads_nothing, _checks_values)
