"""Takes the tensors out of a model's arguments or results, and puts others in their place."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxsplit_backend._torch.export import TreeSpec, tree_flatten, tree_unflatten
from fxsplit_backend.placement.errors import PlacementError


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Shape":
        return cls(tuple(tensor.shape), tensor.dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.sizes)}"


@dataclass(frozen=True)
class Packing:
    """A value without its tensors.

    Pickling reaches the tensors in objects that pytree does not know, such as a key-value cache.
    """

    containers: TreeSpec
    leaves: bytes

    def fill(self, tensors: Sequence[torch.Tensor]) -> Any:
        class Filler(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return tensors[index]

        return tree_unflatten(Filler(io.BytesIO(self.leaves)).load(), self.containers)


def unpack(value: Any) -> tuple[list[torch.Tensor], Packing]:
    tensors: list[torch.Tensor] = []

    class Collector(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, torch.SymInt | torch.SymFloat | torch.SymBool):
                raise TypeError("a Python number depends on the data; return it as a tensor")
            if not isinstance(part, torch.Tensor):
                return None
            tensors.append(part)
            return len(tensors) - 1

    leaves, containers = tree_flatten(value)
    stream = io.BytesIO()
    try:
        Collector(stream).dump(leaves)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise PlacementError(f"a model's arguments and results must pickle: {error}") from error
    return tensors, Packing(containers, stream.getvalue())


@dataclass(frozen=True)
class Call:
    """A call of the model: all that its graph depends on."""

    packing: Packing
    shapes: tuple[Shape, ...]

    def __str__(self) -> str:
        return ", ".join(map(str, self.shapes))


def call_of(args: Any, kwargs: Any) -> tuple[Call, list[torch.Tensor]]:
    """`args` that is neither a tuple nor a list is the only argument."""
    positional = tuple(args) if isinstance(args, tuple | list) else (args,)
    tensors, packing = unpack((positional, dict(sorted((kwargs or {}).items()))))
    return Call(packing, tuple(map(Shape.of, tensors))), tensors
