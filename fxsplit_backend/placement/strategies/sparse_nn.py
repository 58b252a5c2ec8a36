"""Spreads embedding tables over the devices, with the dense part beside those of one."""

from collections.abc import Hashable, Iterator

import networkx as nx

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.strategies.search import fastest, on_one_device
from fxsplit_backend.placement.workload import Workload


def sparse_nn(cost: CostModel) -> Layout:
    layout = on_one_device(cost)
    if layout is not None:
        return layout
    workload = cost.workload
    tables = _tables(workload)
    dense = sorted(set(range(len(workload.ops))).difference(*tables))
    largest = max(cost.devices, key=cost.capacity)
    needed = workload.memory(dense)
    if needed > cost.capacity(largest):
        raise PlacementError(
            f"sparse_nn keeps all but the embedding tables on one device. That takes {needed} "
            f"bytes of memory, and the largest, {cost.devices[largest].name}, is "
            f"{needed - cost.capacity(largest)} bytes short: use strategy='balanced'"
        )
    # One home for each kind of device is enough.
    homes = {
        (device.available_mem_bytes, device.flops_per_sec, device.mem_bytes_per_sec): id_
        for id_, device in reversed(list(cost.devices.items()))
        if device.available_mem_bytes >= needed
    }
    layouts, failures = [], []
    for home in reversed(homes.values()):
        for order, evenly in _packings(workload, tables):
            try:
                layouts.append(_layout(workload, _spread(cost, dense, home, order, evenly)))
            except PlacementError as failure:
                failures.append(failure)
    layout = fastest(cost, layouts)
    if layout is None:
        raise failures[0]
    return layout


def _tables(workload: Workload) -> list[list[int]]:
    """For each table, its lookups, after the nodes that only prepare their indices."""
    groups = nx.utils.UnionFind()
    for index, op in enumerate(workload.ops):
        if op.is_lookup:
            groups.union(index, *op.weights)
    table_of = {index: groups[index] for index, op in enumerate(workload.ops) if op.is_lookup}
    wanted_by: list[set[Hashable]] = [set() for _ in workload.ops]
    for index, op in reversed(list(enumerate(workload.ops))):
        if not op.weights and len(wanted_by[index]) == 1 and None not in wanted_by[index]:
            table_of.setdefault(index, *wanted_by[index])
        for producer in workload.producers[index]:
            wanted_by[producer].add(table_of.get(index))
    return sorted(map(sorted, nx.utils.groups(table_of).values()))


def _packings(
    workload: Workload, tables: list[list[int]]
) -> Iterator[tuple[list[list[int]], bool]]:
    """Largest first packs best. The most output for its size first keeps the most at home."""

    def output_per_byte(table: list[int]) -> float:
        weights = workload.weight_bytes(table)
        return (workload.held(table) - weights) / max(1, weights)

    for key in (workload.memory, output_per_byte):
        for evenly in (False, True):
            yield sorted(tables, key=key, reverse=True), evenly


def _spread(
    cost: CostModel, dense: list[int], home: int, tables: list[list[int]], evenly: bool
) -> list[int]:
    """Each operation's device. Tables go to `home` while they fit, as they send nothing there."""
    workload = cost.workload
    used = dict.fromkeys([home, *cost.devices], 0)
    used[home] = workload.memory(dense)
    held = {key for op in dense for key in workload.ops[op].holds}
    read = {value for op in dense for value in workload.ops[op].reads}
    made = {op: 0 for table in tables for op in table}
    for value in map(workload.values.__getitem__, read):
        if value.producer in made:
            made[value.producer] += value.nbytes
    device_of = [home] * len(workload.ops)
    for table in tables:
        away = workload.memory(table)
        # At home a tied table is there already, and the results no longer arrive as inputs.
        own = {key: n for op in table for key, n in workload.ops[op].holds.items()}
        saved = sum(n for key, n in own.items() if key in held) + sum(made[op] for op in table)
        needs = {device: away - saved if device == home else away for device in used}
        spare = {device: cost.capacity(device) - used[device] - needs[device] for device in used}
        roomy = [device for device in used if spare[device] >= 0]
        if not roomy:
            raise PlacementError(
                f"no device has memory left for the table of node {workload.ops[table[-1]]}, "
                f"which needs {away} bytes: {-max(spare.values())} bytes short"
            )
        device = max(roomy, key=spare.__getitem__) if evenly and home not in roomy else roomy[0]
        used[device] += needs[device]
        if device == home:
            held.update(own)
        for op in table:
            device_of[op] = device
    return device_of


def _layout(workload: Workload, device_of: list[int]) -> Layout:
    """Dense nodes that no lookup waits for are apart from those that prepare indices."""
    ops = workload.ops
    feeds_lookup = [op.is_lookup for op in ops]
    for op in reversed(range(len(ops))):
        for producer in workload.producers[op]:
            feeds_lookup[producer] |= feeds_lookup[op]
    depth: list[int] = []  # Rises at each change of device, so the partitions have no cycle.
    for op, producers in enumerate(workload.producers):
        depth.append(
            max((depth[p] + (device_of[p] != device_of[op]) for p in producers), default=0)
        )
    keys = list(zip(depth, feeds_lookup, device_of, strict=True))
    number = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    return Layout([number[key] for key in keys], {n: (key[2],) for key, n in number.items()})
