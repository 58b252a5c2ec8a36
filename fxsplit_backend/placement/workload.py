"""A graph as the cost model sees it: operations, the tensors between them, and memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

#: The producer of a model's input.
OUTSIDE = -1


@dataclass(frozen=True)
class Op:
    """One node, or a run of nodes that no cut may part, such as a tuple and its unpacking.

    `reads` are indices of values. `weights` and `buffers` map to bytes: the buffers hold the
    results, and one that is free is used again, so both are counted once on a device.
    """

    names: tuple[str, ...]
    kind: str
    module: str = ""
    reads: tuple[int, ...] = ()
    weights: Mapping[str, int] = field(default_factory=dict)
    buffers: Mapping[int, int] = field(default_factory=dict)
    flops: int = 0
    traffic_bytes: int = 0
    is_lookup: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def holds(self) -> dict[str | int, int]:
        return dict([*self.weights.items(), *self.buffers.items()])

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}{f' in {self.module}' if self.module else ''})"


@dataclass(frozen=True)
class Value:
    producer: int
    nbytes: int
    is_output: bool = False


@dataclass(frozen=True)
class Workload:
    """`ops` are in running order."""

    ops: tuple[Op, ...]
    values: tuple[Value, ...]

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each value, the operations that read it, in order."""
        readers: list[list[int]] = [[] for _ in self.values]
        for index, op in enumerate(self.ops):
            for value in op.reads:
                readers[value].append(index)
        return readers

    @cached_property
    def producers(self) -> list[list[int]]:
        """For each operation, those whose results it reads."""
        return [sorted({self.values[v].producer for v in op.reads} - {OUTSIDE}) for op in self.ops]

    def memory(self, members: Iterable[int]) -> int:
        """What some operations need on one device: weights, results and inputs from elsewhere."""
        inside = set(members)
        inputs = {value for index in inside for value in self.ops[index].reads}
        received = (self.values[value] for value in inputs)
        return self.held(inside) + sum(v.nbytes for v in received if v.producer not in inside)

    def held(self, members: Iterable[int]) -> int:
        held: dict[str | int, int] = {}
        for index in members:
            held.update(self.ops[index].holds)
        return sum(held.values())

    def weight_bytes(self, members: Iterable[int]) -> int:
        return sum({k: n for index in members for k, n in self.ops[index].weights.items()}.values())

    def entering(self, stage_of: list[int], stages: int) -> list[int]:
        """The bytes that enter each stage of a pipeline.

        A stage hears only from the one before it, so a tensor passes through every stage between
        its producer and its last reader. Inputs enter at the first and outputs leave at the last.
        """
        change = [0] * (stages + 1)
        for value, readers in zip(self.values, self.readers, strict=True):
            first = 0 if value.producer == OUTSIDE else stage_of[value.producer] + 1
            ends = [stages - 1] if value.is_output else [stage_of[op] for op in readers]
            if ends and first <= max(ends):
                change[first] += value.nbytes
                change[max(ends) + 1] -= value.nbytes
        return list(accumulate(change[:stages]))

    @cached_property
    def crossing(self) -> list[int]:
        """For each operation, the bytes that enter a stage which starts with it."""
        return self.entering(list(range(len(self.ops))), len(self.ops))
