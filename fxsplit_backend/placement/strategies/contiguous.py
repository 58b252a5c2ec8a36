"""Stages that are runs of consecutive operations: how far one can reach, and why none fits."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.workload import Workload


class Run(NamedTuple):
    start: int
    end: int
    device: int


def layout_of(runs: Sequence[Run]) -> Layout:
    return Layout(
        [index for index, run in enumerate(runs) for _ in range(run.start, run.end)],
        {index: (run.device,) for index, run in enumerate(runs)},
    )


def runs_on(device_of: Sequence[int]) -> Iterator[Run]:
    start = 0
    for device, ops in itertools.groupby(device_of):
        end = start + len(list(ops))
        yield Run(start, end, device)
        start = end


def reaches(cost: CostModel) -> dict[int, list[int]]:
    """For each device and each start, the end of the longest stage that fits."""
    by_size = {n: _reach(cost.workload, n) for n in set(map(cost.capacity, cost.devices))}
    return {device: by_size[cost.capacity(device)] for device in cost.devices}


def _reach(workload: Workload, capacity: int) -> list[int]:
    """A stage pays for a weight or a buffer where it first meets it.

    So a Fenwick tree has each one's bytes at its first use from `start` on, and as `start` passes
    a use, they are added at the next.
    """
    count = len(workload.ops)
    tree = [0] * (count + 1)

    def add(op: int, nbytes: int) -> None:
        index = op + 1
        while index <= count:
            tree[index] += nbytes
            index += index & -index

    uses: dict[str | int, list[int]] = {}
    for op in reversed(range(count)):
        for key in workload.ops[op].holds:
            uses.setdefault(key, []).append(op)
    for key, ops in uses.items():
        add(ops[-1], workload.ops[ops[-1]].holds[key])

    ends, passed = [], 0
    steps = [1 << bit for bit in reversed(range(count.bit_length()))]
    for start in range(count):
        end, room = 0, passed + capacity - workload.crossing[start]
        for step in steps:
            if end + step <= count and tree[end + step] <= room:
                end += step
                room -= tree[end]
        ends.append(max(start, end))
        for key, nbytes in workload.ops[start].holds.items():
            passed += nbytes
            uses[key].pop()
            if uses[key]:
                add(uses[key][-1], nbytes)
    return ends


def fill(reach: dict[int, list[int]], order: Sequence[int]) -> list[Run]:
    """Each device in turn takes all that it can. The runs stop short if the devices run out."""
    runs: list[Run] = []
    start, spare = 0, list(order)
    while start < len(reach[order[0]]):
        device = next((device for device in spare if reach[device][start] > start), None)
        if device is None:
            break
        spare.remove(device)
        runs.append(Run(start, reach[device][start], device))
        start = runs[-1].end
    return runs


def check_each_node_fits(cost: CostModel) -> None:
    workload, largest = cost.workload, max(cost.devices, key=cost.capacity)
    worst = max(range(len(workload.ops)), key=lambda op: workload.memory([op]))
    needed, capacity = workload.memory([worst]), cost.capacity(largest)
    if needed > capacity:
        raise PlacementError(
            f"node {workload.ops[worst]} fits on no device: it needs {needed} bytes of memory, "
            f"{workload.weight_bytes([worst])} of them for weights, and the largest device, "
            f"{cost.devices[largest].name}, has {capacity}: {needed - capacity} bytes short"
        )


def shortfall(cost: CostModel) -> PlacementError:
    workload, count = cost.workload, len(cost.workload.ops)
    weights, total = workload.weight_bytes(range(count)), sum(map(cost.capacity, cost.devices))
    if weights > total:
        return PlacementError(
            f"the model does not fit: its weights alone take {weights} bytes, and the devices have "
            f"{total} bytes of memory in all: {weights - total} bytes short"
        )
    runs = fill(reaches(cost), sorted(cost.devices, key=cost.capacity, reverse=True))
    start = runs[-1].end if runs else 0
    left = workload.held(range(start, count)) + workload.crossing[start]
    return PlacementError(
        f"the model does not fit: with the devices filled in turn, no memory is left for node "
        f"{workload.ops[start]} and those after it, which need another {left} bytes"
    )
