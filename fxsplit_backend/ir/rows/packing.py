"""Gathers the needed rows of a grid once, and runs its layers on them as one long text.

Attention gets a batch again, with each text's needed rows first, and cut to the longest.
"""

import functools
from collections.abc import Mapping, Sequence

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.rows import layouts
from fxsplit_backend.ir.rows.attention import Attention, with_four_axes
from fxsplit_backend.ir.rows.grids import Grid, Needs
from fxsplit_backend.ir.rows.layouts import Layout
from fxsplit_backend.ir.shapes import reshape, take
from fxsplit_backend.ir.value import INT, Size, Value, cast, credit, elementwise, where


def rows_first(x: Value, layout: Layout, grid: Grid, sizes: Sequence[Size]) -> Value:
    """As [texts, positions, ...], which are of these `sizes` in `x`."""
    factors, order = _apart(layout, grid)
    known = dict(zip((grid.texts, grid.positions), sizes, strict=True))
    return _permuted(reshape(x, [layouts.size_of(factor, known) for factor in factors]), order)


def _laid_out(x: Value, layout: Layout, grid: Grid) -> Value:
    """The inverse of `rows_first`."""
    known = dict(zip((grid.texts, grid.positions), x.shape, strict=False))
    x = _permuted(x, shapes.inverse(_apart(layout, grid)[1]))
    return reshape(x, layouts.shape_of(layout, known))


def _apart(layout: Layout, grid: Grid) -> tuple[list[object], list[int]]:
    """Its factors, and the order that puts the indices first."""
    factors: list[object] = [factor for axis in layout for factor in axis or (1,)]
    if grid.texts not in factors:
        factors[: factors[0] == 1] = [grid.texts]
    first = [factors.index(grid.texts), factors.index(grid.positions)]
    return factors, [*first, *(axis for axis in range(len(factors)) if axis not in first)]


def _permuted(x: Value, order: Sequence[int]) -> Value:
    """With no copy if only axes of one element move."""
    x = shapes.permute(x, order)
    moved = [axis for axis in x.attrs["order"] if x.inputs[0].shape[axis] != 1] if x.op == "permute" else [1, 0]
    return reshape(x.inputs[0], x.shape) if moved == sorted(moved) else x


def _flat(x: Value) -> Value:
    return reshape(x, [shapes.product(x.shape[:2]), *x.shape[2:]])


def _needed_first(needed: Value) -> tuple[Value, Value, Value]:
    """For booleans in rows: each element's new place, the old place of each, and the running count."""
    ones = cast(needed, INT)
    counts = Value("cumsum", [ones], INT, ones.shape, axis=1)
    old = shapes.expand(shapes.along(shapes.count_to(ones.shape[1]), 1, 2), ones.shape)
    new = where(needed, counts - 1, shapes.narrow(counts, 1, -1, shapes.END) + (old - counts))
    new.shape = ones.shape
    return new, Value("scatter", [old, new, old], INT, ones.shape, axis=1, how="none"), counts


def _gathered(x: Value, index: Value, axis: int) -> Value:
    return Value("gather", [x, index], x.kind, index.shape, axis=axis)


class Packer:
    """`needed` says for [texts, positions] which rows to compute. There has to be one."""

    def __init__(self, grid: Grid, needed: Value) -> None:
        self._grid, self._sizes = grid, needed.shape
        _, old, counts = _needed_first(reshape(needed, [1, shapes.product(needed.shape)]))
        old, counts = (reshape(x, x.shape[1:]) for x in (old, counts))
        #: For each packed row, its place in the flattened batch.
        self._rows = shapes.narrow(old, 0, 0, shapes.reduce("amax", counts))
        #: For each place in the batch, its packed row, or any other if it has none.
        self._places = reshape(elementwise("maximum", counts - 1, 0), needed.shape)
        new, old, counts = _needed_first(needed)
        #: For attention's batch: each row's position in its text, and its packed row.
        self._order = shapes.narrow(old, 1, 0, shapes.reduce("amax", counts))
        self._short_places = _gathered(self._places, self._order, 1)
        starts = shapes.along(shapes.count_to(needed.shape[0]) * self._order.shape[1], 0, 2)
        self._short_rows = take(_flat(starts + new), self._rows, 0)
        self._of_scores = functools.cache(self._shortened)

    def rewrite(self, program: Program, needs: Needs, attentions: Mapping[Value, Attention]) -> None:
        grid, users = self._grid, program.users()
        given = {value: value.inputs for value in needs.packed}
        inner = {step for value in given if value in attentions for step in attentions[value].steps}
        packed: dict[Value, Value] = {}

        def operand(value: Value, x: Value, own: Layout | None) -> Value:
            if own is None or x in packed:
                return x if own is None else packed[x]
            if not grid.is_whole(own):  # It is broadcast along one of the two indices.
                x = reshape(x, (1,) * (value.rank - x.rank) + x.shape)
                rows = layouts.row_axes(grid.layouts[value])
                x = shapes.expand(x, [(value if a in rows else x).shape[a] for a in range(x.rank)])
                own = layouts.layout_of(x.shape, rows)
            return self._pack(x, own, self._sizes, self._rows)

        def replacement(value: Value) -> Value | None:
            if value not in given:
                return None
            layout = grid.layouts[value]
            if value in attentions:
                packed[value] = self._attend(attentions[value], packed)
            else:
                pairs = zip(given[value], grid.operands[value], strict=True)
                inputs = [operand(value, x, own) for x, own in pairs]
                shape = layouts.shape_of(layout, self._packed_sizes)
                packed[value] = layouts.rebuilt(value, inputs, shape)
            credit(packed[value], value.origins)
            if all(user in given or user in inner for user in users[value]):
                return None
            return self._unpack(packed[value], layout, self._places)

        program.rewrite(replacement)

    @property
    def _packed_sizes(self) -> dict[layouts.Index, Size]:
        return {self._grid.texts: 1, self._grid.positions: self._rows.shape[0]}

    def _pack(self, x: Value, layout: Layout, sizes: Sequence[Size], rows: Value) -> Value:
        taken = take(_flat(rows_first(x, layout, self._grid, sizes)), rows, 0)
        return _laid_out(shapes.unsqueeze(taken, 0), layout, self._grid)

    def _unpack(self, x: Value, layout: Layout, places: Value) -> Value:
        rows = _flat(rows_first(x, layout, self._grid, [1, self._rows.shape[0]]))
        return _laid_out(take(rows, places, 0), layout, self._grid)

    def _attend(
        self, attention: Attention, packed: Mapping[Value, Value]
    ) -> Value:
        grid, k, v = self._grid, attention.k, attention.v
        has_own_keys = k in packed and v in packed

        def batch(x: Value, places: Value) -> Value:
            return self._unpack(packed[x], grid.layouts[x], places) if x in packed else x

        q = batch(attention.q, self._short_places)
        k, v = (batch(x, self._short_places if has_own_keys else self._places) for x in (k, v))
        result = attention.on(q, k, v, lambda x: self._of_scores(x, has_own_keys))
        layout = grid.layouts[attention.result]
        return self._pack(result, layout, self._order.shape, self._short_rows)

    def _shortened(self, x: Value, has_own_keys: bool) -> Value:
        """A mask or a bias, for the rows of attention's batch."""
        for axis in (2, 3) if has_own_keys else (2,):
            if x.rank >= 4 - axis and x.shape[axis - 4] != 1:
                x, (texts, length) = with_four_axes(x), self._order.shape
                x = shapes.expand(x, [texts, *x.shape[1:]]) if x.shape[0] == 1 else x
                index = reshape(self._order, [texts, 1, *((length, 1) if axis == 2 else (1, length))])
                shape = [texts, *(length if a == axis else x.shape[a] for a in (1, 2, 3))]
                x = _gathered(x, shapes.expand(index, shape), axis)
        return x
