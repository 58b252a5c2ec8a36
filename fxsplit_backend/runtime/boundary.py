"""Separates what an engine computes from what PyTorch does for free around it.

An engine returns new, dense tensors. Eager's results may be views of an input or of each other,
with any strides, and later code can depend on both. So the views at the end of a piece are made
by PyTorch, from results that have been given their traced strides.
"""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.arguments import picker
from fxsplit_backend.graph.sizes import find_sizes, through_sizes
from fxsplit_backend.graph.values import is_call, is_view, unpacked_from, value_of
from fxsplit_backend.kv_cache.buffers import have_room
from fxsplit_backend.plan.cut import ORIGINAL, Excerpt, function_between, reachable
from fxsplit_backend.plan.support import ask
from fxsplit_backend.runtime.layout import layout_restorer
from fxsplit_backend.target import Target

_PICKS = torch.ops.aten.select.int, torch.ops.aten.slice.Tensor


class Boundary:
    """`core` is the engine's part of `piece`, and `enter` gives its arguments from the piece's.

    The results that are named in `caches` may keep their spare room.
    """

    def __init__(self, piece: GraphModule, target: Target, caches: Container[str] = ()) -> None:
        _unpack_tuple_results(piece.graph)
        nodes = list(piece.graph.nodes)
        output = piece.graph.output_node()
        sizes = find_sizes(piece.graph)
        before = _before_the_engine(nodes, sizes, target)

        picks = target.abilities.computes_picked_rows

        def free(node: Node) -> bool:
            is_left = is_view(node) and not (picks and _is_all_that_is_read(node, sizes))
            return not is_call(node) or node in before or node in sizes or is_left

        after = reachable(output.all_input_nodes, free)
        results = [node for node in nodes if node in after and not free(node)]
        effects = [n for n in nodes if not n.users and n is not output and not free(n)]
        core = reachable(results + effects, lambda node: node not in before)
        excerpt = Excerpt([n for n in nodes if n in core and is_call(n) and n not in before])
        self.core = excerpt.finish(piece, tuple(results), deferred=True)

        placeholders = piece.graph.find_nodes(op="placeholder")
        self.enter = function_between(piece, placeholders, excerpt.inputs)
        self._leave = function_between(piece, [*results, *placeholders], output.args[0])
        traced_inputs = list(map(value_of, excerpt.inputs))
        self._restorers = [layout_restorer(value_of(node), traced_inputs) for node in results]
        self._caches = [i for i, node in enumerate(results) if node.meta.get(ORIGINAL) in caches]
        self._others = sorted(set(range(len(results))).difference(self._caches))
        self._pick_caches = picker(self._caches)

    def leave(self, results: Any, inputs: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        """The piece's results, from an engine's, from the core's arguments and from its own."""
        if len(results) != len(self._restorers):
            raise ValueError(f"an engine gave {len(results)} result(s), not {len(self._restorers)}")
        values, to_restore = [*results, *args], self._others
        if self._caches and not have_room(self._pick_caches(values)):
            to_restore = to_restore + [i for i in self._caches if not have_room([values[i]])]
        for index in to_restore:
            values[index] = self._restorers[index](values[index], inputs)
        return self._leave(values)


def _is_all_that_is_read(view: Node, sizes: Container[Node]) -> bool:
    """Whether it is one row of each sequence, as `states[:, 0]`, and no other is ever seen."""
    if view.target not in _PICKS or value_of(base := view.all_input_nodes[0]).dim() != 3:
        return False
    axis: Any = view.args[1] if view.args[1:] else 0
    is_one = view.target is _PICKS[0] or _torch.expression(value_of(view).shape[axis]) == 1
    while is_call(base) and sum(user not in sizes for user in base.users) == 1:
        if not is_view(base):
            return is_one and axis % 3 < 2 and is_call(unpacked_from(base) or base)
        base = base.all_input_nodes[0]
    return False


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
