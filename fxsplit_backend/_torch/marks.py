"""A mark on a storage, which torch takes off before it hands out a pointer to write through.

That is what an operator, NumPy, DLPack and `data_ptr()` all ask for, whichever tensor they start
from. The mark is the storage's one-shot hook, its materializer, which came with torch 2.13.
"""

import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from fxsplit_backend.locks import ForkSafeLock

#: A C function that ignores its argument, has no effect, needs no GIL and is never unloaded.
_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0


class Mark:
    """A hook that does nothing, so any number of threads may take it off at once.

    All watchers of a storage share one. Python has no way to set the hook, so we write its pointer
    and the flag that has torch look at it.
    """

    def __init__(self, storage: UntypedStorage, flag: int, hook: int) -> None:
        #: When it was last put on, in nanoseconds. This changes first, and never repeats.
        self.epoch = 0
        #: Whether the storage has been seen to change while the mark was on.
        self.is_bypassed = False
        self._keeps_fields_valid = StorageWeakRef(storage)  # But lets the data go.
        self.flag = ctypes.c_bool.from_address(storage._cdata + flag)
        self._hook = ctypes.c_size_t.from_address(storage._cdata + hook)

    def is_on(self) -> bool:
        return bool(self.flag and self._hook)

    def put_on(self) -> None:
        if not self.is_on():
            with _lock():
                if not self.is_on():
                    self.forget()
                    self._hook.value, self.flag.value = _NOTHING, True

    def forget(self) -> None:
        """Have every watcher take it that the mark has been off."""
        global _latest_change
        self.epoch = max(time.monotonic_ns(), self.epoch + 1)
        _latest_change = object()

    def make_way(self) -> None:
        """Frees the hook for another use. The new hook then serves as the mark."""
        self.forget()
        if self._hook.value == _NOTHING:
            self._hook.value = 0


_lock = ForkSafeLock()
_marks: weakref.WeakKeyDictionary[UntypedStorage, Mark] = weakref.WeakKeyDictionary()
#: Replaced after any mark's epoch has changed.
_latest_change = object()


def mark_of(storage: UntypedStorage) -> Mark | None:
    """None if this torch has no hook."""
    if (fields := hook_fields()) is None:
        return None
    with _lock():
        if storage not in _marks:
            _marks[storage] = Mark(storage, *fields)
            _wrap_lazy_clone(_lazy_clone)
        return _marks[storage]


def make_way(storage: UntypedStorage) -> None:
    """Call this before a hook is set, which would otherwise hide that a mark had been off."""
    if (mark := _marks.get(storage)) is not None:
        mark.make_way()


class StillOn:
    """A quick test of whether all marks have stayed on since those epochs.

    An engine leaves the CPU's caches cold, so this costs by the number of objects that it reads.
    """

    def __init__(self, marks: Sequence[Mark], epochs: list[int | None]) -> None:
        self._marks, self._epochs = marks, epochs
        # torch clears the flag with the hook, and only a new epoch sets it again.
        self._flags = [mark.flag for mark in marks]
        self._seen: object = None

    def __call__(self) -> bool:
        if not all(self._flags):
            return False
        if (latest := _latest_change) is not self._seen:
            if [mark.epoch for mark in self._marks] != self._epochs:
                return False
            self._seen = latest
        return True


def _lazy_clone(clone: Callable[[], Tensor], tensor: Tensor) -> Tensor:
    with _lock():
        make_way(tensor.untyped_storage())
        return clone()


_WORD = ctypes.sizeof(ctypes.c_size_t)
#: The two fields are among the first words of a `StorageImpl`, which has at least this many.
_WORDS = 11


@functools.cache
def hook_fields() -> tuple[int, int] | None:
    """The offsets of the flag and the hook, or None if this torch has no such hook.

    None is assumed: we watch copy-on-write set both on a storage of our own, and then require that
    a mark there survives a read, and that a write leaves the storage exactly as it was.
    """
    with torch.inference_mode(False):
        probe = torch.zeros(1, dtype=torch.float32, device="cpu")
    storage = probe.untyped_storage()
    words = (ctypes.c_size_t * _WORDS).from_address(storage._cdata)
    before = list(words)
    torch._lazy_clone(probe)
    flipped = {i * _WORD: old ^ words[i] for i, old in enumerate(before)}
    probe.add_(1)
    # A word that was null and now has a pointer, after one in which a single bit was set.
    found = [
        (at + bits.bit_length() // 8, at + _WORD)
        for (at, bits), following in zip(flipped.items(), before[1:], strict=False)
        if bits.bit_count() == 1 and following == 0 and flipped[at + _WORD].bit_count() > 1
    ]
    if len(found) != 1 or list(words) != before:
        return None
    mark = Mark(storage, *found[0])
    before = list(words)  # The mark has raised a count.
    mark.put_on()
    survives_reading = bool(probe.sum() == 1) and mark.is_on()
    probe.add_(1)
    return found[0] if survives_reading and list(words) == before else None


_libraries: list[torch.library.Library] = []


@functools.cache
def _wrap_lazy_clone(wrapper: Callable[[Callable[[], Any], torch.Tensor], Any]) -> None:
    """From now on `torch._lazy_clone(tensor)` is `wrapper(clone, tensor)`. It uses the same hook as
    a mark does, and would fail an assertion on finding one there."""

    def wrapped(kernel: Any, keys: Any, tensor: torch.Tensor) -> Any:
        return wrapper(lambda: kernel.call_boxed(keys, tensor), tensor)

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for device in ("CPU", "CUDA"):
        kernel = torch.library.get_kernel("aten::_lazy_clone", device)
        library.impl("_lazy_clone", functools.partial(wrapped, kernel), device, with_keyset=True)
