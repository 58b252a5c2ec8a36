"""Decides which of an engine's calls are compared with the host. docs/culprit.md has the rules."""

import copy
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import xxhash
from torch.fx import GraphModule

from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import value_of
from fxsplit_backend.verify.envelope import Envelope
from fxsplit_backend.verify.scan import (
    data_inputs,
    has_a_magnitude,
    is_flat,
    sample_of,
    scale_of,
    scanned_results,
    total_of,
)

#: The inputs of this many calls are looked at, and then those of one call in `_SELDOM`. The last of
#: them is the first routine check. After a difference, as many calls are checked in a row.
_EARLY_CALLS, _SELDOM = 256, 16
#: So many unlike calls are checked: with varied inputs, and with none but flat ones.
_VARIED_CALLS, _FLAT_CALLS = 3, 8
#: A NaN or an infinity that comes and goes is trusted once the host has agreed this often.
_AGREEMENTS = 3
#: Routine checks take this share of the engine's own time.
_SHARE = 0.005
#: A call is checked if an input has this many times the elements of any in a checked call.
_GROWTH = 4
_MOST_SIZES = 4096
#: After a call past a lower precision's tolerance, so many more are checked. Each check that passes
#: takes a part off the count of such calls, and they are frequent once that passes its limit.
_AFTER_A_MISS, _FORGIVEN, _MOST_MISSES = 2, 0.25, 2

FLAT, VALUES, SHAPE, SPECIAL = "flat inputs", "new values", "new shape", "NaN or infinity"
ROUTINE, DOUBT, MAGNITUDE = "routine", "after a difference", "new magnitude"
MADE_UP, DRIFT = "made-up shape", "drift"
#: A check for one of these reasons may take only some of the rows.
BY_ROWS = (SHAPE, VALUES, FLAT, ROUTINE)

#: The results that are not finite, by position, each with its sum: "nan", "inf" or "-inf".
Specials = tuple[tuple[int, str], ...]


class CheckSchedule:
    """What one engine has been seen to get right. Threads share it without a lock: a race costs a
    check too many, or puts one off by a call.

    Without `routine` the checks are few in all, which suits a piece that draws random numbers.
    """

    def __init__(self, module: GraphModule, *, routine: bool) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._inputs = data_inputs(module)
        self._floats = [i for i in self._inputs if has_a_magnitude(placeholders[i])]
        #: For an engine in a lower precision. A call outside it is checked.
        self.envelope: Envelope | None = None
        self._misses = 0.0
        self._on_cpu = all(value_of(placeholders[i]).is_cpu for i in self._inputs)
        self._results = scanned_results(module)
        self._sizes = ChangingSizes(module.graph)
        self._routine = routine
        self._calls = self._doubts = 0
        self._due_in = 0.0
        #: The inputs that were flat in every check so far.
        self._flat = frozenset(self._inputs)
        self._checked: dict[str, set[int]] = {FLAT: set(), VALUES: set()}
        #: The scales of the inputs of made-up calls with varied values, if any has passed.
        self._scales: set[tuple[int, float]] | None = None
        self._shapes: set[Hashable] = set()
        self._most_elements = 0
        self._plain_sizes: set[tuple[int, ...]] = set()
        self._agreed: dict[tuple[int, str], int] = {}
        self._last_specials: Specials = ()

    def before(self, args: Sequence[Any]) -> str | None:
        """Why this call needs a check, if its arguments give a reason.

        The reasons that depend on which rows are checked come first. Asking after the engine has
        run would cost several times as much, since that evicts torch's code from the CPU's caches.
        """
        self._calls += 1
        if self._doubts > 0:
            return DOUBT
        if self.envelope is not None and not self.envelope.has_inputs(args):
            return MAGNITUDE
        may_look = self._on_cpu or self._calls <= _SELDOM  # Looking waits for a GPU.
        for position in self._flat if may_look else ():
            if not is_flat(args[position], sample_of(args[position])):
                return VALUES
        if self._sizes.places and self._has_new_shape(args):
            return SHAPE
        if self._routine and self._due_in < 0 and self._calls >= _EARLY_CALLS:
            return ROUTINE
        looks = may_look and (self._calls < _EARLY_CALLS or not self._calls % _SELDOM)
        is_early = looks and len(self._checked[VALUES]) < _VARIED_CALLS
        return self._new_values(args) if is_early else None

    def _new_values(self, args: Sequence[Any]) -> str | None:
        """A warm-up's made-up calls stand in for varied ones of about their scale."""
        _, kind, values = _look_at(args, self._inputs)
        if values in self._checked[kind] or len(self._checked[kind]) >= _FLAT_CALLS:
            return None
        if kind == FLAT or self._scales is None or not self._scales_of(args) <= self._scales:
            return kind
        self._checked[VALUES].add(values)
        return None

    def _scales_of(self, args: Sequence[Any]) -> set[tuple[int, float]]:
        return {(i, scale_of(args[i])) for i in self._floats}

    def passed(
        self, why: str | None, args: Sequence[Any], results: Sequence[Any], seconds: float
    ) -> str:
        """Record a check that passed in `seconds`. Returns `why`, or a first check's reason."""
        flat, kind, values = _look_at(args, self._inputs)
        if why in (None, FLAT, VALUES):
            self._checked[kind].add(values)
        # A quantized engine's error depends on the values, so it needs real ones.
        if why == MADE_UP and kind == VALUES and self.envelope is None:
            near = {(i, scale + by) for i, scale in self._scales_of(args) for by in (-1, 0, 1)}
            self._scales = near | (self._scales or set())
        if why == ROUTINE:
            self._due_in = seconds / _SHARE
        self._flat &= flat
        self._shapes |= traits_of(self._sizes.of(args))
        self._most_elements = max(self._most_elements, self._elements_of(args))
        if self.envelope is not None and why not in BY_ROWS:
            self.envelope.add(args, results)
        if why == MADE_UP:  # A cropped mask may cause NaNs, which real calls should not have.
            return why
        self._last_specials = self._specials(results)
        for special in self._last_specials:
            self._agreed[special] = self._agreed.get(special, 0) + 1
        self._doubts -= 1
        self._misses = max(self._misses - _FORGIVEN, 0)
        return why or kind

    def missed(self) -> bool:
        """Record a call that was somewhat past the tolerance. Returns whether that is frequent."""
        self._misses += 1
        self._doubts = max(self._doubts, _AFTER_A_MISS)
        return self._misses > _MOST_MISSES

    def carried_over(self) -> "CheckSchedule":
        """A copy for the same engine in another process, which counts its calls from zero."""
        kept = copy.deepcopy(self)
        kept._calls, kept._due_in = 0, 0.0
        return kept

    def unseen(self, sizes: Sequence[int]) -> set[Hashable]:
        """The traits of these changing sizes that no checked call has had."""
        return traits_of(sizes) - self._shapes

    def doubt(self) -> None:
        """Check many calls in a row, after a difference."""
        self._doubts = _EARLY_CALLS

    def after(self, why: str | None, results: Sequence[Any], seconds: float) -> str | None:
        """Why a call that took the engine `seconds` needs a check. `why` is what `before` said."""
        is_finite = False
        if self.envelope is not None and (why is None or why in BY_ROWS):
            peaks = self.envelope.peaks_of(results)
            if not self.envelope.has_results(results, peaks):
                return DRIFT
            is_finite = math.isfinite(sum(peaks))
        if why is not None:
            return why
        self._due_in -= seconds
        specials = () if is_finite else self._specials(results)
        for special in specials:
            if special not in self._last_specials and self._agreed.get(special, 0) < _AGREEMENTS:
                return SPECIAL
        self._last_specials = specials
        return None

    def _specials(self, results: Sequence[Any]) -> Specials:
        found: Specials = ()
        for position in self._results:
            if not math.isfinite(total := total_of(results[position])):
                found += ((position, str(total)),)
        return found

    def _elements_of(self, args: Sequence[Any]) -> int:
        """Of the largest input. Made-up calls have large batches and lengths, but seldom both."""
        return max((args[position].numel() for position in self._inputs), default=0)

    def _has_new_shape(self, args: Sequence[Any]) -> bool:
        if (sizes := self._sizes.of(args)) in self._plain_sizes:
            return False
        if self.unseen(sizes) or self._elements_of(args) > _GROWTH * self._most_elements:
            return True
        if len(self._plain_sizes) >= _MOST_SIZES:
            self._plain_sizes.clear()
        self._plain_sizes.add(sizes)
        return False


def fingerprint(module: GraphModule, args: Sequence[Any]) -> int | None:
    """A hash of a call's values, or None if they are flat, and so say nothing about other calls."""
    _, kind, values = _look_at(args, data_inputs(module))
    return None if kind == FLAT else values


def _look_at(args: Sequence[Any], inputs: Sequence[int]) -> tuple[frozenset[int], str, int]:
    """The flat inputs, whether any is varied, and a hash of their values."""
    samples = {position: sample_of(args[position]) for position in inputs}
    several = [position for position in samples if args[position].numel() > 1]
    flat = frozenset(i for i in several if is_flat(args[i], samples[i]))
    if several and len(flat) == len(several):  # Zeros of another shape are no new values.
        return flat, FLAT, hash(tuple(frozenset(sample[:64]) for sample in samples.values()))
    return flat, VALUES, xxhash.xxh3_64_intdigest(b"".join(samples.values()))


def traits_of(sizes: Sequence[int]) -> set[Hashable]:
    """The facts about sizes that can make an engine choose another kernel, or confuse two axes."""
    pairs = itertools.combinations(enumerate(sizes[:8]), 2)
    return {
        *(("bits", i, size.bit_length()) for i, size in enumerate(sizes)),
        *(("blocks", i, size % 2 == 0, size % 16 == 0) for i, size in enumerate(sizes)),
        *(("order", i, j, (a > b) - (a < b)) for (i, a), (j, b) in pairs),
    }
