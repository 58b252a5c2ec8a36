"""Finds the elements of a graph's results that depend on what some memory happened to hold."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.graph.values import is_tensor, op_name, unpacked_from, value_of
from fxsplit_backend.verify.side_by_side import Variation, is_empty


class _Filled(Variation):
    """Fills each empty tensor of floats with `number`, and the others with 1."""

    def __init__(self, number: float) -> None:
        self._number = number

    def result(self, node: Node, value: Any, exact: Any) -> Any:
        if not is_empty(node):
            return value
        fill = self._number if value.is_floating_point() else 1
        return value.new_empty_strided(value.shape, value.stride()).fill_(fill)


def fillings(module: GraphModule) -> list[Variation]:
    """Variations that put unlike values in the graph's empty tensors, if it has any."""
    return list(map(_Filled, (7, -7, math.nan))) if any(map(is_empty, module.graph.nodes)) else []


def arbitrary_elements(want: Any, filled: Sequence[Any]) -> torch.Tensor | None:
    """A mask of the elements that change with the `fillings`, whose results are `filled`."""
    if not isinstance(want, torch.Tensor) or want.is_meta:
        return None
    alike = [other for other in filled if other is not want and other.shape == want.shape]
    changes = [(other != want) & ~(other.isnan() & want.isnan()) for other in alike]
    mask = functools.reduce(torch.logical_or, changes) if changes else None
    return mask if mask is not None and mask.any() else None


def is_scratch(result: Any) -> bool:
    """Whether a result is a workspace that a fused kernel keeps for its backward pass, or a seed,
    which it leaves unset without dropout."""
    kernel = unpacked_from(result) if isinstance(result, Node) and is_tensor(result) else None
    if kernel is None or value_of(result).is_floating_point():
        return False
    name = op_name(kernel)
    return name.startswith("aten.") and any(map(name.__contains__, _WITH_SCRATCH))


_WITH_SCRATCH = ("attention", "rnn", "batch_norm")
