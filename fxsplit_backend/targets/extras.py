"""What the built-in engines can do beyond `Target`: use the cache, and lower their precision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from fxsplit_backend.cache import Cache
from fxsplit_backend.options import Precision
from fxsplit_backend.target import Region


@dataclass(frozen=True)
class ExtendedRegion(Region):
    """`reduced` are the parts to compute in `precision`. `note` puts a fact in the report."""

    cache: Cache | None = None
    precision: Precision | None = None
    reduced: frozenset[int] = frozenset()
    note: Callable[[str, Any], None] = lambda key, value: None

    @staticmethod
    def of(region: Region) -> "ExtendedRegion":
        if isinstance(region, ExtendedRegion):
            return region
        return ExtendedRegion(region.module, region.example_inputs)


@runtime_checkable
class ReducesPrecision(Protocol):
    def precision_obstacle(self, precision: Precision) -> str | None:
        """Why the precision would be no faster here, or None if it would."""

    def parts_of_layers(self, region: Region) -> list[int]:
        """For each layer whose precision can be lowered, the part that it falls into."""
