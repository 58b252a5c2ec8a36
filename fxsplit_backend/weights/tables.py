"""Finds the embedding tables that an engine can read where they are. They need no watching."""

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.graph.values import is_weight, value_of

_aten = torch.ops.aten
#: A smaller table is often looked up by constants, which an engine folds if it is frozen.
_LARGE = 1 << 16


def tables_of(module: GraphModule) -> set[int]:
    """By position. Before a convolution, each call would scan a table for NaNs."""
    if module.graph.find_nodes(op="call_function", target=_aten.convolution.default):
        return set()
    return {i for i, n in enumerate(module.graph.find_nodes(op="placeholder")) if _is_table(n)}


def _is_table(node: Node) -> bool:
    """Each call would convert a table of another dtype or layout, all of it."""
    table = value_of(node)
    return (
        is_weight(node)
        and all(user.target is _aten.embedding.default for user in node.users)
        and table.dtype is torch.float32
        and all(isinstance(number, int) for number in (*table.shape, *table.stride()))
        and table.is_contiguous()
        and table.numel() >= _LARGE
    )
