"""Fills devices by memory, one after another."""

from collections.abc import Sequence

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.balanced import balanced_runs
from fxsplit_backend.placement.strategies.contiguous import Run, fill, layout_of, reaches, shortfall
from fxsplit_backend.placement.strategies.search import Search, fastest, on_one_device, tidied
from fxsplit_backend.placement.workload import Workload

#: Stopping a little short of full moves the cuts, and may bring in another device.
_SHARES = (1.0, 0.97, 0.94, 0.9, 0.85, 0.8)


def size_based(cost: CostModel) -> Layout:
    layout = on_one_device(cost) or fastest(cost, fillings(cost))
    if layout is None:
        raise shortfall(cost)
    return tidied(cost, layout)


def fillings(cost: CostModel) -> list[Layout]:
    """The layouts that fit, from filling the devices in the given order and by size."""
    count, reach = len(cost.workload.ops), reaches(cost)
    by_size = sorted(cost.devices, key=cost.capacity, reverse=True)
    orders = list(dict.fromkeys(map(tuple, (cost.devices, by_size))))
    filled = [runs for order in orders if (runs := fill(reach, order)) and runs[-1].end == count]
    layouts = [_with_cheap_cuts(cost, reach, runs) for runs in filled]
    layouts += filter(None, (_using_gaps(cost, o, share) for share in _SHARES for o in orders))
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


def _using_gaps(cost: CostModel, order: Sequence[int], share: float) -> Layout | None:
    """Fills `share` of each device. The nodes left over go singly where they leave least room."""
    rooms = {device: Room(cost.workload, cost.capacity(device)) for device in order}
    count = len(cost.workload.ops)
    runs: list[Run] = []
    end = 0
    for device in order:
        start, spare = end, (1 - share) * cost.capacity(device)
        while end < count and rooms[device].take(end, spare):
            end += 1
        if end > start:
            runs.append(Run(start, end, device))
    for op in range(end, count):
        fullest = sorted(order, key=lambda device: rooms[device].free)
        found = next((device for device in fullest if rooms[device].take(op)), None)
        if found is None:
            return None
        runs.append(Run(op, op + 1, found))
    return layout_of(runs)


class Room:
    """A device's free memory, as operations are put on it in running order."""

    def __init__(self, workload: Workload, capacity: int) -> None:
        self._workload = workload
        self.free = capacity
        self._ops: set[int] = set()
        self._held: set[object] = set()

    def take(self, op: int, spare: float = 0) -> bool:
        """Put the operation here if that leaves `spare` bytes."""
        values = self._workload.values
        needs: dict[object, int] = dict(self._workload.ops[op].holds.items())
        for value in self._workload.ops[op].reads:
            if values[value].producer not in self._ops:
                needs["input", value] = values[value].nbytes
        extra = sum(nbytes for key, nbytes in needs.items() if key not in self._held)
        if extra > self.free - spare:
            return False
        self.free -= extra
        self._ops.add(op)
        self._held.update(needs)
        return True
