"""Separates what an engine computes from what PyTorch does for free around it.

An engine returns new, dense tensors. Eager's results may be views of an input or of each other,
with any strides, and later code can depend on both. So the views at the end of a piece are made
by PyTorch, from results that have been given their traced strides.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxsplit_backend.graph.sizes import find_sizes, through_sizes
from fxsplit_backend.graph.values import is_call, is_view, unpacked_from, value_of
from fxsplit_backend.plan.cut import Excerpt
from fxsplit_backend.plan.support import ask
from fxsplit_backend.target import Target


def separate(
    piece: GraphModule, target: Target, compute: Callable[..., Sequence[Any]]
) -> tuple[GraphModule, GraphModule]:
    """The shell, which is called as `piece` is, and the core, for which it calls `compute`."""
    _unpack_tuple_results(piece.graph)
    nodes = list(piece.graph.nodes)
    output = piece.graph.output_node()
    sizes = find_sizes(piece.graph)
    before = _before_the_engine(nodes, sizes, target)

    def free(node: Node) -> bool:
        return not is_call(node) or node in before or node in sizes or is_view(node)

    after = _reachable(output.all_input_nodes, free)
    results = [node for node in nodes if node in after and not free(node)]
    effects = [node for node in nodes if not node.users and node is not output and not free(node)]
    core = _reachable(results + effects, lambda node: node not in before)
    excerpt = Excerpt([n for n in nodes if n in core and is_call(n) and n not in before])
    core_module = excerpt.finish(piece, tuple(results))

    shell = Graph()
    copies: dict[Node, Node] = {}
    for node in nodes:
        if node.op == "placeholder" or node in before:
            copies[node] = shell.node_copy(node, copies.__getitem__)

    def run_core(*args: Any) -> Sequence[Any]:
        return compute(*args)

    call = shell.call_function(run_core, tuple(copies[node] for node in excerpt.inputs))
    for index, node in enumerate(results):
        copies[node] = shell.call_function(operator.getitem, (call, index))
    for node in nodes:
        if node not in copies and (node in after or node is output):
            copies[node] = shell.node_copy(node, copies.__getitem__)
    return GraphModule(piece, shell), core_module


def _unpack_tuple_results(graph: Graph) -> None:
    """Have the graph build each tuple that it returns from `getitem` nodes."""
    output = graph.output_node()

    def unpack(node: Node) -> Any:
        if not is_call(node) or not isinstance(value_of(node), tuple | list):
            return node
        with graph.inserting_before(output):
            count = len(value_of(node))
            items = [graph.call_function(operator.getitem, (node, i)) for i in range(count)]
        for item, value in zip(items, value_of(node), strict=True):
            item.meta = {**node.meta, "val": value}
        return tuple(items)

    output.args = torch.fx.map_arg(output.args, unpack)


def _before_the_engine(nodes: list[Node], sizes: set[Node], target: Target) -> set[Node]:
    """Unpacking of inputs, and the sizes that the target refuses, with what those are made of."""
    before = {n for n in nodes if (source := unpacked_from(n)) and source.op == "placeholder"}
    for node in nodes:
        if node in sizes and is_call(node) and ask(target, node) is not None:
            parts = [part for part in through_sizes(node, sizes) if is_call(part)]
            if all(part in sizes or part in before for part in parts):
                before.update(parts, [node])
    return before


def _reachable(starts: list[Node], enter: Callable[[Node], bool]) -> set[Node]:
    """`starts`, and the inputs of every reached node for which `enter` holds."""
    reached, pending = set(starts), list(starts)
    while pending:
        node = pending.pop()
        if enter(node):
            fresh = [source for source in node.all_input_nodes if source not in reached]
            reached.update(fresh)
            pending += fresh
    return reached
