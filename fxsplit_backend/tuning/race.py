"""Times a graph's engines against the host, and finds the pieces that are slower on an engine."""

import math
from collections.abc import Mapping, Sequence

from fxsplit_backend.graph.work import FLOPS_A_SECOND
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.tuning.timer import Tally, Turns

#: So many calls come first, in which the engines warm up and are checked.
_WARM_CALLS = 12
#: A piece that takes this many seconds, at this share of a core's rate, needs no race.
_LONG, _NEAR_PEAK = 0.02, 0.4
#: A graph that is all one piece stays on its engine if that takes less than this.
_SMALL_SECONDS = 3e-4
#: A verdict holds for inputs of up to this many times the elements that it was reached on.
_HOLDS_FOR = 4
#: With its guards, a call takes at most this many times as long as its graph, and these seconds.
_CLEAR, _ON_THE_WAY = 1.25, 3e-4

#: The seconds of each piece of one call, by name.
Laps = Mapping[str, float]


class Race:
    """Each of `pieces` is held to the host's time for it, and the whole graph to the host's too,
    since an engine also slows the host pieces around it.

    Elements are those of a call's inputs whose sizes change, and `traced` is their traced number.
    """

    def __init__(self, pieces: Sequence[Piece], traced: int) -> None:
        self._pieces, self._traced = {piece.name: piece for piece in pieces}, traced
        self._tallies, self._whole = {name: Tally() for name in self._pieces}, Tally()
        self._turns, self.calls, self._most_elements = Turns[Laps](), 0, 0
        self.is_open = bool(pieces)

    def on_host(self) -> frozenset[str]:
        """The names of the acc pieces that the host serves in the next call."""
        return frozenset(self._pieces if self._turns.is_challengers else ())

    @property
    def holds_up_to(self) -> float:
        return holds_up_to(self._most_elements)

    @property
    def is_clear(self) -> bool:
        """Whether the engines have won by more than a call could lose on its way to the graph."""
        if self.is_open or not (medians := self._whole.medians()):
            return False
        return medians[1] > _CLEAR * medians[0] + _ON_THE_WAY

    def skip(self, by_host: bool) -> None:
        """Counts a call that cannot be scored, so that the host's turn ends."""
        if by_host:
            self._turns.skip()

    def score(self, laps: Laps, by_host: bool, elements: int) -> list[Refusal]:
        """Takes a call with no check, build or fallback. Returns why pieces leave, once they do."""
        self.calls += 1
        self._most_elements = max(self._most_elements, elements)
        if self.calls <= _WARM_CALLS:
            growth = elements / self._traced if self._traced else 1
            pieces = self._pieces.items()
            self._pieces = {n: p for n, p in pieces if not _is_near_peak(p, growth, laps[n])}
            is_small = len(laps) == 1 and max(laps.values()) < _SMALL_SECONDS
            self.is_open &= bool(self._pieces) and not (is_small and self.calls == _WARM_CALLS)
        elif ours := self._turns.add(by_host, laps, elements):
            self._add(ours, laps)
        return self._verdict() if self.is_open else []

    def _add(self, ours: Laps, hosts: Laps) -> None:
        for name in self._pieces:
            self._tallies[name].add(ours[name], hosts[name])
        # A piece that loses leaves by itself, which may be enough for the others.
        leaving = {name for name in self._pieces if self._tallies[name].lead > 0}
        total = sum(min(ours[n], hosts[n]) if n in leaving else ours[n] for n in ours)
        self._whole.add(total, sum(hosts.values()))

    def _verdict(self) -> list[Refusal]:
        refusals = [
            refusal
            for name, piece in self._pieces.items()
            for refusal in self._refusals(self._tallies[name], piece, "piece")
            or self._refusals(self._whole, piece, "graph")
        ]
        tallies = self._whole, *map(self._tallies.__getitem__, self._pieces)
        if refusals or self._turns.is_over or not any(tally.is_open for tally in tallies):
            self.is_open = False
        return refusals

    def _refusals(self, tally: Tally, piece: Piece, what: str) -> list[Refusal]:
        if not tally.has_won(self._turns):
            return []
        ours, hosts = (seconds * 1e3 for seconds in tally.medians())
        reason = f"its {what} took {ours:.3g} ms with its cuts, and {hosts:.3g} ms on the host"
        return slower(piece, reason)


def slower(piece: Piece, reason: str) -> list[Refusal]:
    assert piece.target is not None
    return [Refusal.of(node, piece.target, "slower", reason) for node in piece.nodes]


def holds_up_to(elements: int) -> float:
    return _HOLDS_FOR * elements or math.inf


def _is_near_peak(piece: Piece, growth: float, seconds: float) -> bool:
    return seconds > _LONG and piece.flops * growth > _NEAR_PEAK * FLOPS_A_SECOND * seconds
