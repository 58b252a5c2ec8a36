"""Has a router's `topk(sorted=False)` sort its choices, where their order cannot show.

PyTorch leaves that order open, so no engine can follow it. But a model that treats each choice by
itself, and then adds up a token's choices, gives the same results for any order.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend.frontend.aten.experts import (
    BLANKS,
    BLIND,
    PUTS,
    RESHAPES,
    have_equal,
    is_plain_sort,
    is_pointwise,
    is_result,
    named,
    row_index,
    rows_put_back,
)
from fxsplit_backend.graph.sizes import reads_shape
from fxsplit_backend.graph.values import is_tensor, tensors_of, value_of

aten = torch.ops.aten
_SCATTERS = aten.scatter.value, aten.scatter.src


def sort_choices(module: GraphModule) -> None:
    nodes = module.graph.find_nodes(op="call_function", target=aten.topk.default)
    found = [node for node in nodes if _is_unsorted(node) and _Choices(node).are_added_up()]
    for node in found:
        node.args, node.kwargs = (*list(named(node).values())[:-1], True), {}
    if found:
        module.recompile()


def _is_unsorted(topk: Node) -> bool:
    """Only along the last axis, and not on a GPU, where sorting would take one more kernel."""
    given, scores = named(topk), value_of(topk.all_input_nodes[0])
    is_plain = isinstance(given["k"], int) and given["dim"] in (-1, scores.dim() - 1)
    return is_plain and not given["sorted"] and given["k"] > 1 and not scores.is_cuda


class _Choices:
    """The values that, read as [token, choice, rest], only move along with the choices."""

    def __init__(self, topk: Node) -> None:
        shape = tensors_of(topk)[0].shape
        self._topk, self._k, self._count = topk, shape[-1], math.prod(shape)
        self._found = {topk}
        #: What a sort's order picks from, which has to be among them.
        self._picked = set[Node]()

    def are_added_up(self) -> bool:
        """Nodes come in order, so that all inputs of each have been judged."""
        pending, node = set(self._topk.users), self._topk
        while pending:
            if (node := node.next) in pending:
                pending.remove(node)
                if (results := self._results_of(node)) is None:
                    return False
                self._found.update(results)
                pending.update(user for result in results for user in result.users)
        return self._picked <= self._found

    def _axis(self, node: Node) -> int | None:
        """The one that ends with the choices. It may have the tokens too."""
        shape = value_of(node).shape
        ends = range(len(shape))
        return next(
            (a for a in ends if have_equal([math.prod(shape[: a + 1])], [self._count])), None
        )

    def _is_own_axis(self, node: Node, dim: int) -> bool:
        shape = value_of(node).shape
        return dim % len(shape) == self._axis(node) and have_equal([shape[dim]], [self._k])

    def _results_of(self, node: Node) -> list[Node] | None:
        """What a user adds to them, or None if it may show their order."""
        args: Any = node.args
        found, target = self._found, node.target
        if reads_shape(node) or target in BLIND:
            return []
        if target in (operator.getitem, aten.unsqueeze.default, *RESHAPES):
            return [node]
        if target is aten.sum.dim_IntList:
            return [] if len(args[1] or ()) == 1 and self._is_own_axis(args[0], *args[1]) else None
        if target is aten.gather.default and args[0] not in found:
            return [node] if self._is_own_axis(args[2], args[1]) else None
        if target in _SCATTERS and args[0] not in found and is_result(args[2], self._topk, 1):
            is_paired = not isinstance(args[3], Node) or (
                args[3] in found and have_equal(*(value_of(n).shape for n in args[2:4]))
            )
            return [] if is_paired and self._is_own_axis(args[2], args[1]) else None
        if is_plain_sort(node):
            return self._through_experts(node)
        if self._picks_by_a_sort(node):
            return []
        return [node] if is_pointwise(node) and self._is_aligned(node) else None

    def _is_aligned(self, node: Node) -> bool:
        """Whether each operand has the choices where the result does, or is the same for all."""
        if not is_tensor(node) or (axis := self._axis(node)) is None:
            return False
        rank = value_of(node).dim()
        for operand in filter(is_tensor, node.all_input_nodes):
            shape = [*[1] * (rank - value_of(operand).dim()), *value_of(operand).shape]
            if operand in self._found:
                is_right = value_of(operand).dim() == rank and self._axis(operand) == axis
            else:
                is_right = have_equal([shape[axis]], [1]) and self._is_own_axis(node, axis)
                is_right |= have_equal(shape[: axis + 1], [1] * (axis + 1))
            if not is_right:
                return False
        return True

    def _picks_by_a_sort(self, node: Node) -> bool:
        """Its results are among the rows that the sort puts back."""
        order: Any = row_index(node)
        if order is None or node.target in PUTS or order.target is not operator.getitem:
            return False
        sort, index = order.args
        is_sorted = index == 1 and is_plain_sort(sort) and sort.args[0] in self._found
        return is_sorted and self._axis(node.all_input_nodes[0]) == 0

    def _through_experts(self, sort: Node) -> list[Node] | None:
        """A row may tell which token it came from, but not which of its choices it is."""
        results = rows_put_back(sort)
        if results is None or any(self._axis(n) != 0 for n in (sort.all_input_nodes[0], *results)):
            return None
        if any(
            put.target is aten.index_put.default and named(put)["accumulate"] for put in results
        ):
            return None
        for user in (u for order in sort.users if order.args[1] == 1 for u in order.users):
            is_token = user.target is aten.floor_divide.default and user.args[1] == self._k
            is_undoing = user.target in (*PUTS, *BLANKS) or is_plain_sort(user)
            if not (is_token or is_undoing or reads_shape(user)):
                if row_index(user) is None:
                    return None
                self._picked.add(user.all_input_nodes[0])
        return results
