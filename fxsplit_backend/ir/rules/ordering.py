"""Rules for operators that put elements in order. `largest` gives positions, by a stable sort."""

import math
from typing import Any

from torch.fx import Node

from fxsplit_backend.graph.values import is_read_beyond
from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.table import aten, rule
from fxsplit_backend.ir.value import (
    FLOAT,
    INT,
    Size,
    Unsupported,
    Value,
    cast,
    elementwise,
    only_if,
    where,
)

#: OpenVINO keeps equal elements in order by a bubble sort, whose time grows with this number.
_LONGEST = 256
#: A longer list of integers is sorted in n log n, for which they must be small.
_FEW_TO_SORT = 32
#: Among more than a router's few choices, ties are to be expected.
_FEW = 8


def _in_order(x: Value, dim: int, count: Size, descending: bool) -> tuple[Value, Value]:
    if x.rank == 0 or isinstance(count, Value) or count > _LONGEST:
        raise Unsupported(f"the engine puts in order a fixed number of elements, up to {_LONGEST}")
    axis, keys = shapes.axis_of(x, dim), cast(x, max(x.kind, INT))
    if x.kind is FLOAT:
        broken = elementwise("isnan", x)
        keys = only_if(where(broken, 0, keys), ~broken, "there is a NaN among elements to sort")
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    places = Value("largest", [keys if descending else -keys], INT, shape, axis=axis)
    return Value("gather", [x, places], x.kind, shape, axis=axis), places


def inverse_order(order: Value) -> Value:
    """Each element's place in a sorted list, from the positions that the sort has given."""
    places = shapes.count_to(order.shape[0])
    return Value("scatter", [places, order, places], INT, order.shape, axis=0, how="none")


@rule(aten.sort.default, aten.sort.stable)
def _sort(node: Node, x: Value, *settings: Any) -> tuple[Value, Value]:
    stable = node.target is aten.sort.stable and settings[0]
    if not stable and is_read_beyond(node, 1):
        raise Unsupported("without stable=True, PyTorch's order among equals follows no rule")
    dim, descending = settings[-2:]
    if "distinct" in x.attrs and not descending:
        return shapes.count_to(x.shape[0]), inverse_order(x)
    if x.rank == 1 and x.kind is INT and (x.fixed_sizes[0] or math.inf) > _FEW_TO_SORT:
        # With its position as the last digit, each element is distinct.
        keys = (x if descending else -x) * x.shape[0] - shapes.count_to(x.shape[0])
        places = Value("largest", [keys], INT, x.shape, axis=0, distinct=True)
        return shapes.take(x, places, 0), places
    return _in_order(x, dim, x.shape[dim] if x.rank else 1, descending)


@rule(aten.topk.default)
def _topk(node: Node, x: Value, k: Size, dim: int, largest: bool, in_order: bool) -> Any:
    """PyTorch's order among equal elements follows no rule, so a tie that shows is left to it."""
    if not in_order and k != 1:
        raise Unsupported("with sorted=False, PyTorch's order follows no rule")
    if not is_read_beyond(node, 1):
        return _in_order(x, dim, k, largest)
    size = x.shape[dim] if x.rank else 1
    if x.kind is not FLOAT or isinstance(k, Value) or k > _FEW or isinstance(size, Value):
        raise Unsupported("engines pick among equal elements differently")
    count, axis = min(k + 1, size), shapes.axis_of(x, dim)
    values, places = _in_order(x, dim, count, largest)
    if count > 1:
        pairs = shapes.narrow(values, axis, 1, count), shapes.narrow(values, axis, 0, count - 1)
        places = only_if(places, ~elementwise("eq", *pairs), "topk picks among equal elements")
    return shapes.narrow(values, axis, 0, k), shapes.narrow(places, axis, 0, k)
