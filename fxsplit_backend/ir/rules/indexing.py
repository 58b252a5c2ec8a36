"""Rules for operators that read or write by index. An index out of range is left to the host."""

from collections.abc import Sequence
from math import inf
from typing import Any

from torch.fx import Node

from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.ordering import inverse_order
from fxsplit_backend.ir.rules.table import aten, rule
from fxsplit_backend.ir.shapes import END, axis_of, narrow, reshape
from fxsplit_backend.ir.value import (
    BOOL,
    FLOAT,
    Operand,
    Size,
    Unsupported,
    Value,
    array_of,
    as_value,
    broadcast,
    cast,
    constant,
    elementwise,
    only_if,
    where,
    within,
)

_OUT_OF_RANGE = "an index is out of range"
_LOST_NAN = "a maximum or minimum by index meets a NaN, which the engine would drop"


def _checked(index: Value, size: Size) -> Value:
    if index.op == "expand":
        return shapes.expand(_checked(index.inputs[0], size), index.shape)
    return within(index, 0, size - 1, _OUT_OF_RANGE)


def _wrapped(index: Value, size: Size) -> Value:
    """As `_checked`, for the operators that count a negative index from the end."""
    return _checked(where(index < 0, index + size, index), size)


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else reshape(x, [1])


@rule(aten.embedding)
def _embedding(node: Node, table: Value, index: Value, *_options: Any) -> Value:
    return shapes.take(table, _checked(index, table.shape[0]), 0)


@rule(aten.select.int, aten.select_copy.int)
def _select(node: Node, x: Value, dim: int, index: Size) -> Value:
    position = _wrapped(index, x.shape[dim]) if isinstance(index, Value) else constant(index)
    return shapes.take(x, position, axis_of(x, dim))


@rule(aten.index_select)
def _index_select(node: Node, x: Value, dim: int, index: Value) -> Value:
    source = _at_least_1d(x)
    picked = shapes.take(source, _checked(_at_least_1d(index), source.shape[dim]), axis_of(x, dim))
    return picked if x.rank else reshape(picked, [])


def _cropped(x: Value, shape: Sequence[Size]) -> Value:
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = narrow(x, axis, 0, size)
    return x


@rule(aten.gather.default)
def _gather(node: Node, x: Value, dim: int, index: Value, *_sparse: bool) -> Value:
    axis, source, flat = axis_of(x, dim), _at_least_1d(x), _at_least_1d(index)
    for other, size in enumerate(flat.shape):
        if other != axis and size != source.shape[other]:
            # Not a slice, which OpenVINO would remove and then miss.
            source = shapes.take(source, shapes.count_to(size), other)
    inputs = [source, _checked(flat, source.shape[axis])]
    return reshape(Value("gather", inputs, x.kind, flat.shape, axis=axis), index.shape)


def _scattered(x: Value, axis: int, index: Value, updates: Value, how: str) -> Value:
    """`how` an update meets what is there: "none" replaces it, and there are "sum" and "max"."""
    if how != "none" and x.kind is not FLOAT:
        raise Unsupported("the engine cannot reduce integers by index exactly")
    return Value("scatter", [x, index, cast(updates, x.kind)], x.kind, x.shape, axis=axis, how=how)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def _scatter(node: Node, x: Value, dim: int, index: Value, source: Operand) -> Value:
    axis, into, index = axis_of(x, dim), _at_least_1d(x), _at_least_1d(index)
    updates = as_value(source)
    updates = _cropped(updates, index.shape) if updates.rank else shapes.full(index.shape, updates)
    how = "sum" if node.target is aten.scatter_add.default else "none"
    return reshape(_scattered(into, axis, _checked(index, into.shape[axis]), updates, how), x.shape)


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    node: Node, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    if reduce == "prod":
        raise Unsupported("the engine cannot multiply by index")
    axis, into = axis_of(x, dim), _at_least_1d(x)
    index = _checked(_at_least_1d(index), into.shape[axis])
    updates = _cropped(_at_least_1d(source), index.shape)

    def scattered(base: Value, what: Value | float, how: str) -> Value:
        what = what if isinstance(what, Value) else shapes.full(index.shape, as_value(what))
        return _scattered(base, axis, index, what, how)

    if reduce in ("sum", "mean"):
        result = scattered(into if include_self else scattered(into, 0.0, "none"), updates, "sum")
        if reduce == "mean":
            counts = scattered(shapes.full(into.shape, as_value(float(include_self))), 1.0, "sum")
            result = result / where(counts > 0, counts, 1.0)
        return reshape(result, x.shape)
    if x.kind is not FLOAT:
        raise Unsupported("the engine cannot reduce integers by index exactly")
    into, updates = (
        only_if(-part if reduce == "amin" else part, ~elementwise("isnan", part), _LOST_NAN)
        for part in (into, updates)
    )
    result = scattered(into if include_self else scattered(into, -inf, "none"), updates, "max")
    return reshape(-result if reduce == "amin" else result, x.shape)


def _put_along(x: Value, axis: int, positions: Value, updates: Value, add: bool = False) -> Value:
    index = shapes.expand(shapes.along(positions, axis, x.rank), updates.shape)
    return _scattered(x, axis, index, updates, "sum" if add else "none")


@rule(aten.index_copy.default, aten.index_add.default)
def _index_copy(
    node: Node, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1
) -> Value:
    into, source = _at_least_1d(x), _at_least_1d(source if alpha == 1 else source * alpha)
    add = node.target is aten.index_add.default
    if "distinct" in index.attrs and not add and index.shape[0] == into.shape[dim]:
        # It undoes a sort, so each row is written once. Picking rows is much quicker.
        return shapes.take(source, inverse_order(index), axis_of(x, dim))
    positions = _checked(_at_least_1d(index), into.shape[dim])
    return reshape(_put_along(into, axis_of(x, dim), positions, source, add), x.shape)


@rule(aten.slice_scatter)
def _slice_scatter(node: Node, x: Value, part: Value, dim: int, *ends: Any) -> Value:
    axis, size, step = axis_of(x, dim), x.shape[dim], ends[2]
    start, stop = (0 if ends[0] is None else ends[0]), (END if ends[1] is None else ends[1])
    part = cast(part, x.kind)
    to_the_end = stop == size or (isinstance(stop, int) and stop >= END)
    if part.shape[axis] == size and (to_the_end or isinstance(size, int)):
        return part
    if step == 1 and shapes.is_fixed([size, start, stop]):
        span = range(size)[start:stop]  # type: ignore[arg-type]
        around = narrow(x, axis, 0, span.start), narrow(x, axis, span.stop, END)
        return shapes.concat([around[0], part, around[1]], axis)
    if isinstance(step, Value):
        raise Unsupported("its step changes from call to call")
    positions = narrow(shapes.count_to(size), 0, start, stop, step)
    if positions.shape[0] != part.shape[axis]:  # Tracing adds no guard for it.
        fits = elementwise("eq", positions.shape[0], part.shape[axis])
        x = only_if(x, fits, "a slice and what is written to it differ in size")
        positions = shapes.take(
            positions, shapes.count_to(part.shape[axis]) % positions.shape[0], 0
        )
    return _put_along(x, axis, positions, part)


@rule(aten.select_scatter)
def _select_scatter(node: Node, x: Value, part: Value, dim: int, index: Size) -> Value:
    axis = axis_of(x, dim)
    position = _wrapped(reshape(as_value(index), [1]), x.shape[axis])
    return _put_along(x, axis, position, shapes.unsqueeze(part, axis))


def _refuse_masks(node: Node) -> None:
    listed: Any = node.args[1]
    if any(tensors_of(n)[0].element_size() == 1 for n in listed if n is not None):
        raise Unsupported("the number of elements that a mask picks has to be read from the data")


class _Indexed:
    """`x[indices]` as one index into one axis: `flat`, `index` and `axis`."""

    def __init__(self, node: Node, x: Value, indices: list[Value | None]) -> None:
        _refuse_masks(node)
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
        # Indexed axes that are not side by side move to the front.
        self.axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self.order = [*others[: self.axis], *axes, *others[self.axis :]]
        self.moved = shapes.permute(x, self.order)
        self.before = self.moved.shape[: self.axis]
        self.after = self.moved.shape[self.axis + len(axes) :]
        length = shapes.product(x.shape[axis] for axis in axes)
        self.flat = reshape(self.moved, [*self.before, length, *self.after])
        self.index = _wrapped(given[axes[0]], x.shape[axes[0]])
        for axis in axes[1:]:
            self.index = self.index * x.shape[axis] + _wrapped(given[axis], x.shape[axis])


def _outer_product(node: Node, indices: list[Value | None]) -> dict[int, Value] | None:
    """Each axis's own index, if they are as in `x[rows[:, None], columns]`.

    Resizing indexes like that, and so does the building of attention masks.
    """
    _refuse_masks(node)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    rows, places = {}, []
    for axis, index in given.items():
        varying = [place for place, size in enumerate(index.shape, -index.rank) if size != 1]
        if len(varying) > 1:
            return None
        places += varying
        rows[axis] = reshape(index, [index.shape[varying[0]] if varying else 1])
    side_by_side = max(given) - min(given) < len(given)
    return rows if side_by_side and places == sorted(set(places)) else None


def _count_of(row: Value) -> Size | None:
    """n, if `row` is 0, 1, ..., n - 1 for an n that changes."""
    while row.op == "reshape" or (row.op == "add" and _is_zero(row.inputs[1])):
        row = row.inputs[0]
    return row.shape[0] if row.op == "range" else None


def _is_zero(x: Value) -> bool:
    return x.rank == 0 and array_of(x) == 0


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(node: Node, x: Value, indices: list[Value | None]) -> Value:
    if rows := _outer_product(node, indices):
        picked = broadcast(*(index.shape for index in indices if index is not None))
        shape = [*x.shape[: min(rows)], *picked, *x.shape[max(rows) + 1 :]]
        for axis, row in rows.items():
            if (count := _count_of(row)) is not x.shape[axis]:
                check = _wrapped if count is None else _checked
                x = shapes.take(x, check(row, x.shape[axis]), axis)
        return reshape(x, shape)
    indexed = _Indexed(node, x, indices)
    return shapes.take(indexed.flat, indexed.index, indexed.axis)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(node: Node, x: Value, indices: list[Any], values: Value, add: bool) -> Value:
    mask = indices[-1]
    only_a_mask = mask is not None and mask.kind is BOOL and all(i is None for i in indices[:-1])
    if only_a_mask and all(size == 1 for size in values.shape):
        mask = reshape(mask, [*mask.shape, *[1] * (x.rank - mask.rank - len(indices) + 1)])
        fill = reshape(values, [])
        return where(mask, x + fill if add else fill, x)
    at = _Indexed(node, x, indices)
    picked = [*at.before, *at.index.shape, *at.after]
    if values.rank > len(picked):
        values = reshape(values, values.shape[values.rank - len(picked) :])
    count = shapes.product(at.index.shape)
    updates = reshape(shapes.expand(values, picked), [*at.before, count, *at.after])
    flat = _put_along(at.flat, at.axis, reshape(at.index, [count]), updates, add)
    return shapes.permute(reshape(flat, at.moved.shape), shapes.inverse(at.order))
