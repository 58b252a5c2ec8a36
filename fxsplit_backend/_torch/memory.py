"""Where a tensor's data is, and who else can reach it."""

import sys
from collections.abc import Callable

import torch

#: Where a tensor's data is. Unlike `data_ptr`, asking does not count as a write.
address: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", None) or (
    # torch 2.11
    lambda t: torch._C._data_address(t) + t.storage_offset() * t.element_size()  # type: ignore[attr-defined]
)

#: A clone that shares memory until either side is written; the writer moves to a new address.
lazy_clone: Callable[[torch.Tensor], torch.Tensor] = torch._lazy_clone


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor, such as the one behind a NumPy view, shares this one's storage."""
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata) - 2  # `tensor` and `storage`
    # A buffer from a checkpoint is a view of a base that nothing else refers to.
    if tensor._base is not None and tensor._base._use_count() <= 2:  # type: ignore[attr-defined]
        holders -= sys.getrefcount(tensor._base) <= 2
    return bool(holders > 0)


def version(tensor: torch.Tensor) -> int:
    """How often autograd has seen the tensor written."""
    return tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))
