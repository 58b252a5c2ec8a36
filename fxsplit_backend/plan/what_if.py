"""Whether a target would take a node that it has refused, if its sizes or its dtype were others."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, Literal

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from fxsplit_backend import _torch
from fxsplit_backend._torch.symbolic import fake_tensor, with_sizes
from fxsplit_backend._torch.tracing import MustNotTrace
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import tensors_of, value_of
from fxsplit_backend.plan.data import Plan, Refusal
from fxsplit_backend.plan.support import ask
from fxsplit_backend.target import Target

Cause = Literal["symbolic_sizes", "float64"]


class WhatIf:
    """Asks a plan's targets about copies of nodes, once for each operator and reason."""

    def __init__(self, plan: Plan) -> None:
        graph = plan.graph.graph
        self._nodes = {node.name: node for node in graph.nodes}
        self._targets = {target.name: target for target in plan.targets}
        self._causes: dict[Hashable, Cause | None] = {}
        inputs = list(map(value_of, graph.find_nodes(op="placeholder")))
        self._traced_sizes = {
            size: _torch.hint(inputs[i] if axis is None else inputs[i].shape[axis])
            for size, (i, axis) in ChangingSizes(graph).places.items()
        }

    def cause_of(self, refusal: Refusal) -> Cause | None:
        """What alone keeps the node off the target, if that is not its operator."""
        if refusal.rule != "target" or refusal.target not in self._targets:
            return None
        node, key = self._nodes[refusal.node], (refusal.target, refusal.op, refusal.reason)
        tensors = [t for each in (node, *node.all_input_nodes) for t in tensors_of(each)]
        if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
            return None
        has_float64 = any(tensor.dtype is torch.float64 for tensor in tensors)
        if (key, has_float64) not in self._causes:
            self._causes[key, has_float64] = None
            with contextlib.suppress(MustNotTrace):  # A target may take the copy apart to judge it.
                found = self._find(self._targets[refusal.target], node, has_float64)
                self._causes[key, has_float64] = found
        return self._causes[key, has_float64]

    def _find(self, target: Target, node: Node, has_float64: bool) -> Cause | None:
        changes: dict[Cause, Callable[[Any], Any]] = {}
        if self._traced_sizes:
            changes["symbolic_sizes"] = lambda value: with_sizes(value, self._traced_sizes)
        if has_float64:
            changes["float64"] = _in_float32
        # A target that takes a plain copy has judged the node by its neighbours.
        if not changes or ask(target, _copy(node, lambda value: value)) is None:
            return None
        taken = (cause for cause, change in changes.items() if not ask(target, _copy(node, change)))
        return next(taken, None)


def _copy(node: Node, change: Callable[[Any], Any]) -> Node:
    """The node in a graph of its own. A size that becomes a number stands in its arguments."""
    graph = Graph()

    def argument(source: Node) -> Any:
        if type(value := _torch.tree_map(change, value_of(source))) is int:
            return value
        placeholder = graph.placeholder(source.name)
        placeholder.meta = {**source.meta, "val": value}
        return placeholder

    given = {source: argument(source) for source in node.all_input_nodes}
    arguments: Any = map_arg(map_aggregate((node.args, node.kwargs), change), given.__getitem__)
    copy = graph.create_node(node.op, node.target, *arguments)
    copy.meta["val"] = _torch.tree_map(change, value_of(node))
    graph.output(copy)
    return copy


def _in_float32(value: Any) -> Any:
    if value is torch.float64:
        return torch.float32
    mode = getattr(value, "fake_mode", None)
    if mode is None or value.dtype is not torch.float64:
        return value
    return fake_tensor(mode, torch.float32, value.device, [*value.shape, *value.stride(), 0])
