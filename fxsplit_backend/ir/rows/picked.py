"""Has layers compute only the few rows that are picked from their result, such as a class token."""

from collections.abc import Hashable
from dataclasses import dataclass

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.rows import layouts
from fxsplit_backend.ir.rows.layouts import Index, Layout
from fxsplit_backend.ir.value import FLOAT, Value, credit


@dataclass(frozen=True, eq=False)
class _Pick:
    """The `count` rows along `index` that a slice or a take reads."""

    reader: Value
    index: Index
    count: int

    def of(self, x: Value, layout: Layout) -> Value:
        [(axis, factors)] = layouts.row_axes(layout).items()
        apart = [*x.shape[:axis], *map(layouts.size_of, factors), *x.shape[axis + 1 :]]
        x, at = shapes.reshape(x, apart), axis + factors.index(self.index)
        others = self.reader.inputs[1:]
        if self.reader.op == "take":
            others = (shapes.reshape(others[0], [self.count]),)
        shape = [*apart[:at], self.count, *apart[at + 1 :]]
        picked = Value(self.reader.op, [x, *others], x.kind, shape, **self.reader.attrs)
        picked.attrs["axis"] = at
        return shapes.reshape(picked, self.shape(layout))

    def shape(self, layout: Layout) -> list[int | Value]:
        return layouts.shape_of(layout, {self.index: self.count})


_Need = tuple[_Pick, Layout]


def compute_picked_rows(program: Program) -> None:
    needs, operands, readers = _needs(program)
    products = [value for value in operands if layouts.weights_in(value)]
    if not (picks := {needs[product][0] for product in products}):
        return
    total = sum(map(layouts.weights_in, program.values()))
    program.picked = len(products), sum(map(layouts.weights_in, products)) / total
    fewer: dict[Value, Value] = {}

    def replacement(value: Value) -> Value | None:
        if value in operands and (pick := needs[value][0]) in picks:
            pairs = zip(value.inputs, operands[value], strict=True)
            inputs = [x if own is None else rows_of(x, pick, own) for x, own in pairs]
            fewer[value] = layouts.rebuilt(value, inputs, pick.shape(needs[value][1]))
        elif value in readers and value.inputs[0] in fewer:
            return shapes.reshape(fewer[value.inputs[0]], value.shape)
        return None

    def rows_of(x: Value, pick: _Pick, layout: Layout) -> Value:
        rows = fewer[x] if x in fewer else pick.of(x, layout)
        credit(rows, pick.reader.origins)
        return rows

    program.rewrite(replacement)


def _needs(
    program: Program,
) -> tuple[dict[Value, _Need], dict[Value, list[Layout | None]], set[Value]]:
    """The values that all users need the same rows of; the layouts of the operands of those that
    can be computed so; and the slices and takes that began it."""
    needs: dict[Value, _Need] = {}
    whole = {*program.results, *program.assertions}
    operands: dict[Value, list[Layout | None]] = {}
    picks: dict[Hashable, _Pick] = {}
    readers: set[Value] = set()
    for value in reversed(program.values()):
        asked: list[_Need | None] = [None] * len(value.inputs)
        pick, layout = (None, ()) if value in whole else needs[value]
        if pick and (found := layouts.operand_layouts(value, layout)):
            operands[value], asked = found, [own and (pick, own) for own in found]  # type: ignore[misc]
        elif count := rows_read(value):
            x, axis = value.inputs[0], value.attrs["axis"]
            key = value.op, value.inputs[1:], value.attrs.get("step"), x.shape[axis]
            pick = picks.setdefault(key, _Pick(value, Index(x.shape[axis]), count))
            asked[0] = pick, layouts.layout_of(x.shape, {axis: [pick.index]})
            readers.add(value)
        for x, need in zip(value.inputs, asked, strict=True):
            if need is None or needs.setdefault(x, need) != need:
                whole.add(x)
    return needs, operands, readers


def rows_read(value: Value) -> int | None:
    """How many, if it reads a fixed number that is at most half."""
    if value.op not in ("slice", "take") or value.kind is not FLOAT:
        return None
    axis = value.attrs["axis"]
    sizes = (
        value.fixed_sizes[axis : axis + 1] if value.op == "slice" else value.inputs[1].fixed_sizes
    )
    if len(sizes) > 1 or (count := sizes[0] if sizes else 1) is None:
        return None
    length = value.inputs[0].fixed_sizes[axis]
    return count if length is None or 2 * count <= length else None
