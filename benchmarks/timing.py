"""Interleaved timing.

A machine's speed drifts by more than the differences worth measuring, so the things compared take
turns in short bursts, and each sees the same drift.
"""

import math
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

ROUNDS = 30

_WARM_CALLS = 3
_WARM_SECONDS = 0.03
_BURST_SECONDS = 0.06
_SETTLE_STEP_SECONDS = 0.02
_SETTLE_STEPS = 25
#: Enough for a guard to move its nodes, a hot shape to get its engine, and a slow piece to leave.
_STRETCHES, _STRETCH_CALLS = 3, 60


@dataclass(frozen=True)
class Timing:
    """The median seconds of a call in each round."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def mean(self) -> float:
        """Geometric. On a machine that flips between two speeds, a median lands on either."""
        return statistics.geometric_mean(self.rounds)

    @property
    def uncertainty(self) -> float:
        """The standard error of `mean`, as a share of it."""
        logs = [math.log(seconds) for seconds in self.rounds]
        return statistics.stdev(logs) / len(logs) ** 0.5 if len(logs) > 1 else 0.0

    @property
    def spread(self) -> float:
        """The rounds' median distance from their median, as a share of it."""
        return statistics.median(abs(value - self.median) for value in self.rounds) / self.median


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def burst(call: Callable[[], object]) -> float:
    """Warm `call` up, time it for a moment, and return the median seconds of a call.

    It starts again if the calls have set fxsplit's builder to work, once that has finished.
    """
    warmed = 0.0
    for _ in range(_WARM_CALLS):
        warmed += seconds_of(call)
        if warmed > _WARM_SECONDS:
            break
    samples = []
    deadline = time.perf_counter() + _BURST_SECONDS
    while not samples or time.perf_counter() < deadline:
        samples.append(seconds_of(call))
        if is_building():
            settle()
            return burst(call)
    settle()
    return statistics.median(samples)


def make_steady(calls: Sequence[Callable[[], object]], most_seconds: float = math.inf) -> None:
    """Make the early calls, in which fxsplit times its engines, and wait for what it builds.

    `calls` take turns. Slow ones may stop early, since fxsplit does not time those.
    """
    for _ in range(_STRETCHES):
        deadline = time.perf_counter() + most_seconds / _STRETCHES
        for number in range(_STRETCH_CALLS):
            calls[number % len(calls)]()
            if time.perf_counter() > deadline:
                break
        settle()


def settle() -> None:
    """Wait for this process's builder and thread pools to rest, or they slow whoever is next."""
    wait_for_builder()
    for _ in range(_SETTLE_STEPS):
        before = time.process_time()
        time.sleep(_SETTLE_STEP_SECONDS)
        if time.process_time() - before < _SETTLE_STEP_SECONDS / 10:
            return


def is_building() -> bool:
    """Whether fxsplit is building an engine in this process's background."""
    return any(thread.name == "fxsplit-builder" for thread in threading.enumerate())


def wait_for_builder() -> None:
    while is_building():
        time.sleep(_SETTLE_STEP_SECONDS)


def interleave(
    bursts: Mapping[str, Callable[[], float | None]],
    rounds: int = ROUNDS,
    on_round: Callable[[int], None] = lambda index: None,
) -> dict[str, Timing]:
    """Run each burst once a round. One that returns None has failed, and is left out.

    In one process, a burst is `functools.partial(burst, call)`.
    """
    names = list(bursts)
    seen: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        on_round(index)
        for name in names:
            if name not in seen:
                continue
            seconds = bursts[name]()
            if seconds is None:
                del seen[name]
            else:
                seen[name].append(seconds)
        names = names[1:] + names[:1]
    return {name: Timing(tuple(values)) for name, values in seen.items()}
