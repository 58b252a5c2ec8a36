"""Improves a layout by trial, within a budget that keeps planning linear in the graph."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.contiguous import layout_of, runs_on

#: A trial takes time linear in the graph. A search gets this many, and fewer on a large graph.
_MOST_TRIALS = 2000
_FEWEST_TRIALS = 30
_NODE_VISITS = 150_000


class Search:
    """Holds the best layout so far: the lowest latency, then the fewest bytes between devices."""

    def __init__(self, cost: CostModel, layout: Layout) -> None:
        self.cost = cost
        self.layout = layout
        self.timing = cost.timing(layout)
        affordable = _NODE_VISITS // len(cost.workload.ops)
        self.trials = min(_MOST_TRIALS, max(_FEWEST_TRIALS, affordable))

    def offer(self, layout: Layout, *, or_equal: bool = False) -> bool:
        """Take `layout` if it is better, fits and has no cycle."""
        self.trials -= 1
        timing = self.cost.timing(layout)
        if math.isclose(timing.latency, self.timing.latency, rel_tol=1e-12):
            better = or_equal or timing.transferred_bytes < self.timing.transferred_bytes
        else:
            better = timing.latency < self.timing.latency
        if not better or not self.cost.fits(layout):
            return False
        self.layout, self.timing = layout, timing
        return True

    def descend(
        self, neighbours: Callable[["Search"], Iterable[Layout]], *, or_equal: bool = False
    ) -> None:
        """Offer all neighbours until none is taken. Each is made from the layout of its moment."""
        improved = True
        while improved:
            improved = False
            for layout in neighbours(self):
                if self.trials <= 0:
                    return
                improved |= self.offer(layout, or_equal=or_equal)


def fastest(cost: CostModel, layouts: Iterable[Layout]) -> Layout | None:
    """The first of those that fit with the lowest latency."""
    best = None
    for layout in layouts:
        if best is not None:
            best.offer(layout)
        elif cost.fits(layout):
            best = Search(cost, layout)
    return None if best is None else best.layout


def on_one_device(cost: CostModel) -> Layout | None:
    everything = [0] * len(cost.workload.ops)
    needed = cost.workload.memory(range(len(everything)))
    roomy = [device for device in cost.devices if cost.capacity(device) >= needed]
    return fastest(cost, (Layout(everything, {0: (device,)}) for device in roomy))


def tidied(cost: CostModel, layout: Layout) -> Layout:
    """Merges the partitions of each device wherever the latency does not rise."""
    search = Search(cost, layout)
    device_of = devices_by_op(layout)
    by_device = Layout(device_of, {device: (device,) for device in device_of})
    if not search.offer(by_device, or_equal=True):
        search.offer(layout_of(list(runs_on(device_of))), or_equal=True)
        search.descend(_merges_within_devices, or_equal=True)
    return search.layout


def devices_by_op(layout: Layout) -> tuple[int, ...]:
    return tuple(layout.devices_of[partition][0] for partition in layout.partition_of)


def _merges_within_devices(search: Search) -> Iterator[Layout]:
    neighbours = list(search.timing.links)
    for pair in dict.fromkeys([*neighbours, *itertools.pairwise(search.timing.spans)]):
        partition_of, devices_of = search.layout
        kept, merged = pair
        if devices_of[kept] == devices_of[merged] and search.timing.spans.keys() >= set(pair):
            yield Layout([kept if p == merged else p for p in partition_of], devices_of)
