"""Finds the shapes that a piece meets often, which may be faster on an engine of their own."""

from collections import Counter

#: A shape is hot with more than this share of the calls, and outside a warm-up with so many.
_SHARE, _CALLS = 1 / 3, 8
#: The counts start again after this many calls, so that they follow the traffic.
_WINDOW = 256
#: Each engine costs memory and a build, so only this many shapes are tried.
_MOST_TRIED = 4

Sizes = tuple[int, ...]


class HotShapes:
    """Counts the calls of one general engine. Threads need no lock: a lost count does no harm."""

    def __init__(self) -> None:
        self.tried: frozenset[Sizes] = frozenset()
        self._counts, self._total = Counter[Sizes](), 0

    def count(self, sizes: Sizes) -> bool:
        """Counts a call. Once in so many calls of a hot shape, it returns True."""
        if self._total >= _WINDOW:
            self._counts, self._total = Counter(), 0
        self._total += 1
        self._counts[sizes] = count = self._counts.get(sizes, 0) + 1
        return count % _CALLS == 0 and count > _SHARE * self._total and self.may_try(sizes)

    def may_try(self, sizes: Sizes) -> bool:
        return sizes not in self.tried and len(self.tried) < _MOST_TRIED

    def in_a_warm_up(self) -> list[Sizes]:
        """The hot shapes. One call says little about lengths, so it counts only for a batch."""
        often = ((s, n) for s, n in self._counts.most_common(2) if n > _SHARE * self._total)
        return [sizes for sizes, count in often if sizes and (count > 1 or len(sizes) == 1)]
