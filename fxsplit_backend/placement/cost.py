"""The cost model: the memory and the latency of a layout, in time linear in the graph."""

import graphlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxsplit_backend.placement.devices import Device
from fxsplit_backend.placement.workload import OUTSIDE, Workload


class NodeLatency(NamedTuple):
    """A node takes the larger of the two."""

    mem_latency_sec: float
    compute_latency_sec: float


class Layout(NamedTuple):
    """Each operation's partition, and the logical ids of each partition's devices."""

    partition_of: Sequence[int]
    devices_of: Mapping[int, tuple[int, ...]]

    def members(self) -> dict[int, list[int]]:
        members = defaultdict(list)
        for op, partition in enumerate(self.partition_of):
            members[partition].append(op)
        return dict(members)

    def residents(self) -> dict[int, list[int]]:
        """The operations on each device that is in use."""
        residents = defaultdict(list)
        for op, partition in enumerate(self.partition_of):
            for device in self.devices_of[partition]:
                residents[device].append(op)
        return dict(residents)


class Timing(NamedTuple):
    """`latency` is infinite for a layout with a cycle. `links` has the bytes between partitions."""

    latency: float
    spans: dict[int, float]
    links: dict[tuple[int, int], int]
    transferred_bytes: int


@dataclass(frozen=True)
class CostModel:
    """`latencies` hold on every device. Without them, each device's rates decide."""

    workload: Workload
    devices: Mapping[int, Device]
    link_bytes_per_sec: float
    latencies: Sequence[NodeLatency] | None = None
    _seconds: dict[tuple[int, ...], list[float]] = field(default_factory=dict, init=False)

    def node_latencies(self, device: int) -> Sequence[NodeLatency]:
        if self.latencies is not None:
            return self.latencies
        rates = self.devices[device]
        return [
            NodeLatency(op.traffic_bytes / rates.mem_bytes_per_sec, op.flops / rates.flops_per_sec)
            for op in self.workload.ops
        ]

    def seconds(self, devices: tuple[int, ...]) -> list[float]:
        """Each operation's latency. Replicas go at the pace of the slowest."""
        if devices not in self._seconds:
            each = [map(max, self.node_latencies(device)) for device in devices]
            self._seconds[devices] = list(map(max, zip(*each, strict=True)))
        return self._seconds[devices]

    def capacity(self, device: int) -> int:
        return self.devices[device].available_mem_bytes

    def used(self, layout: Layout) -> dict[int, int]:
        return {device: self.workload.memory(ops) for device, ops in layout.residents().items()}

    def fits(self, layout: Layout) -> bool:
        return all(used <= self.capacity(device) for device, used in self.used(layout).items())

    def timing(self, layout: Layout) -> Timing:
        spans, links = self._spans(layout), self._links(layout)
        devices = {partition: set(layout.devices_of[partition]) for partition in spans}
        parents: dict[int, dict[int, int]] = {partition: {} for partition in spans}
        for (parent, child), nbytes in links.items():
            parents[child][parent] = 0 if devices[child] <= devices[parent] else nbytes
        transferred = sum(sum(sent.values()) for sent in parents.values())
        finish: dict[int, float] = {}
        try:
            for child in graphlib.TopologicalSorter(parents).static_order():
                sent = parents[child].items()
                arrivals = (finish[p] + nbytes / self.link_bytes_per_sec for p, nbytes in sent)
                finish[child] = max(arrivals, default=0.0) + spans[child]
        except graphlib.CycleError:
            return Timing(math.inf, spans, links, transferred)
        return Timing(max(finish.values()), spans, links, transferred)

    def _spans(self, layout: Layout) -> dict[int, float]:
        """Each partition's critical path."""
        partition_of = layout.partition_of
        spans = dict.fromkeys(partition_of, 0.0)
        seconds = {partition: self.seconds(layout.devices_of[partition]) for partition in spans}
        finish: list[float] = []
        for op, producers in enumerate(self.workload.producers):
            partition, start = partition_of[op], 0.0
            for producer in producers:
                if partition_of[producer] == partition and finish[producer] > start:
                    start = finish[producer]
            finish.append(start + seconds[partition][op])
            if finish[op] > spans[partition]:
                spans[partition] = finish[op]
        return spans

    def _links(self, layout: Layout) -> dict[tuple[int, int], int]:
        """A tensor is sent once to each partition that reads it."""
        partition_of = layout.partition_of
        links: defaultdict[tuple[int, int], int] = defaultdict(int)
        for value, readers in zip(self.workload.values, self.workload.readers, strict=True):
            if value.producer != OUTSIDE:
                parent = partition_of[value.producer]
                for child in {partition_of[reader] for reader in readers}:
                    if child != parent:
                        links[parent, child] += value.nbytes
        return dict(links)
