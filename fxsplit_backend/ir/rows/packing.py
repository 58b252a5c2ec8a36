"""Gathers the needed rows of a grid once, and runs its layers on them as one long text.

Only attention gets batches again.
"""

import functools
from collections.abc import Mapping, Sequence

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.rows import layouts
from fxsplit_backend.ir.rows.attention import Attention
from fxsplit_backend.ir.rows.batches import Batch, Rows, flat
from fxsplit_backend.ir.rows.grids import Grid, Needs
from fxsplit_backend.ir.rows.layouts import Layout
from fxsplit_backend.ir.shapes import reshape, take
from fxsplit_backend.ir.value import Size, Value, credit

#: Attention takes the texts in so many batches, by their lengths. A third gains little on 32
#: sentences, and loses on 8.
_BATCHES = 2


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
    if x.op != "permute":
        return x
    moved = [axis for axis in x.attrs["order"] if x.inputs[0].shape[axis] != 1]
    return reshape(x.inputs[0], x.shape) if moved == sorted(moved) else x


class Packer:
    """`needed` says for [texts, positions] which rows to compute."""

    def __init__(self, grid: Grid, needed: Value) -> None:
        self._grid, self._rows = grid, Rows(needed)
        self._sizes = {grid.texts: 1, grid.positions: self._rows.sources.shape[0]}
        self._of_scores = functools.cache(Batch.of_scores)

    def rewrite(
        self, program: Program, needs: Needs, attentions: Mapping[Value, Attention]
    ) -> None:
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
            rows_of_x = flat(rows_first(x, own, grid, self._rows.places.shape))
            return self._pack(rows_of_x, own, self._rows.sources)

        def replacement(value: Value) -> Value | None:
            if value not in given:
                return None
            layout = grid.layouts[value]
            if value in attentions:
                packed[value] = self._attend(attentions[value], packed)
            else:
                pairs = zip(given[value], grid.operands[value], strict=True)
                inputs = [operand(value, x, own) for x, own in pairs]
                shape = layouts.shape_of(layout, self._sizes)
                packed[value] = layouts.rebuilt(value, inputs, shape)
            credit(packed[value], value.origins)
            if all(user in given or user in inner for user in users[value]):
                return None
            return self._unpack(packed[value], layout, self._rows.places)

        program.rewrite(replacement)

    def _pack(self, rows: Value, layout: Layout, sources: Value) -> Value:
        return _laid_out(shapes.unsqueeze(take(rows, sources, 0), 0), layout, self._grid)

    def _unpack(self, x: Value, layout: Layout, places: Value) -> Value:
        rows = flat(rows_first(x, layout, self._grid, [*self._sizes.values()]))
        return _laid_out(take(rows, places, 0), layout, self._grid)

    def _attend(self, attention: Attention, packed: Mapping[Value, Value]) -> Value:
        grid, layout = self._grid, self._grid.layouts[attention.result]
        has_own_keys = attention.k in packed and attention.v in packed
        batches, sources = self._rows.batches(
            _BATCHES if has_own_keys and grid.texts.size != 1 else 1
        )
        axes, results = (2, 3) if has_own_keys else (2,), []

        def laid_out(x: Value, places: Value) -> Value:
            return self._unpack(packed[x], grid.layouts[x], places) if x in packed else x

        for batch in batches:
            places = batch.places if has_own_keys else self._rows.places
            k, v = (laid_out(x, places) for x in (attention.k, attention.v))
            of_scores = functools.partial(self._of_scores, batch, axes=axes)
            result = attention.on(laid_out(attention.q, batch.places), k, v, of_scores)
            results.append(flat(rows_first(result, layout, grid, batch.places.shape)))
        return self._pack(shapes.concat(results, 0), layout, sources)
