"""What an engine's own counters say about the inside of a piece."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from fxsplit_backend.target import Region


@dataclass(frozen=True)
class KernelTime:
    """One kernel's mean time in a call. `nodes` names those of `Region.module` fused into it."""

    kernel: str
    nodes: tuple[str, ...]
    seconds: float


@runtime_checkable
class TimesKernels(Protocol):
    def kernel_times(self, region: Region, calls: int) -> list[KernelTime]:
        """Run the region on its example inputs, and return its kernels in running order."""
