"""Turns a plan into a GraphModule with one submodule for each piece."""

import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch import fx
from fxsplit_backend.graph.arguments import Picker, picker
from fxsplit_backend.graph.sizes import through_sizes
from fxsplit_backend.graph.values import is_call, is_tensor, value_of
from fxsplit_backend.plan import Plan
from fxsplit_backend.plan.tracker import track

#: The key in a copy's `meta` for the name of the planned graph's node that it stands for.
ORIGINAL = "fxsplit_original"

_DESCRIPTION = ("val", "type", "tensor_meta")

#: For a symbolic size, a tensor that has it and the dimension at which it does.
Anchors = Mapping[Any, tuple[Node, int]]


def cut(plan: Plan, *, return_tuple: bool = False, deferred: bool = False) -> GraphModule:
    """A piece with one result returns it bare, unless `return_tuple` is set. `deferred` puts off
    generating the code of the root and of the acc pieces.

    A plan that is cut is one that will run, so this is where the event tracker hears of it.
    """
    track(plan)
    source = plan.graph.graph
    placeholders = list(source.find_nodes(op="placeholder"))
    anchors = anchors_in(placeholders)
    excerpts = [Excerpt(piece.nodes, plan.sizes, anchors) for piece in plan.pieces]
    output = source.output_node()
    needed = {node for excerpt in excerpts for node in excerpt.inputs}
    needed.update(through_sizes(output, plan.sizes))

    root = Graph()
    copies = {node: root.node_copy(node) for node in placeholders}
    for node in filter(fx.checks_inputs, source.find_nodes(op="call_module")):
        check = _as_function(plan.graph.get_submodule(node.target))
        root.call_function(check, tuple(copies[given] for given in node.args))
    pieces: dict[str, GraphModule] = {}
    attributes: dict[str, Any] = {}
    for piece, excerpt in zip(plan.pieces, excerpts, strict=True):
        results = [node for node in piece.nodes if node in needed]
        bare = len(results) == 1 and not return_tuple
        result, on_acc = results[0] if bare else tuple(results), piece.target is not None
        pieces[piece.name] = excerpt.finish(plan.graph, result, deferred=deferred and on_acc)
        call = root.call_module(piece.name, tuple(copies[node] for node in excerpt.inputs))
        for index, node in enumerate(results):
            copies[node] = call if bare else root.call_function(operator.getitem, (call, index))
            copies[node].meta = {k: node.meta[k] for k in _DESCRIPTION if k in node.meta}

    for node in source.nodes:
        if node in needed and node not in copies:  # A size or an attribute that is returned.
            copies[node] = root.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                attributes[node.target] = operator.attrgetter(node.target)(plan.graph)
    root.node_copy(output, copies.__getitem__)
    fx.adopt_calling_convention(root, source)
    # The pieces join afterwards: a new GraphModule generates its children's code all over again.
    kind = fx.DeferredModule if deferred else GraphModule
    module = kind({**attributes, **dict.fromkeys(pieces, torch.nn.Module())}, root)
    for name, submodule in pieces.items():
        setattr(module, name, submodule)
    module.training = plan.graph.training
    return module


def _as_function(module: torch.nn.Module) -> Callable[..., None]:
    """So that the pieces are the split module's only children."""

    def check_inputs(*inputs: Any) -> None:
        module(*inputs)

    return check_inputs


def anchors_in(nodes: Iterable[Node]) -> Anchors:
    anchors: dict[Any, tuple[Node, int]] = {}
    for node in filter(is_tensor, nodes):
        for dim, size in enumerate(value_of(node).shape):
            if isinstance(size, torch.SymInt):
                anchors.setdefault(_torch.expression(size), (node, dim))
    return anchors


class Excerpt:
    """A copy of some nodes as a graph of its own. `inputs` are the outside nodes that it takes.

    Attributes come along, and each of `sizes` is recomputed: from a tensor that the excerpt takes
    anyway if possible, else from one of `anchors`, else as the original graph did it.
    """

    def __init__(
        self, nodes: Sequence[Node], sizes: Container[Node] = (), anchors: Anchors | None = None
    ) -> None:
        self.inputs: list[Node] = []
        self._graph = Graph()
        self._sizes = sizes
        self._copies: dict[Node, Node] = {}
        self._last_placeholder: Node | None = None
        inside = set(nodes)
        taken = [n for node in nodes for n in node.all_input_nodes if n not in inside]
        self._anchors = {**(anchors or {}), **anchors_in(taken)}
        for node in nodes:
            copy = self._copies[node] = fx.copy_node(self._graph, node, self._copy_of)
            copy.meta.setdefault(ORIGINAL, node.name)

    def finish(self, owner: GraphModule, result: Any, *, deferred: bool = False) -> GraphModule:
        """The module that returns `result`, a node or a tuple of nodes of `owner`'s graph."""
        self._graph.output(torch.fx.map_arg(result, self._copy_of))
        return (fx.DeferredModule if deferred else GraphModule)(owner, self._graph)

    def _copy_of(self, wanted: Node) -> Node:
        pending = [wanted]  # An explicit stack: a chain of sizes may be of any length.
        while pending:
            node = pending[-1]
            missing = [] if node in self._copies else self._bring_in(node)
            if missing:
                pending += missing
            else:
                pending.pop()
        return self._copies[wanted]

    def _bring_in(self, node: Node) -> list[Node]:
        """Copy an outside node, or return the nodes that have to be copied first."""
        value = value_of(node)
        is_size = node in self._sizes
        anchor = None
        if is_size and isinstance(value, torch.SymInt):
            anchor = self._anchors.get(_torch.expression(value))
        if anchor is not None:
            tensor, dim = anchor
            if tensor not in self._copies:
                return [tensor]
            arguments = (self._copies[tensor], dim)
            read = torch.ops.aten.sym_size.int
            copy = self._graph.create_node("call_function", read, arguments, name=node.name)
            copy.meta["val"] = value
        elif node.op == "get_attr" or (is_size and is_call(node)):
            if missing := [n for n in node.all_input_nodes if n not in self._copies]:
                return missing
            copy = self._graph.node_copy(node, self._copies.__getitem__)
        else:
            copy = self._placeholder(node)
        self._copies[node] = copy
        return []

    def _placeholder(self, node: Node) -> Node:
        last = self._last_placeholder
        with self._graph.inserting_before() if last is None else self._graph.inserting_after(last):
            copy = self._last_placeholder = self._graph.placeholder(node.name)
        copy.target = copy.name
        copy.meta = dict(node.meta)
        self.inputs.append(node)
        return copy


def function_between(module: GraphModule, known: Sequence[Node], wanted: Any) -> Picker:
    """A function from the values of the `known` nodes to `wanted`: other nodes, and constants."""
    position = {node: index for index, node in enumerate(known)}
    if all(isinstance(item, Node) and item in position for item in wanted):
        return picker([position[node] for node in wanted])
    ends = [leaf for leaf in _torch.tree_leaves(wanted) if isinstance(leaf, Node)]
    needed = reachable(ends, lambda node: node not in position).difference(known)
    excerpt = Excerpt([node for node in module.graph.nodes if node in needed])
    forward = excerpt.finish(module, tuple(wanted)).forward
    take = picker([position[node] for node in excerpt.inputs])
    return lambda values: forward(*take(values))


def reachable(starts: list[Node], enter: Callable[[Node], bool]) -> set[Node]:
    """`starts`, and the inputs of every reached node for which `enter` holds."""
    reached, pending = set(starts), list(starts)
    while pending:
        node = pending.pop()
        if enter(node):
            fresh = [source for source in node.all_input_nodes if source not in reached]
            reached.update(fresh)
            pending += fresh
    return reached
