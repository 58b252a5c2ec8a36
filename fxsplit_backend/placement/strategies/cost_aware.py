"""Starts from many small partitions, and merges them while the latency falls."""

import itertools
import random
from collections.abc import Iterator

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.contiguous import Run, layout_of, runs_on, shortfall
from fxsplit_backend.placement.strategies.search import (
    Search,
    devices_by_op,
    fastest,
    on_one_device,
    tidied,
)
from fxsplit_backend.placement.strategies.size_based import Room, fillings

#: A graph with more nodes than this starts from runs of nodes, not from single ones.
_MOST_PARTITIONS = 48
_PACKINGS = 12
_STRAYS = 3
#: A small graph is merged from many starts, and a large one from the best two.
_NODES_IN_STARTS = 300


def cost_aware(cost: CostModel) -> Layout:
    layout = fastest(cost, merged_layouts(cost))
    assert layout is not None
    return layout


def merged_layouts(cost: CostModel) -> list[Layout]:
    """Merging ends in the nearest optimum, so it starts from several layouts. All fit."""
    whole = on_one_device(cost)
    starts = [whole] if whole else fillings(cost)
    rng = random.Random(0)
    starts += filter(None, (_packed(cost, rng) for _ in range(_PACKINGS)))
    if len(cost.workload.ops) <= _MOST_PARTITIONS:
        starts += filter(None, (_clustered(cost, rng) for _ in range(_PACKINGS)))
    if not starts:
        raise shortfall(cost)
    starts.sort(key=lambda layout: cost.timing(layout).latency)
    layouts = [tidied(cost, starts[0])]
    affordable = max(2, _NODES_IN_STARTS // len(cost.workload.ops))
    for device_of in list(dict.fromkeys(map(devices_by_op, starts)))[:affordable]:
        search = Search(cost, _in_small_partitions(device_of))
        search.descend(_merges_across_devices)
        search.descend(_merges_making_room)
        layouts.append(tidied(cost, search.layout))
    return layouts


def _packed(cost: CostModel, rng: random.Random) -> Layout | None:
    """Most nodes go beside one of their inputs if there is room, and the rest anywhere."""
    rooms = {device: Room(cost.workload, cost.capacity(device)) for device in cost.devices}
    device_of: list[int] = []
    for op, producers in enumerate(cost.workload.producers):
        strays = rng.random() < _STRAYS / len(cost.workload.ops)
        beside = [] if strays else [device_of[producer] for producer in reversed(producers)]
        choices = [*beside, *rng.sample(list(rooms), len(rooms))]
        device = next((device for device in choices if rooms[device].take(op)), None)
        if device is None:
            return None
        device_of.append(device)
    return layout_of(list(runs_on(device_of)))


def _clustered(cost: CostModel, rng: random.Random) -> Layout | None:
    """Joins the two ends of each transfer, large ones mostly first, while the groups still pack."""
    workload = cost.workload
    group_of = list(range(len(workload.ops)))
    links = cost.timing(Layout(group_of, dict.fromkeys(group_of, tuple(cost.devices)))).links
    device_of = _first_fit(cost, group_of)
    for one, other in sorted(links, key=lambda link: -links[link] * rng.uniform(0.2, 1)):
        joined = [group_of[one] if group == group_of[other] else group for group in group_of]
        if packed := _first_fit(cost, joined):
            group_of, device_of = joined, packed
    return layout_of(list(runs_on(device_of))) if device_of else None


def _first_fit(cost: CostModel, group_of: list[int]) -> list[int] | None:
    """Each node's device, with the largest groups placed first."""
    memory = cost.workload.memory
    residents: dict[int, list[int]] = {device: [] for device in cost.devices}
    for ops in sorted(Layout(group_of, {}).members().values(), key=memory, reverse=True):
        roomy = (d for d, there in residents.items() if memory(there + ops) <= cost.capacity(d))
        if (device := next(roomy, None)) is None:
            return None
        residents[device] += ops
    device_of = {op: device for device, ops in residents.items() for op in ops}
    return [device_of[op] for op in range(len(group_of))]


def _in_small_partitions(device_of: tuple[int, ...]) -> Layout:
    size = -(-len(device_of) // _MOST_PARTITIONS)
    return layout_of(
        [
            Run(start, min(start + size, run.end), run.device)
            for run in runs_on(device_of)
            for start in range(run.start, run.end, size)
        ]
    )


def _merges_across_devices(search: Search) -> Iterator[Layout]:
    """A partition joins a neighbour on that one's device. The heaviest transfers come first."""
    links = search.timing.links
    for link in sorted(links, key=links.__getitem__, reverse=True):
        for mover, host in itertools.permutations(link):
            partition_of, devices_of = search.layout
            if devices_of[mover] != devices_of[host]:
                # The two become one later, where that costs nothing.
                yield Layout(partition_of, {**devices_of, mover: devices_of[host]})


def _merges_making_room(search: Search) -> Iterator[Layout]:
    """Where neither device has room for both, they meet on a third, or another partition leaves."""
    yield from _merges_across_devices(search)
    links, partition_of = search.timing.links, search.layout.partition_of
    for link in sorted(links, key=links.__getitem__, reverse=True):
        for device in search.cost.devices:
            devices_of = search.layout.devices_of
            if devices_of[link[0]] == devices_of[link[1]]:
                break
            merged = {**devices_of, **dict.fromkeys(link, (device,))}
            if search.cost.fits(Layout(partition_of, merged)):
                yield Layout(partition_of, merged)
                continue
            others = [p for p in merged if merged[p] == (device,) and p not in link]
            for other, away in itertools.product(others, search.cost.devices):
                if away != device:
                    yield Layout(partition_of, {**merged, other: (away,)})
