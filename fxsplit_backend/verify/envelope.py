"""The kinds of call on which an engine in a lower precision has been seen to keep its tolerance."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend.target import Gauged
from fxsplit_backend.verify.scan import (
    data_inputs,
    ends_of,
    has_a_magnitude,
    peak_of,
    scanned_results,
)

#: A step is a quarter of an octave. A call vouches for so many on each side of its own, so an error
#: that grows in proportion to a measure is seen before it has grown 1.7 times.
_NEAR = 2

#: What was measured, and its step. None stands for a NaN or an infinity, which is never trusted.
_Mark = tuple[Hashable, int] | None


class Envelope:
    """Knows calls by their float inputs' peaks, their results' peaks and the engine's readings.

    Rounding errs by about as much whatever the result is, so a small result is a large error.
    """

    def __init__(self, module: GraphModule) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._floats = [i for i in data_inputs(module) if has_a_magnitude(placeholders[i])]
        self._results = scanned_results(module)
        self._trusted: set[_Mark] = set()

    def add(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Of a call that has kept the tolerance in all its rows."""
        marks = filter(None, self._marks(results, self.peaks_of(results)))
        near = {(name, step + by) for name, step in marks for by in range(-_NEAR, _NEAR + 1)}
        self._trusted |= near.union(filter(None, self._magnitudes(args)))

    def join(self, other: "Envelope") -> None:
        self._trusted |= other._trusted

    def has_inputs(self, args: Sequence[Any]) -> bool:
        return self._trusted.issuperset(self._magnitudes(args))

    def has_results(self, results: Sequence[Any], peaks: Sequence[float]) -> bool:
        return self._trusted.issuperset(self._marks(results, peaks))

    def peaks_of(self, results: Sequence[Any]) -> list[float]:
        ends = (ends_of(results[position]) for position in self._results)
        return [max(high, -low) for low, high in ends]

    def _magnitudes(self, args: Sequence[Any]) -> Iterator[_Mark]:
        for position in self._floats:
            peak = peak_of(args[position])
            yield (("input", position), math.frexp(peak)[1]) if math.isfinite(peak) else None

    def _marks(self, results: Sequence[Any], peaks: Sequence[float]) -> Iterator[_Mark]:
        """A result that is not finite has checks of its own, since it may hold a mask."""
        squares: list[Any] = [(i, peak * peak) for i, peak in enumerate(peaks) if peak < math.inf]
        squares += results.readings if isinstance(results, Gauged) else ()
        for name, square in squares:
            yield (name, math.floor(2 * math.log2(square + 1e-300))) if square < math.inf else None
