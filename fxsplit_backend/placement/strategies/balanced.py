"""Contiguous stages with the fastest slowest stage that fits memory.

For a bound on a stage's time, the cuts that a set of devices can reach follow from those of its
subsets. Bisection finds the least bound at which some set reaches the end.
"""

import itertools
import math
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.contiguous import Run, layout_of, reaches, shortfall

#: Past this many sets of devices (eight that all differ), stages keep the devices' given order.
_MAX_SETS = 256
_PRECISION = 1e-10

#: For each set of devices, after its subsets: the sets one smaller, and the device that is added.
_Steps = dict[Hashable, list[tuple[Hashable, int]]]
_EMPTY = ()


def balanced(cost: CostModel) -> Layout:
    runs = balanced_runs(cost)
    if runs is None:
        raise shortfall(cost)
    return layout_of(runs)


def balanced_runs(cost: CostModel) -> list[Run] | None:
    search = _Search(cost)
    low, high = 0.0, search.ceiling
    runs = search.runs(high)
    if runs is None:
        return None
    while high - low > _PRECISION * high and high > _PRECISION**2 * search.ceiling:
        middle = (low + high) / 2
        if any(cuts[-1] for cuts in search.reachable(search.ends(middle)).values()):
            high = middle
        else:
            low = middle
    return search.runs(high * (1 + _PRECISION))


class _Search:
    def __init__(self, cost: CostModel) -> None:
        self._count = len(cost.workload.ops)
        kinds: dict[Hashable, list[int]] = {}
        for id_, device in cost.devices.items():
            rates = () if cost.latencies else (device.flops_per_sec, device.mem_bytes_per_sec)
            kinds.setdefault((device.available_mem_bytes, rates), []).append(id_)
        self._kind_of = {id_: alike[0] for alike in kinds.values() for id_ in alike}
        self._steps = _steps(list(kinds.values()), list(cost.devices))
        reach = reaches(cost)
        firsts = [alike[0] for alike in kinds.values()]
        self._reach = {kind: np.array(reach[kind]) for kind in firsts}
        self._elapsed = {kind: np.cumsum([0.0, *cost.seconds((kind,))]) for kind in firsts}
        self._receive = np.array([0, *cost.workload.crossing[1:]]) / cost.link_bytes_per_sec
        longest = max(elapsed[-1] for elapsed in self._elapsed.values())
        self.ceiling = 2 * float(longest + self._receive.max())

    def ends(self, bound: float) -> dict[int, NDArray[np.intp]]:
        """For each kind of device and each start, the end of the longest stage within `bound`."""
        ends = {}
        for kind, elapsed in self._elapsed.items():
            in_time = np.searchsorted(elapsed, elapsed[:-1] + bound - self._receive, "right") - 1
            ends[kind] = np.minimum(in_time, self._reach[kind])
        return ends

    def reachable(self, ends: dict[int, NDArray[np.intp]]) -> dict[Hashable, NDArray[np.bool_]]:
        """For each set of devices, the cuts at which stages on just those devices can end."""
        positions = np.arange(self._count + 1)
        cuts: dict[Hashable, NDArray[np.bool_]] = {_EMPTY: positions == 0}
        for devices, steps in self._steps.items():
            furthest = np.zeros(self._count, dtype=np.intp)
            for before, device in steps:
                np.maximum(furthest, cuts[before][:-1] * ends[self._kind_of[device]], out=furthest)
            cuts[devices] = np.append(False, np.maximum.accumulate(furthest) >= positions[1:])
        return cuts

    def runs(self, bound: float) -> list[Run] | None:
        """Of equally fast plans, one on the most devices, cut where the least is sent."""
        ends = self.ends(bound)
        cuts = self.reachable(ends)
        devices = next((d for d in reversed(self._steps) if cuts[d][-1]), _EMPTY)
        runs: list[Run] = []
        end = self._count
        while devices != _EMPTY:
            for before, device in self._steps[devices]:
                kind = self._kind_of[device]
                starts = np.flatnonzero(cuts[before][:end] & (ends[kind][:end] >= end))
                if len(starts):
                    elapsed = self._elapsed[kind]
                    uneven = np.abs(elapsed[end] - elapsed[starts] - bound)
                    start = int(starts[np.lexsort((uneven, self._receive[starts]))[0]])
                    runs.append(Run(start, end, device))
                    devices, end = before, start
                    break
        return runs[::-1] or None


def _steps(kinds: list[list[int]], order: list[int]) -> _Steps:
    """Devices of one kind are taken in order, so a set is a count for each kind."""
    steps: _Steps = {}
    if len(kinds) > 1 and math.prod(len(alike) + 1 for alike in kinds) > _MAX_SETS:
        for device in order:  # Here a set goes by its last device.
            steps[device] = [(before, device) for before in (*reversed(steps), _EMPTY)]
        return steps
    every = itertools.product(*(range(len(alike) + 1) for alike in kinds))
    for counts in sorted(every, key=sum)[1:]:
        ways: list[tuple[Hashable, int]] = []
        for kind, count in enumerate(counts):
            if count:
                before = (*counts[:kind], count - 1, *counts[kind + 1 :])
                ways.append((before if any(before) else _EMPTY, kinds[kind][count - 1]))
        steps[counts] = sorted(ways, key=lambda way: order.index(way[1]), reverse=True)
    return steps
