"""The indices that pack a batch's needed rows, and that lay them out for attention again."""

import functools
from dataclasses import dataclass

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rows.attention import with_four_axes
from fxsplit_backend.ir.shapes import along, count_to, narrow, reduce, reshape, take
from fxsplit_backend.ir.value import INT, Size, Value, cast, elementwise, where


def flat(x: Value) -> Value:
    """With its first two axes as one."""
    return reshape(x, [shapes.product(x.shape[:2]), *x.shape[2:]])


def _chosen_first(chosen: Value) -> tuple[Value, Value, Value]:
    """Sorts booleans along their last axis, stably.

    Returns each element's new place, the old place of each, and how many are true up to it.
    """
    ones, axis = cast(chosen, INT), chosen.rank - 1
    counts = Value("cumsum", [ones], INT, ones.shape, axis=axis)
    old = shapes.expand(along(count_to(ones.shape[axis]), axis, ones.rank), ones.shape)
    new = where(chosen, counts - 1, reduce("amax", counts, [axis], keep=True) + (old - counts))
    return new, Value("scatter", [old, new, old], INT, ones.shape, axis=axis, how="none"), counts


def _gathered(x: Value, index: Value, axis: int) -> Value:
    return Value("gather", [x, index], x.kind, index.shape, axis=axis)


@dataclass(frozen=True, eq=False)
class Batch:
    """Some `texts`, or all, each with its needed rows first, and cut to the longest.

    For [texts, rows], `positions` has each row's position in its text, and `places` its packed row.
    A text is filled up with its own padding, so its mask still holds.
    """

    texts: Value | None
    positions: Value
    places: Value

    def of_scores(self, x: Value, axes: tuple[int, ...]) -> Value:
        """A mask or a bias, with this batch's rows along these `axes`."""
        if all(size == 1 for size in x.shape):
            return x
        x, (count, length) = with_four_axes(x), self.positions.shape
        if self.texts is not None and x.shape[0] != 1:
            x = take(x, self.texts, 0)
        for axis in (axis for axis in axes if x.shape[axis] != 1):
            x = shapes.expand(x, [count, *x.shape[1:]])
            index = reshape(
                self.positions, [count, *(length if a == axis else 1 for a in (1, 2, 3))]
            )
            shape = [length if a == axis else size for a, size in enumerate(x.shape)]
            x = _gathered(x, shapes.expand(index, shape), axis)
        return x


class Rows:
    """`needed` says for [texts, positions] which rows to compute. There has to be one.

    `sources` has each packed row's place in the flattened batch. `places` has each place's packed
    row, or any other if it has none.
    """

    def __init__(self, needed: Value) -> None:
        _, old, counts = _chosen_first(flat(needed))
        self.sources = narrow(old, 0, 0, reduce("amax", counts))
        self.places = reshape(elementwise("maximum", counts - 1, 0), needed.shape)
        self._new, self._old, counts = _chosen_first(needed)
        self._lengths = reduce("amax", counts, [1])
        self.batches = functools.cache(self._batches)

    def _batches(self, count: int) -> tuple[list[Batch], Value]:
        """So many batches of like texts, and each packed row's place among all their rows.

        Each but the last has the texts that are over half as long as the longest that is left.
        """
        if count == 1:
            whole = self._batch(None, reduce("amax", self._lengths))
            starts = count_to(self._new.shape[0]) * whole.positions.shape[1]
            return [whole], self._from(starts)
        left, batches = self._lengths, list[Batch]()
        starts, before = left * 0, cast(0, INT)
        for number in range(count):
            longest = elementwise("maximum", reduce("amax", left), 1)
            chosen = left * 2 > longest if number < count - 1 else left > 0
            new, old, counts = _chosen_first(chosen)
            size = elementwise("maximum", reduce("amax", counts), 1)  # No engine takes none.
            batches.append(self._batch(narrow(old, 0, 0, size), longest))
            starts = where(chosen, before + new * longest, starts)
            left, before = where(chosen, 0, left), before + size * longest
        return batches, self._from(starts)

    def _batch(self, texts: Value | None, longest: Size) -> Batch:
        old, places = (x if texts is None else take(x, texts, 0) for x in (self._old, self.places))
        positions = narrow(old, 1, 0, longest)
        return Batch(texts, positions, _gathered(places, positions, 1))

    def _from(self, starts: Value) -> Value:
        return take(flat(along(starts, 0, 2) + self._new), self.sources, 0)
