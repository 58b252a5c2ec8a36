"""Has a graph that writes some rows of an argument, as of a static KV cache, return those alone.

AOTAutograd would have it return the whole, and copy that back on every call.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.graph.values import is_view


def return_rows(aten: GraphModule, written: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """`written` and the result are those of a `Convention`."""
    placeholders, output = aten.graph.find_nodes(op="placeholder"), aten.graph.output_node()
    targets, found, wholes = [placeholders[position] for position in written], [], []
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    seen, apart = Counter(map(_base, results)), set(targets)
    for place, target in enumerate(targets):
        if _is_written_apart(whole := results[place], target, apart, seen):
            _, axis, indices, rows = whole.args
            results[place] = rows
            results.append(indices)
            seen.update(map(_base, (rows, indices)))
            seen[whole] -= 1
            found.append((place, axis))
            wholes.append(whole)
    if found:
        output.args = (tuple(results),)
        for whole in wholes:
            if not whole.users:
                aten.graph.erase_node(whole)
        aten.recompile()
    return tuple(found)


def _is_written_apart(whole: Node, target: Node, targets: set[Node], seen: Counter[Any]) -> bool:
    """Whether no other result sees the write, and no other write changes what it writes.

    `seen` counts the results that are each node, or a view of it.
    """
    if whole.target is not torch.ops.aten.index_copy.default or whole.args[0] is not target:
        return False
    return seen[whole] + seen[target] == 1 and targets.isdisjoint(map(_base, whole.args[2:]))


def _base(node: Any) -> Any:
    while isinstance(node, Node) and is_view(node):
        node = node.all_input_nodes[0]
    return node
