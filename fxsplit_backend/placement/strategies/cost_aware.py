"""Starts from many small partitions, and merges them while the latency falls."""

import itertools
from collections.abc import Iterator

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.contiguous import Run, layout_of, shortfall
from fxsplit_backend.placement.strategies.search import Search, fastest, on_one_device
from fxsplit_backend.placement.strategies.size_based import Room, fillings, runs_on

#: A graph with more nodes than this starts from runs of nodes, not from single ones.
_MOST_PARTITIONS = 48


def cost_aware(cost: CostModel) -> Layout:
    layout = fastest(cost, merged_layouts(cost))
    assert layout is not None
    return layout


def merged_layouts(cost: CostModel) -> list[Layout]:
    """One for each way of starting, after those starts themselves. All fit."""
    whole = on_one_device(cost)
    starts = [whole] if whole else fillings(cost)
    starts += filter(None, (_packed(cost, largest_first) for largest_first in (True, False)))
    if not starts:
        raise shortfall(cost)
    layouts = [*starts]
    for device_of in dict.fromkeys(map(_device_of, starts)):
        search = Search(cost, _in_small_partitions(device_of))
        search.descend(_merges_across_devices)
        layouts.append(tidied(cost, search.layout))
    return layouts


def tidied(cost: CostModel, layout: Layout) -> Layout:
    """Merges the partitions of each device wherever the latency does not rise."""
    search = Search(cost, layout)
    device_of = _device_of(layout)
    by_device = Layout(device_of, {device: (device,) for device in device_of})
    if not search.offer(by_device, or_equal=True):
        search.offer(layout_of(list(runs_on(device_of))), or_equal=True)
        search.descend(_merges_within_devices, or_equal=True)
    return search.layout


def _device_of(layout: Layout) -> tuple[int, ...]:
    return tuple(layout.devices_of[partition][0] for partition in layout.partition_of)


def _packed(cost: CostModel, largest_first: bool) -> Layout | None:
    """Each node on the first device with room, trying those of its inputs before the others."""
    order = sorted(cost.devices, key=cost.capacity, reverse=largest_first)
    rooms = {device: Room(cost.workload, cost.capacity(device)) for device in order}
    device_of: list[int] = []
    for op, producers in enumerate(cost.workload.producers):
        choices = [*(device_of[producer] for producer in reversed(producers)), *order]
        device = next((device for device in choices if rooms[device].take(op)), None)
        if device is None:
            return None
        device_of.append(device)
    return layout_of(list(runs_on(device_of)))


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


def _merges_within_devices(search: Search) -> Iterator[Layout]:
    neighbours = list(search.timing.links)
    for pair in dict.fromkeys([*neighbours, *itertools.pairwise(search.timing.spans)]):
        partition_of, devices_of = search.layout
        kept, merged = pair
        if devices_of[kept] == devices_of[merged] and search.timing.spans.keys() >= set(pair):
            yield Layout([kept if p == merged else p for p in partition_of], devices_of)
