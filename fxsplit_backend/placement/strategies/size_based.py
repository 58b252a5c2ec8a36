"""Fills devices by memory, one after another."""

import itertools
from collections.abc import Iterator, Sequence

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.balanced import balanced_runs
from fxsplit_backend.placement.strategies.contiguous import Run, fill, layout_of, reaches, shortfall
from fxsplit_backend.placement.strategies.search import Search, fastest, on_one_device
from fxsplit_backend.placement.workload import Workload


def size_based(cost: CostModel) -> Layout:
    layout = on_one_device(cost) or fastest(cost, fillings(cost))
    if layout is None:
        raise shortfall(cost)
    return layout


def fillings(cost: CostModel) -> list[Layout]:
    """The layouts that fit, from filling the devices in the given order and by size."""
    count, reach = len(cost.workload.ops), reaches(cost)
    by_size = sorted(cost.devices, key=cost.capacity, reverse=True)
    orders = list(dict.fromkeys(map(tuple, (cost.devices, by_size))))
    filled = [runs for order in orders if (runs := fill(reach, order)) and runs[-1].end == count]
    layouts = [_with_cheap_cuts(cost, reach, runs) for runs in filled]
    layouts += filter(None, (_using_gaps(cost, order) for order in orders))
    if not layouts and (exact := balanced_runs(cost)):
        layouts.append(_with_cheap_cuts(cost, reach, exact))
    return layouts


def _with_cheap_cuts(cost: CostModel, reach: dict[int, list[int]], runs: list[Run]) -> Layout:
    """Where memory runs out is seldom a good place to cut: move each cut while that pays."""
    search = Search(cost, layout_of(runs))
    tries = max(1, search.trials // len(runs))
    for index in reversed(range(len(runs) - 1)):
        left, right = runs[index : index + 2]
        last = min(reach[left.device][left.start], right.end - 1)
        cuts = [c for c in range(last, left.start, -1) if reach[right.device][c] >= right.end]
        for cut in sorted(cuts, key=cost.workload.crossing.__getitem__)[:tries]:
            moved = [*runs]
            moved[index : index + 2] = left._replace(end=cut), right._replace(start=cut)
            if search.offer(layout_of(moved)):
                runs = moved
    return search.layout


def _using_gaps(cost: CostModel, order: Sequence[int]) -> Layout | None:
    """When the last device is full, later nodes go back to the room left on earlier ones."""
    rooms = {device: Room(cost.workload, cost.capacity(device)) for device in order}
    device_of: list[int] = []
    current = 0
    for op in range(len(cost.workload.ops)):
        turns = [*range(current, len(order)), *range(current)]
        found = next((turn for turn in turns if rooms[order[turn]].take(op)), None)
        if found is None:
            return None
        current = found
        device_of.append(order[current])
    return layout_of(list(runs_on(device_of)))


def runs_on(device_of: Sequence[int]) -> Iterator[Run]:
    start = 0
    for device, ops in itertools.groupby(device_of):
        end = start + len(list(ops))
        yield Run(start, end, device)
        start = end


class Room:
    """A device's free memory, as operations are put on it in running order."""

    def __init__(self, workload: Workload, capacity: int) -> None:
        self._workload = workload
        self._free = capacity
        self._ops: set[int] = set()
        self._held: set[object] = set()

    def take(self, op: int) -> bool:
        """Put the operation here if it fits."""
        values = self._workload.values
        needs: dict[object, int] = dict(self._workload.ops[op].holds.items())
        for value in self._workload.ops[op].reads:
            if values[value].producer not in self._ops:
                needs["input", value] = values[value].nbytes
        extra = sum(nbytes for key, nbytes in needs.items() if key not in self._held)
        if extra > self._free:
            return False
        self._free -= extra
        self._ops.add(op)
        self._held.update(needs)
        return True
