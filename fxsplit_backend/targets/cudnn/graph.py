"""A cuDNN graph as plain data, for one set of sizes and strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Ints = tuple[int, ...]


class Layout(NamedTuple):
    shape: Ints
    stride: Ints
    dtype: torch.dtype


@dataclass(frozen=True)
class Dtypes:
    """`io` is None for the dtype of the model's own tensors."""

    io: torch.dtype | None = None
    intermediate: torch.dtype = torch.float32
    compute: torch.dtype = torch.float32


@dataclass(frozen=True)
class Tensor:
    """`value` is set for a number that is passed from the host."""

    uid: int
    dim: Ints
    stride: Ints
    dtype: torch.dtype
    value: float | None = None


@dataclass(frozen=True)
class Operation:
    """A call of the method `kind` of the frontend's graph, with its arguments by name."""

    kind: str
    inputs: tuple[tuple[str, Tensor], ...]
    attributes: tuple[tuple[str, Any], ...]
    output: Tensor


@dataclass(frozen=True)
class OpGraph:
    """Memory is bound to `inputs` in their order, then to `output`. Other results are virtual."""

    inputs: tuple[Tensor, ...]
    numbers: tuple[Tensor, ...]
    operations: tuple[Operation, ...]
    dtypes: Dtypes

    @property
    def output(self) -> Tensor:
        return self.operations[-1].output


def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> Ints:
    """Packed strides, with the dimensions in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def same_memory(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides differ only where a size is 1."""
    return all(n == 1 or a == b for n, a, b in zip(shape, first, second, strict=True))
