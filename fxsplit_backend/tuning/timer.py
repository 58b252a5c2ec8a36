"""Decides whether a challenger is faster than what serves now.

A timing beside the requests would share their cores and the GIL. So the two take turns at serving
real calls, and nothing runs twice.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

#: A challenger has to be this many times as fast, so that noise changes nothing.
MARGIN = 1.02

#: Calls in a turn. The first is not scored: the other side's data and threads are in its way.
_TURN = 4
#: After so many calls of both sides, the timing is over.
MOST_CALLS = 24 * _TURN
#: Two calls are compared only if their sizes are within this factor.
_ALIKE = 1.15
#: The leads at which the challenger has won and lost. A loss by `_CLEAR` times counts twice.
_WON, _LOST, _CLEAR = 9, -3, 1.2

Times = TypeVar("Times")


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Returns the function's result, and its seconds until the device has finished."""
    start = time.perf_counter()
    result = function(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


class Turns(Generic[Times]):
    """Says who serves the next call, and pairs the two sides' times. Threads need no lock."""

    def __init__(self) -> None:
        self._calls = 0
        self._unpaired = deque[tuple[int, Times]](maxlen=8 * _TURN)

    @property
    def is_challengers(self) -> bool:
        return self._calls // _TURN % 2 == 1

    @property
    def is_over(self) -> bool:
        return self._calls >= MOST_CALLS

    def skip(self) -> None:
        self._calls += 1

    def add(self, by_challenger: bool, times: Times, size: int = 0) -> Times | None:
        """Counts a call. For the challenger's, returns the times of a like call of the other."""
        is_scored = by_challenger == self.is_challengers and self._calls % _TURN > 0
        self._calls += 1
        if is_scored and not by_challenger:
            self._unpaired.append((size, times))
        elif is_scored:
            for _ in range(len(self._unpaired)):
                other_size, other = self._unpaired[-1]
                self._unpaired.rotate()
                if other_size / _ALIKE <= size <= other_size * _ALIKE:
                    return other
        return None


class Tally:
    """Pairs of times, and the verdict on them."""

    def __init__(self) -> None:
        self.lead = 0
        self._pairs: list[tuple[float, float]] = []

    def add(self, incumbent: float, challenger: float) -> None:
        if self.is_open:
            self._pairs.append((incumbent, challenger))
            is_win, is_clear_loss = challenger * MARGIN < incumbent, challenger > _CLEAR * incumbent
            self.lead += 1 if is_win else -1 - is_clear_loss

    @property
    def is_open(self) -> bool:
        return _LOST < self.lead < _WON

    def has_won(self, turns: Turns[Any]) -> bool:
        """Whether the challenger has. When the turns are over, a smaller lead is enough."""
        return self.lead >= (_WON // 2 if turns.is_over else _WON)

    def medians(self) -> list[float]:
        return [statistics.median(side) for side in zip(*self._pairs, strict=True)]
