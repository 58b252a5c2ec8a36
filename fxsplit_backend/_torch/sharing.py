"""Storages that share one CPU buffer until one of them is written, which then gets a copy.

torch calls a storage's hook before it hands out a pointer to write through. Its own copy-on-write
uses that too, but takes no lock, so that two threads which begin to write at once can crash.
"""

import ctypes
import functools
import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fxsplit_backend._torch import cells, marks, memory
from fxsplit_backend.locks import ForkSafeLock

#: An attribute of a shared storage: the storage that owns the buffer. No tensor is on that one.
BUFFER = "fxsplit_buffer"

_WORD = ctypes.sizeof(ctypes.c_size_t)
_id = operator.attrgetter("_cdata")
_slice: Any = torch._C.StorageBase.__getitem__  # type: ignore[misc]
_lock = ForkSafeLock()


def is_available() -> bool:
    """It is from torch 2.13 on."""
    return _fields() is not None


def share(buffers: Sequence[UntypedStorage]) -> list[UntypedStorage]:
    """A new storage on each buffer. Only if that `is_available`."""
    storages = list(map(_slice, buffers, repeat(slice(None))))
    any(map(setattr, storages, repeat(BUFFER), buffers))
    _set_hooks(storages)
    return storages


def will_separate(tensors: Sequence[Tensor], storages: Sequence[UntypedStorage]) -> bool:
    """Whether a write to any of these tensors on shared `storages` will get it a copy first.

    A hook fires once. It is set again here, unless something may have kept the pointer.
    """
    hooks = cells.read(cells.at(list(map(_id, storages)), _WORD) + _known().hook // _WORD, _WORD)
    if hooks.tobytes() == _HOOK.tobytes() * len(storages):
        return True
    for index in np.flatnonzero(hooks.view(np.uintp) != _HOOK).tolist():
        if memory.storage_holders(tensors[index]) or memory.tensor_holders(tensors[index]):
            return False
        marks.make_way(storages[index])
        _set_hooks([storages[index]])
    return True


@torch.compiler.disable
def _separate(address: int) -> None:
    """The hook. It runs inside an operator, and so calls none.

    The storage keeps its old buffer alive, since another thread may be reading it there.
    """
    with _lock():
        storage: Any = UntypedStorage._new_with_weak_ptr(address)
        buffer = getattr(storage, BUFFER)
        start, size = memory.extent(buffer)
        others = torch._C._storage_Use_Count(buffer._cdata) - 2  # `buffer` and `storage`
        if others and memory.extent(storage)[0] == start:
            copy = UntypedStorage(size)
            ctypes.memmove(memory.extent(copy)[0], start, size)
            memory.swap_data(storage, copy)


_callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_separate)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_callback))  # Storages may outlive this module.
_HOOK = np.array([ctypes.cast(_callback, ctypes.c_void_p).value], np.uintp)
_TRUE = np.ones(1, np.bool_)


class _Fields(NamedTuple):
    """Offsets in a `StorageImpl`."""

    resizable: int
    flag: int
    hook: int


def _set_hooks(storages: Sequence[UntypedStorage]) -> None:
    """A slice of a storage could not be resized, as a result of eager's can."""
    fields, ids = _known(), np.array(list(map(_id, storages)), np.intp)
    cells.write(cells.at(ids + fields.hook, _WORD), _HOOK)
    cells.write(cells.at(ids[:, None] + (fields.resizable, fields.flag), 1), _TRUE)


def _known() -> _Fields:
    fields = _fields()
    assert fields is not None
    return fields


@functools.cache
def _fields() -> _Fields | None:
    """`resizable` is the one byte near the hook's flag that sets a storage apart from its slice."""
    if (found := marks.hook_fields()) is None:
        return None
    (flag, hook), whole = found, UntypedStorage(1)
    part = whole[:]
    a, b = (ctypes.string_at(storage._cdata, hook) for storage in (whole, part))
    [resizable] = [i for i in range(hook - _WORD, flag) if a[i] != b[i]]
    return _Fields(resizable, flag, hook)
