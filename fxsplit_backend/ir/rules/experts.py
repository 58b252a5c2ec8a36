"""Rules for a mixture of experts, whose rows are sorted by the expert that they go to."""

from typing import Any

from torch.fx import Node

from fxsplit_backend.graph.values import GROUPED_PRODUCTS
from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.layers import matmul
from fxsplit_backend.ir.rules.table import aten, rule
from fxsplit_backend.ir.value import (
    FLOAT,
    INT,
    Unsupported,
    Value,
    cast,
    elementwise,
    only_if,
    where,
)

#: Counting compares each element with each bin.
_MOST_BINS = 512


@rule(*GROUPED_PRODUCTS)
def _grouped_product(node: Node, x: Value, weights: Value, ends: Any, *others: Any) -> Value:
    """Each expert multiplies a slice of the rows, whose length the engine reads off the data."""
    if x.rank != 2 or weights.rank != 3 or ends is None or any(o is not None for o in others):
        raise Unsupported("the engine groups only the rows of a matrix, and adds no bias")
    (rows, _), count = x.shape, weights.shape[0]
    if isinstance(count, Value) or not shapes.is_fixed(weights.shape):
        raise Unsupported("its experts change from call to call")
    starts = shapes.narrow(shapes.pad(ends, [(1, 0)]), 0, 0, count)
    last = shapes.narrow(ends, 0, count - 1, count)
    fine = shapes.reduce("amin", (starts <= ends) & elementwise("eq", last, rows))
    # The engine runs on whatever the guard says, so the slices must add up to all rows.
    borders = shapes.pad(where(fine, ends, rows), [(1, 0)])
    marks = [shapes.reshape(shapes.narrow(borders, 0, i, i + 1), []) for i in range(count + 1)]
    parts = [
        matmul(shapes.narrow(x, 0, marks[i], marks[i + 1]), _expert(weights, i))
        for i in range(count)
    ]
    joined = shapes.reshape(shapes.concat(parts, 0), [rows, weights.shape[2]])
    return only_if(joined, fine, "the experts' groups do not cover the rows in order")


def _expert(weights: Value, index: int) -> Value:
    if weights.op != "constant":
        return shapes.take(weights, cast(index, INT), 0)
    attrs = {**weights.attrs, "array": weights.attrs["array"][index]}
    return Value("constant", (), FLOAT, weights.shape[1:], **attrs)


@rule(aten.histc.default)
def _histc(node: Node, x: Value, bins: Any, low: Any, high: Any) -> Value:
    """Only as a count of whole numbers, which lie on no bin's edge."""
    if not shapes.is_fixed([bins]) or not 1 < bins <= _MOST_BINS or (low, high) != (0, bins - 1):
        raise Unsupported("the engine counts only with a bin for each whole number from 0")
    column = shapes.reshape(x, [shapes.product(x.shape), 1])
    is_whole = elementwise("eq", elementwise("floor", column), column)
    hits = cast(elementwise("eq", column, shapes.count_to(bins)), INT)
    return only_if(shapes.reduce("sum", hits, [0]), is_whole, "histc meets a fraction or a NaN")
