"""Has a graph that writes some rows of an argument, as of a static KV cache, return those alone.

AOTAutograd would have it return the whole, and copy that back on every call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.graph.values import is_view


def return_rows(aten: GraphModule, written: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """`written` and the result are those of a `Convention`."""
    placeholders, output = aten.graph.find_nodes(op="placeholder"), aten.graph.output_node()
    targets, found = [placeholders[position] for position in written], []
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for place, target in enumerate(targets):
        if _is_written_apart(whole := results[place], target, targets, results):
            _, axis, indices, results[place] = whole.args
            results.append(indices)
            found.append((place, axis))
            output.args = (tuple(results),)
            if not whole.users:
                aten.graph.erase_node(whole)
    if found:
        aten.recompile()
    return tuple(found)


def _is_written_apart(whole: Node, target: Node, targets: list[Node], results: list[Any]) -> bool:
    """Whether no other result sees the write, and no other write changes what it writes."""
    if whole.target is not torch.ops.aten.index_copy.default or whole.args[0] is not target:
        return False
    seen = sum(_base(result) in (whole, target) for result in results)
    return seen == 1 and not any(_base(source) in targets for source in whole.args[2:])


def _base(node: Any) -> Any:
    while isinstance(node, Node) and is_view(node):
        node = node.all_input_nodes[0]
    return node
