"""Finds the elements of a graph's results that depend on what `empty` happened to hold."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.graph.values import op_name, value_of


def empties_of(module: GraphModule) -> list[Node]:
    names = "aten.empty", "aten.new_empty", "prims.empty"
    return [node for node in module.graph.nodes if op_name(node).startswith(names)]


def initialised(module: GraphModule, number: float) -> GraphModule:
    """With `number` in each empty tensor of floats, and its truth in the others."""
    if not empties_of(module):
        return module
    module = copy.deepcopy(module)
    for node in empties_of(module):
        fill = number if value_of(node).is_floating_point() else bool(number)
        with module.graph.inserting_after(node):
            module.graph.call_method("fill_", (node, fill))
    module.recompile()
    return module


def arbitrary_elements(
    module: GraphModule, args: Sequence[Any], rewind: Callable[[], None] = lambda: None
) -> dict[int, torch.Tensor]:
    """A mask for each result that has any. `rewind` has the graph draw the same numbers again."""
    runs = []
    for number in (0, 7, -7, math.nan) if empties_of(module) else ():
        rewind()
        with contextlib.suppress(RuntimeError, IndexError):  # It became an index, say.
            runs.append(initialised(module, number).forward(*args))
    found = {}
    for position, (first, *others) in enumerate(zip(*runs, strict=True)):
        if isinstance(first, torch.Tensor) and not first.is_meta:
            alike = [other for other in others if other.shape == first.shape]
            changes = [(other != first) & ~(other.isnan() & first.isnan()) for other in alike]
            if changes and (mask := torch.stack(changes).any(0)).any():
                found[position] = mask
    return found
