"""Builds the part of a program that works out, on each call, which rows of a grid are needed."""

import functools
import math
import operator
from collections.abc import Sequence

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.rows import layouts
from fxsplit_backend.ir.rows.attention import Attention, Users, with_four_axes
from fxsplit_backend.ir.rows.grids import Grid, Needs
from fxsplit_backend.ir.rows.magnitudes import ENTRY_LIMIT, Magnitudes
from fxsplit_backend.ir.rows.packing import rows_first
from fxsplit_backend.ir.shapes import reduce, reshape
from fxsplit_backend.ir.value import Value, elementwise, number_of


def needed_rows(
    program: Program,
    grid: Grid,
    needs: Needs,
    bounds: Magnitudes,
    low: float,
    users: Users,
) -> Value:
    """Booleans for [texts, positions]. All are true in a call for which the proof does not hold.

    A mask hides a key for sure if it is at most `low`.
    """
    masks = [mask for mask in dict.fromkeys(a.mask for a in needs.masked) if mask is not None]
    marks = [open_keys(grid, masks, low), *(_on_grid(*mark(), grid) for mark in needs.marks)]
    needed = shapes.expand(functools.reduce(operator.or_, marks), _sizes(grid))
    holds = [reduce("amax", needed), *(~reduce("amax", x) for x in dict.fromkeys(bounds.nowhere))]
    holds += [_is_small(program, x) for x in bounds.entries]
    kinds = (
        (a.mask, _zeroed(a, users, needs), a.result in needs.packed) for a in bounds.attentions
    )
    for mask, zeroed, is_packed in dict.fromkeys(kinds):
        if mask is not None:
            asked = reshape(needed, [needed.shape[0], 1, needed.shape[1], 1]) if is_packed else None
            holds.append(_is_sound(mask, low, zeroed, asked))
    return needed | ~functools.reduce(operator.and_, holds)


def _sizes(grid: Grid) -> list[int | Value]:
    return [grid.texts.size, grid.positions.size]


def open_keys(grid: Grid, masks: Sequence[Value], low: float) -> Value:
    """The positions that some query may attend to. Those of a KV cache come before the grid's."""

    def of(mask: Value) -> Value:
        keys = ~(reduce("amax", with_four_axes(mask), [1, 2]) <= low)
        if keys.shape[1] in (1, length := grid.positions.size):
            return keys
        keys = shapes.narrow(keys, 1, -length, shapes.END)
        keys.shape = keys.shape[0], length
        return keys

    found: Value = functools.reduce(operator.or_, map(of, masks))
    return found


def _on_grid(mark: Value, layout: layouts.Layout, grid: Grid) -> Value:
    """Whether any of a row's booleans is true. They may be broadcast along any axis."""
    rows = layouts.row_axes(layout)
    mark = reduce("amax", mark, [axis for axis in range(mark.rank) if axis not in rows], keep=True)
    own = layouts.layout_of(mark.shape, rows)
    mark = rows_first(shapes.expand(mark, layouts.shape_of(own, {})), own, grid, _sizes(grid))
    others = range(2, mark.rank)
    if any(mark.shape[axis] != 1 for axis in others):
        return reduce("amax", mark, others)
    return reshape(mark, mark.shape[:2])


def _is_small(program: Program, x: Value) -> Value:
    """False for a NaN too."""
    if x.op == "input" and (port := program.arguments[x.attrs["position"]]) and port.is_cache:
        zeros = shapes.full([*x.shape[:2], 1, x.shape[3]], 0.0)  # The cache may be empty.
        x = shapes.concat([x, zeros], 2)
    return reduce("amin", reduce("sum", elementwise("abs", x), [-1]) <= ENTRY_LIMIT)


def _zeroed(attention: Attention, users: Users, needs: Needs) -> Value | None:
    """The condition under which a row of the result gives way to a number."""
    user, *others = users[attention.result]
    if others or user is None or user.op != "where" or user.inputs[0] in needs.later:
        return None
    condition, fill, _ = user.inputs
    is_by_row = condition.rank == 4 and condition.shape[3] == 1
    return condition if is_by_row and number_of(fill) is not None else None


def _is_sound(mask: Value, low: float, zeroed: Value | None, asked: Value | None) -> Value:
    """Whether no query gives a NaN, and each that is `asked` for sees only the open keys.

    One whose keys are all masked sees them all, unless that is by minus infinity.
    """
    best = reduce("amax", with_four_axes(mask), [3], keep=True)
    sees_all = best <= low / 2
    is_fine = (best > -math.inf) & ~(sees_all if asked is None else sees_all & asked)
    return reduce("amin", (best < 1e30) & (is_fine if zeroed is None else is_fine | zeroed))
