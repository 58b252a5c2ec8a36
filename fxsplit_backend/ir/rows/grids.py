"""Finds the tensors that share a batch of positions, and which of their rows the results need."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rows import layouts
from fxsplit_backend.ir.rows.attention import Attention, Users, appended, batch_of
from fxsplit_backend.ir.rows.layouts import Index, Layout
from fxsplit_backend.ir.rows.picked import rows_read
from fxsplit_backend.ir.value import BOOL, FLOAT, INT, Value, cast, constant, in_order

#: Makes booleans that say which rows a reader needs, with their layout.
Mark = Callable[[], tuple[Value, Layout]]


@dataclass(eq=False)
class Grid:
    """Tensors with a row for each position of each text, joined by operations that go row by row.

    `operands` has the layouts of the inputs of each value that such an operation gives.
    """

    texts: Index
    positions: Index
    layouts: dict[Value, Layout] = field(default_factory=dict)
    operands: dict[Value, list[Layout | None]] = field(default_factory=dict)

    def holds(self, x: Value, axis: int = 2) -> bool:
        """Whether it is one of these, laid out as attention takes it."""
        return self.layouts.get(x) == batch_of(x, self.texts, self.positions, axis)

    def is_whole(self, layout: Layout | None) -> bool:
        """Whether the layout has each of the grid's indices."""
        count = sum(isinstance(factor, Index) for axis in layout or () for factor in axis)
        return count == 1 + (self.texts.size != 1)


def grids_of(users: Users, attentions: Mapping[Value, Attention]) -> Iterator[Grid]:
    """Each spreads from an attention that has a mask, in both directions."""
    taken = {step for attention in attentions.values() for step in attention.steps}
    by_query: dict[Value, list[Value]] = {}
    for attention in attentions.values():
        by_query.setdefault(attention.q, []).append(attention.result)
    for start in (x for a in attentions.values() if a.mask is not None for x in (a.q, a.v)):
        if start in taken or start.shape[2] == 1:
            continue
        grid = Grid(Index(start.shape[0]), Index(start.shape[2]))
        pending = [(start, batch_of(start, grid.texts, grid.positions))]
        while pending:
            value, layout = pending.pop()
            others = [f for axis in layout for f in axis if not isinstance(f, Index)]
            if value in taken or value.kind is INT or not shapes.is_fixed(others):
                continue
            taken.add(value)
            grid.layouts[value] = layout
            if grid.holds(value):
                ends = [attentions[value].q] if value in attentions else []
                ends += by_query.get(value, ())
                pending += [(x, batch_of(x, grid.texts, grid.positions)) for x in ends]
            if value not in attentions and (found := _row_by_row(value, layout)):
                grid.operands[value] = found
                pairs = zip(value.inputs, found, strict=True)
                whole = ((x, own) for x, own in pairs if own and grid.is_whole(own))
                pending += [(x, own) for x, own in whole if x.kind is FLOAT]
            for user in (u for u in users[value] if u is not None and u not in attentions):
                own = layouts.result_layout(user, user.inputs.index(value), layout)
                pending += [(user, own)] if own and _row_by_row(user, own) else []
        yield grid


def _row_by_row(value: Value, layout: Layout) -> list[Layout | None] | None:
    """A product with a matrix for each text needs the texts apart."""
    found = None if value.op == "attention" else layouts.operand_layouts(value, layout)
    return None if found is None or (value.op == "matmul" and found[1]) else found


class Needs:
    """Goes back from the results, which count as readers of every row if they are `kept`.

    `whole` has each value that is needed in all rows, with the reader that is the cause, or None
    for the caller. Of the others, only these rows are needed: those in `marks`, and the keys that
    each of `masked` lets through. `packed` are the ones worth computing in those rows alone.
    """

    def __init__(
        self,
        grid: Grid,
        users: Users,
        attentions: Mapping[Value, Attention],
        kept: Sequence[Value],
    ) -> None:
        self._grid, self._users, self._attentions = grid, users, attentions
        starts = {value for value in grid.operands if _starts_packing(value)}
        #: What is needed to choose the rows must be there before any of these.
        self.later = downstream(users, starts)
        sizes = [s for s in (grid.texts.size, grid.positions.size) if isinstance(s, Value)]
        self.whole: dict[Value, Value | None] = {x: x for x in in_order(sizes)}
        self.whole |= dict.fromkeys(kept)
        self.marks: list[Mark] = []
        self.masked: dict[Attention, None] = {}
        self._roles = dict(self._roles_in_attention())
        asked: dict[Value, list[Mark | Attention]] = {}
        for value in reversed([value for value in users if value in grid.layouts]):
            for user in dict.fromkeys(user for user in users[value] if user is not None):
                self._hear(value, user, asked.setdefault(value, []))
        self.packed: dict[Value, None] = {}
        for value in (v for v in users if v in grid.layouts and v not in self.whole):
            if value in starts or any(x in self.packed for x in self._row_inputs(value)):
                self.packed[value] = None
                for need in asked.get(value, ()):
                    if isinstance(need, Attention):
                        self.masked[need] = None
                    else:
                        self.marks.append(need)

    def _row_inputs(self, value: Value) -> Sequence[Value]:
        if value in self._attentions:
            q = self._attentions[value].q
            return [q] if self._grid.holds(value) and self._grid.holds(q) else []
        return value.inputs if value in self._grid.operands else []

    def _roles_in_attention(self) -> Iterator[tuple[tuple[Value, Value], tuple[Attention, bool]]]:
        """By an operand and its user: the attention, and whether the operand is its queries."""
        for each in self._attentions.values():
            first = each.steps[0] if each.steps else each.result
            if self._row_inputs(each.result) and each.q not in (each.k, each.v, each.mask):
                yield (each.q, first), (each, True)
            if each.mask is None or each.mask in self.later or not sources_of(each.mask):
                continue
            for x, user, axis in (each.k, first, each.key_axis), (each.v, each.result, 2):
                new, steps = appended(x, self._users) if axis == 2 else (x, [])
                is_alone = not steps or steps[-1].inputs.count(new) == 1
                if self._grid.holds(new, axis) and x is not each.q and is_alone:
                    yield (new, steps[-1] if steps else user), (each, False)

    def _hear(self, x: Value, user: Value, asked: list[Mark | Attention]) -> None:
        """Notes which rows of `x` one of its users needs."""
        grid, layout = self._grid, self._grid.layouts[x]
        attention, is_query = self._roles.get((x, user), (None, False))
        if attention is not None and not is_query:
            asked.append(attention)
            return
        own = zip(user.inputs, grid.operands.get(user, ()), strict=False)
        is_rowwise = is_query or {given for y, given in own if y is x} == {layout}
        follows = attention.result if attention else user
        if is_rowwise and follows not in self.whole:
            return
        mark = self._unmasked(x, user) if is_rowwise else self._read(x, user, layout)
        if mark is not None:
            asked.append(mark)
        else:
            self.whole.setdefault(x, self.whole[follows] if is_rowwise else user)

    def _unmasked(self, x: Value, user: Value) -> Mark | None:
        """The rows that a `where` chooses, or that a product does not zero before a sum."""
        if user.inputs.count(x) > 1 or x in self._attentions:  # Its zeros are not for padding.
            return None
        is_summed = all(u is not None and u.op in ("sum", "mean") for u in self._users[user])
        if user.op == "where":
            mask, is_negated = user.inputs[0], x is user.inputs[2]
        elif user.op == "mul" and is_summed:
            mask, is_negated = user.inputs[user.inputs[0] is x], False
        else:
            return None
        if mask in self.later or not sources_of(mask):
            return None
        while mask.op == "expand" or (mask.op == "cast" and mask.kind is FLOAT):
            mask = mask.inputs[0]

        def mark() -> tuple[Value, Layout]:
            chosen = cast(shapes.reshape(mask, (1,) * (user.rank - mask.rank) + mask.shape), BOOL)
            return ~chosen if is_negated else chosen, self._grid.layouts[user]

        return mark

    def _read(self, x: Value, user: Value, layout: Layout) -> Mark | None:
        """The rows that a slice, a take, a gather or a product with a mask reads."""
        if user.op == "matmul" and user.inputs[1] is x and user.inputs[0] not in self.later:
            return self._weighted(x, user.inputs[0], layout)
        others = user.inputs[1:]
        if user.op not in ("slice", "take", "gather") or not self.later.isdisjoint(others):
            return None
        axis, rows = user.attrs["axis"], layouts.row_axes(layout)
        is_few = rows_read(user) if user.op == "slice" else user.shape != x.shape
        if not is_few or self._grid.positions not in rows.get(axis, ()):
            return None

        def mark() -> tuple[Value, Layout]:
            if user.op == "gather":
                index, shape = others[0], list(x.shape)
            else:
                places = shapes.count_to(x.shape[axis])
                sizes = [None] if user.op == "slice" else others[0].shape
                places = Value(user.op, [places, *others], INT, sizes, **{**user.attrs, "axis": 0})
                index = shapes.reshape(places, [shapes.product(places.shape)])
                shape = [size if a == axis else 1 for a, size in enumerate(x.shape)]
                index = shapes.along(index, axis, x.rank)
            zeros, ones = shapes.full(shape, constant(0)), shapes.full(index.shape, constant(1))
            read = Value("scatter", [zeros, index, ones], INT, shape, axis=axis, how="none")
            return cast(read, BOOL), layout

        return mark

    def _weighted(self, x: Value, weights: Value, layout: Layout) -> Mark | None:
        is_pooled = weights.rank == x.rank and layout[-2] == (self._grid.positions,)
        if not is_pooled or not sources_of(weights) or weights.shape[:-2] != x.shape[:-2]:
            return None
        if x.rank - 1 in layouts.row_axes(layout):
            return None
        return lambda: (shapes.transpose(cast(weights, BOOL)), layout)


def _starts_packing(value: Value) -> bool:
    return value.op in ("normalize", "rms_norm") or layouts.weights_in(value) > 0


def downstream(users: Users, starts: set[Value]) -> set[Value]:
    found = set(starts)
    for value in users:
        if not found.isdisjoint(value.inputs):
            found.add(value)
    return found


def sources_of(mask: Value) -> list[Value]:
    """The tensors among the arguments whose values it depends on, but for tables of floats."""
    found, seen, pending = [], set(), [mask]
    while pending:
        if (value := pending.pop()) not in seen and value.op != "dim":
            seen.add(value)
            is_a_lookup = value.op == "take" and value.kind is FLOAT and value.inputs[1].rank > 1
            found += [value] if value.op == "input" and value.rank else []
            pending += value.inputs[is_a_lookup:]
    return found
