"""A layout as a pipeline: one stage for each device, and what to expect of it."""

from dataclasses import dataclass

import networkx as nx

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError


@dataclass(frozen=True)
class Stage:
    """What one rank does. A device runs its nodes one after another, parallel branches included.

    `used_mem_bytes` and `received_bytes` include the tensors that the stage only hands on.
    """

    partition_ids: tuple[int, ...]
    logical_device_ids: tuple[int, ...]
    used_mem_bytes: int
    received_bytes: int
    receive_sec: float
    compute_sec: float

    @property
    def seconds(self) -> float:
        return self.receive_sec + self.compute_sec


@dataclass(frozen=True)
class Prediction:
    """For microbatches that each have the shape of the example that was placed."""

    stages: tuple[Stage, ...]

    @property
    def replicas(self) -> int:
        return len(self.stages[0].logical_device_ids)

    @property
    def slowest_stage(self) -> int:
        return max(range(len(self.stages)), key=lambda index: self.stages[index].seconds)

    @property
    def throughput_per_sec(self) -> float:
        """Microbatches a second once the pipeline is full, over all replicas."""
        slowest = self.stages[self.slowest_stage].seconds
        return self.replicas / slowest if slowest else float("inf")

    def seconds(self, microbatches: int = 1) -> float:
        """From the first microbatch entering to the last one leaving."""
        each = [stage.seconds for stage in self.stages]
        return sum(each) + (microbatches - 1) * max(each)


def predict(cost: CostModel, layout: Layout) -> Prediction:
    """Raises PlacementError, with the reason, for a layout that is not a pipeline."""
    order = _stage_order(cost, layout)
    number = {devices: index for index, devices in enumerate(order)}
    stage_of = [number[layout.devices_of[partition]] for partition in layout.partition_of]
    members = Layout(stage_of, {}).members()
    entering = cost.workload.entering(stage_of, len(order))
    stages = []
    for index, devices in enumerate(order):
        ops = members[index]
        used = cost.workload.held(ops) + entering[index]
        smallest = min(devices, key=cost.capacity)
        if used > cost.capacity(smallest):
            raise PlacementError(
                f"{cost.devices[smallest].name} would be {used - cost.capacity(smallest)} bytes "
                "short, as it must also hold the tensors that pass through it to later stages"
            )
        received = entering[index] if index else 0
        seconds = cost.seconds(devices)
        stage = Stage(
            partition_ids=tuple(sorted({layout.partition_of[op] for op in ops})),
            logical_device_ids=devices,
            used_mem_bytes=used,
            received_bytes=received,
            receive_sec=received / cost.link_bytes_per_sec,
            compute_sec=sum(seconds[op] for op in ops),
        )
        stages.append(stage)
    return Prediction(tuple(stages))


def _stage_order(cost: CostModel, layout: Layout) -> list[tuple[int, ...]]:
    def names(devices: tuple[int, ...]) -> str:
        return "+".join(cost.devices[device].name for device in devices)

    where = [layout.devices_of[partition] for partition in layout.partition_of]
    first = {devices: index for index, devices in enumerate(dict.fromkeys(where))}
    ids = [device for devices in first for device in devices]
    if len(set(map(len, first))) > 1 or len(set(ids)) < len(ids):
        raise PlacementError(
            f"its partitions are replicated unevenly, on {', '.join(map(names, first))}; every "
            "stage needs the same number of devices, and no other stage may use them"
        )
    graph = nx.DiGraph()
    graph.add_nodes_from(first)
    for op, producers in enumerate(cost.workload.producers):
        graph.add_edges_from((where[p], where[op]) for p in producers if where[p] != where[op])
    if not nx.is_directed_acyclic_graph(graph):
        loop = [parent for parent, _ in nx.find_cycle(graph)]
        raise PlacementError(
            f"its tensors return to a device that they have left "
            f"({' -> '.join(map(names, [*loop, loop[0]]))}), and a pipeline flows one way"
        )
    return list(nx.lexicographical_topological_sort(graph, key=first.__getitem__))
