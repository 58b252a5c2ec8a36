"""What the built-in engines can do beyond `Target`."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch

from fxsplit_backend.target import Precision, Region


class Lowered:
    """A function from `Target.lower` that says more about itself."""

    #: Facts for the report, such as whether the cache had it.
    notes: dict[str, Any]
    #: Whether it holds enough weights of its own to be worth freeing once it has been replaced.
    copies_weights: bool = False

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError


class BorrowsWeights:
    """A target that never writes a frozen weight, and reads it only in `lower` and in its calls.

    It gets the model's own memory, which the runtime holds meanwhile. Any other target gets copies,
    as does a subclass with a `lower` of its own, unless it too names this class as a base.
    """

    #: Whether an input costs nothing however large it is, so that a table need not be frozen.
    reads_inputs_in_place = False


def borrows_weights(target: object) -> bool:
    return BorrowsWeights in next(c for c in type(target).__mro__ if "lower" in vars(c)).__bases__


@runtime_checkable
class ReducesPrecision(Protocol):
    """A target that follows `Spec.precision` and `Spec.reduced`."""

    def precision_obstacle(self, precision: Precision) -> str | None:
        """Why the precision would be no faster here, or None if it would."""

    def parts_of_layers(self, region: Region) -> list[int]:
        """For each layer whose precision can be lowered, the part that it falls into."""


@runtime_checkable
class StoresEngines(Protocol):
    """A target whose engines `save` can keep. Any other lowers its regions again after `load`."""

    def store(self, region: Region) -> Any:
        """Lowers the region into data that can be pickled. Returns None if it cannot."""

    def restore(self, stored: Any, weights: Mapping[str, torch.Tensor]) -> Lowered:
        """`weights` are the frozen ones of the region, by name, and hold what they did."""
