"""Replaces each pattern of a piece by one call, which binds its tensors to a cuDNN plan."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend.errors import Declined, FxsplitError
from fxsplit_backend.graph.values import (
    SYMBOLIC,
    is_call,
    is_view,
    memory_order,
    op_name,
    value_of,
)
from fxsplit_backend.targets.cudnn.graph import Dtypes, Layout, OpGraph, Tensor, same_memory
from fxsplit_backend.targets.cudnn.match import Matches
from fxsplit_backend.targets.cudnn.pattern import Derived, Pattern, Unfit
from fxsplit_backend.targets.cudnn.translate import Source, Translation, translate

#: Runs a graph on the memory of its inputs and then of its output. Shapes are not looked at.
Execute = Callable[[Sequence[torch.Tensor]], None]
#: Builds a graph for a device, or raises `Unfit` with cuDNN's reason.
Build = Callable[[OpGraph, torch.device], Execute]

ALIGNMENT = 16


def as_traced(pattern: Pattern, dtypes: Dtypes) -> OpGraph:
    """The pattern's graph for the sizes that it was traced with."""

    def layout(operand: Node | Derived) -> Layout | int:
        if isinstance(operand, Derived):
            value = operand.function(*torch.fx.map_arg(operand.args, value_of))
        elif not isinstance(value := value_of(operand), torch.Tensor):
            return _torch.hint(value)
        shape, stride = (tuple(map(_torch.hint, ns)) for ns in (value.shape, value.stride()))
        return Layout(shape, stride, value.dtype)

    actions, operands = pattern.recipe()
    result = value_of(pattern.result)
    layouts = list(map(layout, operands))
    return translate(actions, layouts, memory_order(result), result.dtype, dtypes).graph


def fuse(module: GraphModule, dtypes: Dtypes, build: Build, max_shapes: int) -> GraphModule:
    """Edits `module`. What is left for PyTorch is views, copies and sizes."""
    graph = module.graph
    found = Matches(graph, dtypes.io, cut=True)
    fused = {node for pattern in found.patterns for node in pattern.nodes}
    for node in graph.nodes:
        if node not in fused and not _is_free(node):
            reason = found.reasons.get(node, "a cut has parted it from the rest of its pattern")
            raise FxsplitError(f"cuDNN cannot run {op_name(node)}: {reason}")
    calls: dict[Node, Node] = {}
    for pattern in found.patterns:
        actions, operands = pattern.recipe()
        with graph.inserting_before(pattern.result):
            args = tuple(_operand(module, operand, calls) for operand in operands)
            call = _Fused(actions, value_of(pattern.result), dtypes, build, max_shapes)
            calls[pattern.result] = graph.call_function(call, args)
        calls[pattern.result].meta = pattern.result.meta
        pattern.result.replace_all_uses_with(calls[pattern.result])
        for node in reversed(pattern.nodes):
            graph.erase_node(node)
    module.recompile()
    return module


def _is_free(node: Node) -> bool:
    copies = node.target is torch.ops.aten.clone.default
    return not is_call(node) or is_view(node) or copies or isinstance(value_of(node), SYMBOLIC)


def _operand(module: GraphModule, operand: Node | Derived, calls: dict[Node, Node]) -> Node:
    if isinstance(operand, Node):
        return calls.get(operand, operand)
    args: Any = torch.fx.map_arg(operand.args, lambda node: calls.get(node, node))
    if any(isinstance(arg, Node) and arg.op != "get_attr" for arg in args):
        return module.graph.call_function(operand.function, args)
    weights: Any = torch.fx.map_arg(args, lambda n: operator.attrgetter(str(n.target))(module))
    name = f"derived_{len(module.graph.nodes)}_{len(calls)}"
    module.register_buffer(name, operand.function(*weights))
    return module.graph.get_attr(name)


class _Fused:
    """One pattern, with a plan for each shape that it has met."""

    __name__ = "cudnn_graph"  # For the code that torch.fx generates.

    def __init__(
        self, actions: Any, traced: torch.Tensor, dtypes: Dtypes, build: Build, max_shapes: int
    ) -> None:
        self._actions, self._order, self._dtype = actions, memory_order(traced), traced.dtype
        self._dtypes, self._build, self._max_shapes = dtypes, build, max_shapes
        self._by_shape: dict[Hashable, _Bound | str] = {}

    def __call__(self, *operands: Any) -> torch.Tensor:
        key = tuple([(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in operands])
        bound = self._by_shape.get(key)
        if bound is None:
            if len(self._by_shape) >= self._max_shapes:
                raise Declined(f"it has met {self._max_shapes} other shapes, which is max_shapes")
            bound = self._by_shape[key] = self._bind(operands)
        if isinstance(bound, str):
            raise Declined(bound)
        return bound(operands)

    def _bind(self, operands: Sequence[Any]) -> "_Bound | str":
        layouts = [
            Layout(tuple(x.shape), x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x
            for x in operands
        ]
        try:
            translation = translate(self._actions, layouts, self._order, self._dtype, self._dtypes)
            execute = self._build(translation.graph, operands[0].device)
        except Unfit as unfit:
            return str(unfit)
        return _Bound(translation, execute, operands)


class _Bound:
    """A plan, and which of its inputs can be read where they are."""

    def __init__(self, translation: Translation, execute: Execute, operands: Sequence[Any]) -> None:
        self._translation, self._execute = translation, execute
        self._inputs = [
            (source, tensor, _lies_as(operands[source.position], source, tensor))
            for source, tensor in zip(translation.sources, translation.graph.inputs, strict=True)
        ]

    def __call__(self, operands: Sequence[Any]) -> torch.Tensor:
        memory = []
        for source, tensor, in_place in self._inputs:
            operand = operands[source.position]
            if not in_place or _torch.address(operand) % ALIGNMENT:
                operand = _empty(operand, tensor).copy_(_arranged(operand, source, tensor))
            memory.append(operand)
        shape, stride, dtype = self._translation.result
        result: torch.Tensor = operands[0].new_empty_strided(shape, stride, dtype=dtype)
        if self._translation.direct:
            self._execute([*memory, result])
            return result
        output = _empty(result, self._translation.graph.output)
        self._execute([*memory, output])
        return result.copy_(output.view(shape))


def _empty(beside: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    return beside.new_empty_strided(tensor.dim, tensor.stride, dtype=tensor.dtype)


def _arranged(operand: torch.Tensor, source: Source, tensor: Tensor) -> torch.Tensor:
    """The slices drop what an expanded operand repeats, where cuDNN will broadcast it."""
    kept = source.shape[len(source.shape) - operand.dim() :]
    return operand[tuple(map(slice, kept))].expand(source.shape).reshape(tensor.dim)


def _lies_as(operand: torch.Tensor, source: Source, tensor: Tensor) -> bool:
    view = _arranged(operand, source, tensor)
    return (
        operand.dtype == tensor.dtype
        and not operand.is_neg()
        and _torch.address(view) == _torch.address(operand)
        and same_memory(tensor.dim, view.stride(), tensor.stride)
    )
