"""After `cost_aware`, moves and swaps nodes between partitions, as Kernighan and Lin do."""

import itertools
from collections.abc import Iterator

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.strategies.cost_aware import merged_layouts
from fxsplit_backend.placement.strategies.search import Search, fastest, tidied

#: Swaps grow as the square of the nodes: those that send or receive the most take part.
_MOST_SWAPPED = 24
_STARTS = 2


def kl_based(cost: CostModel) -> Layout:
    merged = merged_layouts(cost)
    merged.sort(key=lambda layout: cost.timing(layout).latency)
    layouts = merged[:1]
    for start in merged[:_STARTS]:
        search = Search(cost, start)
        search.descend(_exchanges)
        layouts.append(tidied(cost, search.layout))
    layout = fastest(cost, layouts)
    assert layout is not None
    return layout


def _exchanges(search: Search) -> Iterator[Layout]:
    ops = _busiest(search)
    for op, device in itertools.product(ops, search.cost.devices):
        if _devices(search.layout, op) != (device,):
            yield _alone(search.layout, {op: (device,)})
    for op in ops:
        for neighbour in search.cost.workload.producers[op]:
            for mover, host in itertools.permutations((op, neighbour)):
                partition_of = [*search.layout.partition_of]
                if partition_of[mover] != partition_of[host]:
                    partition_of[mover] = partition_of[host]
                    yield search.layout._replace(partition_of=partition_of)
    for one, other in itertools.combinations(ops, 2):
        here, there = _devices(search.layout, one), _devices(search.layout, other)
        if here != there:
            yield _alone(search.layout, {one: there, other: here})


def _devices(layout: Layout, op: int) -> tuple[int, ...]:
    return layout.devices_of[layout.partition_of[op]]


def _busiest(search: Search) -> list[int]:
    workload, layout = search.cost.workload, search.layout
    sent = [0] * len(workload.ops)
    for op, reader in enumerate(workload.ops):
        for value in map(workload.values.__getitem__, reader.reads):
            if value.producer >= 0 and _devices(layout, value.producer) != _devices(layout, op):
                sent[op] += value.nbytes
                sent[value.producer] += value.nbytes
    return sorted(range(len(sent)), key=sent.__getitem__, reverse=True)[:_MOST_SWAPPED]


def _alone(layout: Layout, moves: dict[int, tuple[int, ...]]) -> Layout:
    """Each moved node becomes a partition, and parts the others there so that no cycle forms."""
    number: dict[tuple[int, int], int] = {}
    partition_of, devices_of, passed = [], {}, 0
    for op, old in enumerate(layout.partition_of):
        passed += op in moves
        new = number.setdefault((old, passed), len(number))
        passed += op in moves
        partition_of.append(new)
        devices_of[new] = moves.get(op, layout.devices_of[old])
    return Layout(partition_of, devices_of)
