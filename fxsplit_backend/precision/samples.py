"""Keeps some of a warm-up's calls, to calibrate and to measure by."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_weight, value_of
from fxsplit_backend.targets.build import Example

_MOST_CALLS = 32
_MOST_BYTES = 256 << 20
#: Batches are halved until there are this many calls.
_ENOUGH = 16


class Samples:
    """A uniform sample of the calls that it is shown, with their inputs copied."""

    def __init__(self) -> None:
        self._kept: dict[int, Example] = {}
        self._seen: set[int] = set()
        self._random = random.Random(0)

    def add(self, call: Example, fingerprint: int) -> None:
        """A call with the `fingerprint` of an earlier one is left out."""
        if fingerprint in self._seen:
            return
        self._seen.add(fingerprint)
        nodes = call.module.graph.find_nodes(op="placeholder")
        own = {i for i, n in enumerate(nodes) if torch.is_tensor(call.args[i]) and not is_weight(n)}
        size = sum(call.args[i].nbytes for i in own)
        room = max(min(_MOST_CALLS, _MOST_BYTES // max(size, 1)), 2)
        place = (
            len(self._kept) if len(self._kept) < room else self._random.randrange(len(self._seen))
        )
        if place < room:
            args = [arg.clone() if i in own else arg for i, arg in enumerate(call.args)]
            self._kept[place] = dataclasses.replace(call, args=args)

    def calls(self) -> list[Example]:
        calls = list(self._kept.values())
        while len(calls) < _ENOUGH:
            halved = [half for call in calls for half in _halves(call)]
            if len(halved) == len(calls):
                break
            calls = halved
        return calls


def _halves(call: Example) -> Sequence[Example]:
    """Along the batch, if its size changes from call to call and it is the first axis of all."""
    traced = [value_of(node) for node in call.module.graph.find_nodes(op="placeholder")]
    shapes = [list(map(_torch.expression, t.shape)) if torch.is_tensor(t) else [] for t in traced]
    batched = [i for i, shape in enumerate(shapes) if shape and not isinstance(shape[0], int)]
    if not batched or (count := len(call.args[batched[0]])) < 2:
        return [call]
    batch = shapes[batched[0]][0]
    if any(shapes[i][0] != batch for i in batched) or any(batch in shape[1:] for shape in shapes):
        return [call]

    def part(start: int, stop: int) -> Example:
        def cut(i: int, arg: Any) -> Any:
            is_size = isinstance(traced[i], torch.SymInt) and _torch.expression(traced[i]) == batch
            return arg[start:stop] if i in batched else stop - start if is_size else arg

        return dataclasses.replace(call, args=[cut(*pair) for pair in enumerate(call.args)])

    halves = [part(0, count // 2), part(count // 2, count)]
    try:
        for half in halves:
            half.on_host()
    except (RuntimeError, IndexError):  # The graph needs the batch whole.
        return [call]
    return halves
