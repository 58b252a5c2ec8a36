"""What the GPU targets need from torch's private parts."""

from collections.abc import Hashable, Sequence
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
