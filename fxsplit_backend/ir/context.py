"""Refusals of a node for what its neighbours do with it, found in one walk over the whole graph."""

import math
import operator
import weakref
from typing import Any

import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_call, op_name, tensors_of, value_of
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
_BUCKETING = (*_SCALING, *_ROUNDING, aten._to_copy, aten.minimum, aten.maximum, aten.where)
_BOUNDING = (aten.remainder, aten.fmod, aten.bitwise_and, aten.argmax, aten.argmin)

#: By a node's name, which does not keep its graph alive: its traced value, and its refusal.
_Findings = dict[str, tuple[Any, str | None]]
_findings: weakref.WeakKeyDictionary[Graph, _Findings] = weakref.WeakKeyDictionary()


def require_fitting_context(node: Node) -> None:
    finding = _findings.get(node.graph, {}).get(node.name)
    if finding is None or finding[0] is not value_of(node):  # The graph is new, or traced anew.
        findings = _findings[node.graph] = _walk(node.graph)
        finding = findings[node.name]
    if finding[1] is not None:
        raise Unsupported(finding[1])


def _walk(graph: Graph) -> _Findings:
    #: Nodes whose results hold an integer that no engine can.
    large = set(filter(_is_large_constant, graph.find_nodes(op="get_attr")))
    #: The steps from a logarithm that is cut off to the `where` that discards its infinity.
    buckets: set[Node] = set()

    #: The arguments, and all that depends on one.
    varying: set[Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)

    def is_folded(node: Node) -> bool:
        """Whether PyTorch will compute it, once."""
        return node not in varying and _is_small(node)

    def refusal(node: Node) -> str | None:
        kind, sources = _operator(node), node.all_input_nodes
        # Such a constant, and what is made from it, would trip a guard on every call.
        if tensors_of(node) and (_has_large_argument(node) or not large.isdisjoint(sources)):
            if _gives_integers(node) and kind not in _BOUNDING:
                large.add(node)
            return "it computes with an integer constant that is too large for the engine"
        if _rounds_on_purpose(node):
            return "it is there to round, and the engine computes half precision in float32"
        if kind in _LOGARITHMS and _is_cut_off(node, _REACH) and not is_folded(node):
            buckets.add(node)
            return "it is cut to a whole number, which the engine's last digit could change"
        if kind in _BUCKETING and not buckets.isdisjoint(sources):
            if kind is not aten.where:
                buckets.add(node)
            return "it makes a whole number of a logarithm, which is infinite for 0"
        return None

    return {n.name: (value_of(n), refusal(n) if is_call(n) else None) for n in graph.nodes}


def _operator(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _gives_integers(node: Node) -> bool:
    return any(tensor.dtype is torch.int64 for tensor in tensors_of(node))


def _has_large_argument(node: Node) -> bool:
    large = any(isinstance(arg, int) and abs(arg) >= 2**31 for arg in node.args)
    return large and _gives_integers(node) and "slice" not in op_name(node)


def _is_large_constant(attribute: Node) -> bool:
    literal = operator.attrgetter(str(attribute.target))(attribute.graph.owning_module)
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


def _is_small(node: Node) -> bool:
    return math.prod(map(_torch.hint, value_of(node).shape)) <= MAX_GROWTH
