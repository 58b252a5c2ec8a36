"""Refusals of a node for what its neighbours do with it, asked once of the whole graph."""

import math
import operator

import torch
from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import op_name, tensors_of, value_of
from fxsplit_backend.ir.eligibility import HALVES, MAX_GROWTH
from fxsplit_backend.ir.memory import strided_view
from fxsplit_backend.ir.value import Unsupported

aten = torch.ops.aten
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_LOGARITHMS = (aten.log, aten.log2, aten.log10)
_ROUNDING = (aten.floor, aten.ceil, aten.trunc)
_SCALING = (aten.mul, aten.div, aten.add, aten.sub, aten.rsub, aten.neg, aten.clamp)
#: How many steps of scaling are followed from a logarithm.
_REACH = 4
#: The key in `meta` for a node whose result is known to hold an integer that no engine can.
_LARGE = "fxsplit_large"
#: The key in `meta` for the steps from such a logarithm to the `where` that discards its infinity.
_BUCKET = "fxsplit_bucket"
_BUCKETING = (*_SCALING, *_ROUNDING, aten._to_copy, aten.minimum, aten.maximum, aten.where)
_BOUNDING = (aten.remainder, aten.fmod, aten.bitwise_and, aten.argmax, aten.argmin)


def require_fitting_context(node: Node) -> None:
    if _meets_a_large_constant(node):
        raise Unsupported("it computes with an integer constant that is too large for the engine")
    if _rounds_on_purpose(node):
        raise Unsupported("it is there to round, and the engine computes half precision in float32")
    if _operator(node) in _LOGARITHMS and _is_cut_off(node, _REACH) and not _is_folded(node):
        node.meta[_BUCKET] = True
        raise Unsupported("it is cut to a whole number, which the engine's last digit could change")
    if _operator(node) in _BUCKETING and any(_BUCKET in n.meta for n in node.all_input_nodes):
        if _operator(node) is not aten.where:
            node.meta[_BUCKET] = True
        raise Unsupported("it makes a whole number of a logarithm, which is infinite for 0")


def _operator(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _meets_a_large_constant(node: Node) -> bool:
    """Such a constant, and what is made from it, would trip a guard on every call."""
    if not tensors_of(node):
        return False
    integers = any(tensor.dtype is torch.int64 for tensor in tensors_of(node))
    numbers = [arg for arg in node.args if isinstance(arg, int)]
    own = integers and "slice" not in op_name(node) and any(abs(n) >= 2**31 for n in numbers)
    large = own or any(map(_is_large, node.all_input_nodes))
    node.meta[_LARGE] = large and integers and _operator(node) not in _BOUNDING
    return large


def _is_large(source: Node) -> bool:
    if source.op != "get_attr":
        return bool(source.meta.get(_LARGE))
    literal = operator.attrgetter(str(source.target))(source.graph.owning_module)
    if type(literal) is not torch.Tensor or literal.dtype is not torch.int64 or not literal.is_cpu:
        return False
    array = strided_view(literal)
    return bool(((array >= 2**24) | (array <= -(2**24))).any())


def _cast_to(node: Node) -> torch.dtype | None:
    if node.target not in _CASTS:
        return None
    dtype: torch.dtype = value_of(node).dtype
    return None if dtype == value_of(node.all_input_nodes[0]).dtype else dtype


def _rounds_on_purpose(node: Node) -> bool:
    return _cast_to(node) in HALVES and bool(node.users) and all(map(_cast_to, node.users))


def _is_cut_off(node: Node, reach: int) -> bool:
    """Buckets of relative positions, as in T5, have their borders at exact logarithms."""
    return any(
        _operator(user) in _ROUNDING
        or _cast_to(user) in (torch.int32, torch.int64)
        or (reach and _operator(user) in _SCALING and _is_cut_off(user, reach - 1))
        for user in node.users
    )


def _is_folded(node: Node) -> bool:
    """Whether PyTorch will compute it, once, because it depends on no argument."""
    seen, pending = {node}, [node]
    while pending:
        fresh = [source for source in pending.pop().all_input_nodes if source not in seen]
        if any(source.op == "placeholder" for source in fresh):
            return False
        seen.update(fresh)
        pending += fresh
    return math.prod(map(_torch.hint, value_of(node).shape)) <= MAX_GROWTH
