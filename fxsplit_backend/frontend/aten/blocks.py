"""Finds the blocks of Dynamo's graph that are repeated, by their structure."""

import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node, map_arg

#: Copying a block costs as much as tracing a few nodes.
_FEWEST_NODES = 6
#: Calls with no value that switch no mode, or only one that is compared when the block runs.
_HARMLESS = (
    operator.setitem,
    torch._C._set_grad_enabled,
    torch._C._log_api_usage_once,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
)


@dataclass(frozen=True, eq=False)
class Block:
    """The nodes of one call of a module. Blocks of one `structure` differ only in their `inputs`.

    `results` are the nodes that the rest of the graph uses.
    """

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    results: Sequence[Node]
    structure: int


def repeated_blocks(graph: Graph) -> list[Block]:
    """Each comes before those that lie inside it."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    calls = {node: tuple(node.meta.get("nn_module_stack", ())) for node in nodes}
    # What follows a call that may have switched some mode is like nothing before it.
    eras = dict(zip(nodes, itertools.accumulate(map(_is_unknown, nodes)), strict=True))
    structures: dict[Hashable, int] = {}

    def within(run: list[Node], depth: int) -> Iterator[Block]:
        for call, group in itertools.groupby(run, lambda node: calls[node][depth : depth + 1]):
            if call and len(part := list(group)) >= _FEWEST_NODES:
                is_new = len(part) < len(run) or not depth
                if is_new and eras[part[0]] - _is_unknown(part[0]) == eras[part[-1]]:
                    yield _block(part, eras[part[0]], structures)
                yield from within(part, depth + 1)

    blocks = list(within(nodes, 0))
    counts = Counter(block.structure for block in blocks)
    return [block for block in blocks if counts[block.structure] > 1]


def _is_unknown(node: Node) -> bool:
    has_a_value = node.op == "get_attr" or "example_value" in node.meta
    return not (has_a_value or node.target in _HARMLESS)


def _block(nodes: list[Node], era: int, structures: dict[Hashable, int]) -> Block:
    own, inputs = {node: place for place, node in enumerate(nodes)}, dict[Node, int]()

    def place_of(node: Node) -> _Place:
        return _Place(own[node] if node in own else ~inputs.setdefault(node, len(inputs)))

    # An argument's `repr` is what FX puts in the graph's code.
    rows = [(n.op, _target(n), repr(map_arg((n.args, n.kwargs), place_of))) for n in nodes]
    results = [node for node in nodes if not own.keys() >= node.users.keys()]
    key = era, tuple(rows), tuple(map(own.get, results))
    return Block(nodes, list(inputs), results, structures.setdefault(key, len(structures)))


def _target(node: Node) -> Hashable:
    return node.target if isinstance(node.target, str) else id(node.target)


class _Place(int):
    """Stands for a node among the arguments of another."""

    def __repr__(self) -> str:
        return f"%{int(self)}"
