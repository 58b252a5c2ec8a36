"""Where a tensor's data is, and who else can reach it."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

#: Where a tensor's data is. Unlike `data_ptr`, asking does not count as a write.
address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", None) or (
    # torch 2.11
    lambda t: torch._C._data_address(t) + t.storage_offset() * t.element_size()  # type: ignore[attr-defined]
)

is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """How often autograd has seen the tensor written."""
    return tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def borrow(tensor: Tensor) -> Tensor:
    """A tensor on the same memory, with a storage of its own that does not keep that alive."""
    storage = torch._C._construct_storage_from_data_pointer(
        _start(tensor), tensor.device, tensor.untyped_storage().nbytes()
    )
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _start(tensor: Tensor) -> int:
    return address(tensor) - int(tensor.storage_offset()) * tensor.element_size()


def storage_id(thing: Tensor | UntypedStorage) -> int | None:
    """Where the C++ object of its storage is."""
    if isinstance(thing, UntypedStorage):
        return int(thing._cdata)
    return torch._C._storage_address(thing) if torch._C._has_storage(thing) else None  # type: ignore[attr-defined]


def storage_holders(tensor: Tensor) -> int:
    """How many other things hold its storage, such as its views or the tensor behind an array."""
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata) - 2  # `tensor` and `storage`
    # A buffer from a checkpoint is a view of a base that nothing else refers to.
    if tensor._base is not None and tensor_holders(tensor._base) <= 1:
        holders -= sys.getrefcount(tensor._base) <= 2
    return int(holders)


def any_held(tensors: Sequence[Tensor]) -> bool:
    """Whether any has `storage_holders`. It is quick if none is a view."""
    storages = list(map(Tensor.untyped_storage, tensors))
    counts = map(torch._C._storage_Use_Count, [storage._cdata for storage in storages])
    return max(counts) > 2 and any(map(storage_holders, tensors))


def restrided(
    tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]], strides: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Tensors that start where these do, and that do not count as their views."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return list(map(Tensor.as_strided, tensors, shapes, strides))


def tensor_holders(tensor: Tensor) -> int:
    """How many things outside Python hold it: its views, autograd, a DLPack export."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def base(tensor: Tensor) -> Tensor | None:
    """What it is a view of."""
    return tensor._base


def is_from_torchs_allocator(tensor: Tensor) -> bool:
    """What `torch.load` read, or NumPy has seen, cannot be resized although it is."""
    storage = tensor.untyped_storage()
    return storage.resizable() or is_copy_on_write(tensor) or _start(tensor) in owner_of(storage)


def is_from_a_checkpoint(tensor: Tensor) -> bool:
    """Whether it is in a file that torch has mapped privately, so that nothing else can write it.

    safetensors and `torch.load(mmap=True)` both hand out slices of such a storage.
    """
    of_slices, of_mappings = _deleters()
    storage: Any = tensor.untyped_storage()
    while of_slices in (owner := owner_of(storage)):
        owner.remove(of_slices)
        storage = UntypedStorage._new_with_weak_ptr(*owner)  # The slice keeps it alive.
    if of_mappings not in owner or storage.filename is not None:
        return False
    # Shared memory has no file name either. Windows shares it with another deleter.
    return sys.platform == "win32" or bool(storage._get_shared_fd() < 0)


@functools.cache
def _deleters() -> list[int]:
    wholes: list[Any] = [UntypedStorage.from_file(torch.__file__, False, 1) for _ in range(2)]
    slices = [whole[:1] for whole in wholes]
    return [(set(owner_of(a)) & set(owner_of(b))).pop() for a, b in (slices, wholes)]


def owner_of(storage: UntypedStorage) -> list[int]:
    """The function that frees its data, and that function's argument, in either order.

    The argument is the data's address if torch allocated it, and the `storage_id` of `whole` if
    this is `whole[start:stop]`. A `StorageImpl` has them after its vtable, counts and data pointer.
    """
    return list((ctypes.c_size_t * 5).from_address(storage._cdata))[3:]
