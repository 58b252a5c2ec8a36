"""torch's private CUDA interfaces, and a workaround for CUDA builds that see no GPU."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves


def depends_on_data(value: Any) -> bool:
    """Whether a traced value is, or has as a size, a number that was read from a tensor."""
    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    leaves = [leaf for leaf in tree_leaves(value) if isinstance(leaf, symbolic)]
    return any(free_unbacked_symbols(leaf) for leaf in leaves)


def copy_each(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One kernel for all the copies, where their dtypes and strides allow it."""
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def addresses(tensors: Sequence[torch.Tensor]) -> Hashable:
    """Where their data is. Unlike `data_ptr`, asking takes no mark off a weight."""
    starts = map(torch._C._data_address, tensors)  # type: ignore[attr-defined]
    return *starts, *map(torch.Tensor.storage_offset, tensors)


def current_stream(device: torch.device) -> int:
    """Its `cudaStream_t`, without the microseconds that it takes to make a `Stream`."""
    return int(torch._C._cuda_getCurrentRawStream(device.index))


def keep_device_guard_alive() -> None:
    """In a CUDA build of torch 2.11 that sees no GPU, the first thread that traces makes a stand-in
    device guard for the whole process, and frees it when it ends. The next trace then crashes. So
    have a thread that never ends make the guard, before the first trace."""
    # Unlike `is_available`, `device_count` leaves a GPU usable after a fork.
    if torch.__version__ >= "2.12" or not torch.version.cuda or torch.cuda.device_count():
        return
    made = threading.Event()

    def own() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            made.set()
        threading.Event().wait()

    threading.Thread(target=own, name="fxsplit-device-guard", daemon=True).start()
    made.wait()


@contextlib.contextmanager
def fresh_cublas_workspaces() -> Iterator[None]:
    """Have a capture take cuBLAS's workspace from its own pool.

    A graph that used the cached workspace would write to freed memory as soon as anyone cleared
    that cache, as Inductor's own CUDA graphs do.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """What `capture_end` leaves undone when it raises."""
    with contextlib.suppress(RuntimeError):  # It got that far.
        torch._C._cuda_endAllocateToPool(device.index, pool)
