"""Where a tensor's data is, and who else can reach it."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

#: Where a tensor's data is. Unlike `data_ptr`, asking does not count as a write.
address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", None) or (
    # torch 2.11
    lambda t: torch._C._data_address(t) + t.storage_offset() * t.element_size()  # type: ignore[attr-defined]
)

#: The deleter that each of the stand-ins of `pins` replaces.
REAL_DELETERS: dict[int, int] = {}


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


def clone_with_strides(tensor: Tensor) -> Tensor:
    """On memory of its own, of which only the pages with its elements are touched."""
    shape, strides = tensor.shape, tensor.stride()
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy.requires_grad_(tensor.requires_grad)


def _start(tensor: Tensor) -> int:
    return address(tensor) - int(tensor.storage_offset()) * tensor.element_size()


def span_on_the_cpu(tensor: Tensor) -> Any:
    """A buffer of the bytes from its first element to its last. The caller keeps those alive."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    start, size = address(tensor), count * tensor.element_size()
    if tensor.is_cpu:
        return (ctypes.c_char * size).from_address(start)
    return bytes_between(tensor, start, start + size).cpu().numpy()


def bytes_between(tensor: Tensor, start: int, stop: int) -> Tensor:
    """The part of its storage between two addresses."""
    part = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return part.set_(tensor.untyped_storage(), start - _start(tensor), (stop - start,), (1,))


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


def tensors_on(
    storages: Sequence[UntypedStorage],
    dtype: torch.dtype,
    offsets: Sequence[int],
    shapes: Sequence[Sequence[int]],
    strides: Sequence[Sequence[int]],
) -> list[Tensor]:
    """CPU tensors that are no views. Under `inference_mode` they are inference tensors."""
    empty = torch.empty(0, dtype=dtype, device="cpu")
    with torch._C._AutoDispatchBelowADInplaceOrView():
        blanks = map(Tensor.new, repeat(empty))
        return list(map(Tensor.set_, blanks, storages, offsets, shapes, strides))


def tensor_holders(tensor: Tensor) -> int:
    """How many things outside Python hold it: its views, autograd, a DLPack export."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def base(tensor: Tensor) -> Tensor | None:
    """What it is a view of."""
    return tensor._base


def is_from_torchs_allocator(tensor: Tensor) -> bool:
    """What `torch.load` read, or NumPy has seen, cannot be resized although it is."""
    storage = tensor.untyped_storage()
    is_lazy_clone = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    return storage.resizable() or is_lazy_clone or _start(tensor) in owner_of(storage)


def is_from_an_unshared_buffer(tensor: Tensor) -> bool:
    """Whether its memory is that of a `bytearray` or a NumPy array to which nothing else refers.

    safetensors makes such tensors when it reads a file and does not map it.
    """
    reference = [object()]
    thing: Any = reference[0]
    unshared = sys.getrefcount(thing)
    thing = _exporter(tensor.untyped_storage())
    while type(thing) in (bytes, bytearray, np.ndarray) and sys.getrefcount(thing) == unshared:
        if type(thing) is not np.ndarray or thing.flags.owndata:
            return True
        thing = thing.base
    return False


def _exporter(storage: UntypedStorage) -> object:
    """What was given to `torch.frombuffer` or `torch.from_numpy`, if either made this storage."""
    deleter, kinds = _exports()
    if deleter in owner_of(storage):
        words = _closure(storage, deleter)
        for place, code in kinds:
            if code and all(words[i] == word for i, word in code.items()):
                return ctypes.cast(words[place], ctypes.py_object).value
    return None


@functools.cache
def _exports() -> tuple[int, list[tuple[int, dict[int, int]]]]:
    """Both functions free their data by one deleter, which calls a C++ closure. Gives that deleter,
    and for each closure the word that has the object and those that tell its code from others."""
    arrays = [np.zeros(1, np.uint8) for _ in range(4)]
    tensors = [torch.frombuffer(array, dtype=torch.uint8) for array in arrays[:2]]
    storages = [t.untyped_storage() for t in (*tensors, *map(torch.from_numpy, arrays[2:]))]
    [deleter] = set(owner_of(storages[0])) & set(owner_of(storages[1]))
    a, b, c, d = (_closure(storage, deleter) for storage in storages)
    code = [i for i in range(len(a)) if a[i] == b[i] != c[i] == d[i]]
    probes = (a, arrays[0]), (c, arrays[2])
    return deleter, [(w.index(id(x)), {i: w[i] for i in code}) for w, x in probes if id(x) in w]


def _closure(storage: UntypedStorage, deleter: int) -> list[int]:
    """The data's address and the start of a `std::function`, which has at least four words."""
    [context] = set(owner_of(storage)) - {deleter}
    return list((ctypes.c_size_t * 5).from_address(context))


def is_from_a_checkpoint(tensor: Tensor) -> bool:
    """Whether it is in a file that torch has mapped privately, so that nothing else can write it.

    safetensors and `torch.load(mmap=True)` both hand out slices of such a storage.
    """
    storage: Any = tensor.untyped_storage()
    while (whole := sliced_from(storage)) is not None:
        storage = whole
    if _deleters()[1] not in owner_of(storage) or storage.filename is not None:
        return False
    # Shared memory has no file name either. Windows shares it with another deleter.
    return sys.platform == "win32" or bool(storage._get_shared_fd() < 0)


def sliced_from(storage: UntypedStorage) -> UntypedStorage | None:
    """`whole`, if this storage is `whole[start:stop]`."""
    owner, of_slices = owner_of(storage), _deleters()[0]
    if of_slices not in owner:
        return None
    owner.remove(of_slices)
    return UntypedStorage._new_with_weak_ptr(*owner)  # The slice keeps it alive.


@functools.cache
def _deleters() -> list[int]:
    """That of a slice of a storage, and that of a mapped file."""
    wholes: list[Any] = [UntypedStorage.from_file(torch.__file__, False, 1) for _ in range(2)]
    slices = [whole[:1] for whole in wholes]
    return [(set(owner_of(a)) & set(owner_of(b))).pop() for a, b in (slices, wholes)]


def owner_of(storage: UntypedStorage) -> list[int]:
    """The function that frees its data, and that function's argument, in either order.

    The argument is the data's address if torch allocated it, and the `storage_id` of `whole` if
    this is `whole[start:stop]`.
    """
    return [REAL_DELETERS.get(word, word) for word in data_pointer(storage)[1:]]


def extent(storage: UntypedStorage) -> tuple[int, int]:
    """The address and the size of its data. Asking does not count as a write."""
    return data_pointer(storage)[0], storage.nbytes()


def swap_data(a: UntypedStorage, b: UntypedStorage) -> None:
    """Of storages of one size and device. torch's own swap would take their hooks off first."""
    first, second = data_pointer(a), data_pointer(b)
    first[:], second[:] = second[:], first[:]


def data_pointer(storage: UntypedStorage) -> Any:
    """The address and its owner. A `StorageImpl` has them after its vtable and its counts."""
    return (ctypes.c_size_t * 3).from_address(storage._cdata + 2 * ctypes.sizeof(ctypes.c_size_t))
