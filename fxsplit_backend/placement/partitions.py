"""A layout as users see it: partitions that know their neighbours, memory and latency."""

from dataclasses import dataclass, field

import networkx as nx

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError


@dataclass(frozen=True)
class Partition:
    """`parents` and `children` are partition ids. `bfs_level` is above that of every parent.

    `latency_sec` is the critical path through `nodes`, which are names, in running order.
    """

    partition_id: int
    nodes: tuple[str, ...] = field(repr=False)
    parents: tuple[int, ...]
    children: tuple[int, ...]
    bfs_level: int
    used_mem_bytes: int
    weight_bytes: int
    logical_device_ids: tuple[int, ...]
    latency_sec: float


def renumbered(layout: Layout) -> Layout:
    """The same layout with partitions counted from 0, in the order of their first nodes."""
    number = {old: new for new, old in enumerate(dict.fromkeys(layout.partition_of))}
    return Layout(
        [number[old] for old in layout.partition_of],
        {new: layout.devices_of[old] for old, new in number.items()},
    )


def partitions_of(cost: CostModel, layout: Layout) -> tuple[Partition, ...]:
    """Every layout passes through here, so none that is kept has a cycle or exceeds a memory."""
    workload, timing = cost.workload, cost.timing(layout)
    graph = nx.DiGraph(list(timing.links))
    graph.add_nodes_from(timing.spans)
    if not nx.is_directed_acyclic_graph(graph):
        loop = [parent for parent, _ in nx.find_cycle(graph)]
        raise PlacementError(
            f"the partitions form a cycle: {' -> '.join(map(str, [*loop, loop[0]]))}"
        )
    for device, used in cost.used(layout).items():
        if used > cost.capacity(device):
            raise PlacementError(
                f"{cost.devices[device].name} has {cost.capacity(device)} bytes of memory and its "
                f"partitions need {used}: it is {used - cost.capacity(device)} bytes short"
            )
    level = {p: n for n, peers in enumerate(nx.topological_generations(graph)) for p in peers}
    return tuple(
        Partition(
            partition_id=partition,
            nodes=tuple(name for op in ops for name in workload.ops[op].names),
            parents=tuple(sorted(graph.predecessors(partition))),
            children=tuple(sorted(graph.successors(partition))),
            bfs_level=level[partition],
            used_mem_bytes=workload.memory(ops),
            weight_bytes=workload.weight_bytes(ops),
            logical_device_ids=layout.devices_of[partition],
            latency_sec=timing.spans[partition],
        )
        for partition, ops in sorted(layout.members().items())
    )
