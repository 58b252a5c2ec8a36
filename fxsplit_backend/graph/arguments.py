"""Picks some of a call's arguments, at the speed of C."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
