"""Keeps a CPU storage's present memory mapped, although the storage may be resized or moved.

A storage frees its memory by calling a deleter. While it is pinned, the real deleter belongs to a
second, empty storage, its keeper, and the first has one that only drops a reference to the keeper.
The pins hold the keeper too, so the memory is freed when both the storage and the pins have let go.
torch's own way, a lazy clone, would move the weight at its next write.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import UntypedStorage

from fxsplit_backend._torch import memory
from fxsplit_backend.locks import ForkSafeLock

_lock = ForkSafeLock()
#: By the argument of the deleter.
_keepers: dict[int, Any] = {}


def can_pin(storage: UntypedStorage) -> bool:
    """Not if torch knows the kind of its memory by the deleter: shared, mapped whole, or a lazy
    clone. The slices of a mapped file that a checkpoint consists of can be pinned."""
    if storage.device.type != "cpu" or (layout := _layout()) is None:
        return False
    is_replaceable = not set(memory.owner_of(storage)).isdisjoint(layout.stand_ins)
    return is_replaceable or memory.sliced_from(storage) is not None


@contextlib.contextmanager
def pinned(storage: UntypedStorage) -> Iterator[None]:
    """For a storage that `can_pin`. Any thread may leave it."""
    while (whole := memory.sliced_from(storage)) is not None:
        storage = whole
    keeper = _pin(storage) if can_pin(storage) else None  # Holding a mapped file is enough.
    try:
        yield
    finally:
        if keeper is not None:
            _unpin(storage, keeper)


def _pin(storage: UntypedStorage) -> Any:
    layout, words = _known(), memory.data_pointer(storage)
    keeper: Any = UntypedStorage(0, device="cpu")
    keeper.pins, own = 0, memory.data_pointer(keeper)
    with _lock():
        # Nothing here calls a function, so no thread, signal or fork comes between these lines.
        deleter, argument = words[layout.deleter], words[layout.argument]
        if not argument:
            return None  # It owns no memory.
        if deleter in layout.stand_ins:
            own[layout.deleter], own[layout.argument] = deleter, argument
            _keepers[argument] = keeper
            words[layout.deleter] = layout.stand_ins[deleter]
        keeper = _keepers[argument]
        keeper.pins += 1
    return keeper


def _unpin(storage: UntypedStorage, keeper: Any) -> None:
    """The last pin gives the deleter back, if the storage still has that memory."""
    layout, words, own = _known(), memory.data_pointer(storage), memory.data_pointer(keeper)
    with _lock():
        keeper.pins -= 1
        deleter, argument = own[layout.deleter], own[layout.argument]
        if keeper.pins or words[layout.argument] != argument:
            return
        if words[layout.deleter] == layout.stand_ins[deleter]:
            words[layout.deleter] = deleter
            # `Tensor.resize_` needs no GIL. If it came in between, it drops the keeper itself.
            if words[layout.argument] == argument:
                own[layout.argument] = 0
                del _keepers[argument]


class _Layout(NamedTuple):
    """Positions in `memory.data_pointer`, and our deleter for each one that may be replaced."""

    deleter: int
    argument: int
    stand_ins: dict[int, int]


def _known() -> _Layout:
    layout = _layout()
    assert layout is not None
    return layout


@functools.cache
def _layout() -> _Layout | None:
    """Probes the deleters of torch's allocator, whose argument is the data's address, and of the
    memory that NumPy and other libraries lend. None if the fields are not as expected."""
    own = [UntypedStorage(1, device="cpu") for _ in range(2)]
    lent = [torch.from_numpy(np.zeros(1)).untyped_storage() for _ in range(2)]
    a, b, c, d = (list(memory.data_pointer(storage)) for storage in (*own, *lent))
    for deleter, argument in ((1, 2), (2, 1)):
        has_addresses = a[0] == a[argument] == own[0].data_ptr() and b[0] == b[argument]
        if has_addresses and a[deleter] == b[deleter] != c[deleter] == d[deleter]:
            return _Layout(deleter, argument, {f: _stand_in(f) for f in (a[deleter], c[deleter])})
    return None


def _stand_in(deleter: int) -> int:
    """A built-in method runs no bytecode, so neither Dynamo nor Ctrl-C can get into it."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_keepers.pop)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # Storages may outlive this module.
    address = ctypes.cast(callback, ctypes.c_void_p).value or 0
    memory.REAL_DELETERS[address] = deleter
    return address
