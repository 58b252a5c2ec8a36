"""A mark on a storage, which torch takes off before it hands out a pointer to write through.

That is what an operator, NumPy, DLPack and `data_ptr()` all ask for, whichever tensor they start
from. There are two kinds, and `mark_of` chooses.
"""

import ctypes
import functools
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from fxsplit_backend._torch import state
from fxsplit_backend._torch.memory import is_copy_on_write
from fxsplit_backend.locks import ForkSafeLock


class Mark(ABC):
    """All watchers of a storage share one."""

    #: Whether putting it on can harm a thread that is writing.
    disturbs_writers: bool

    def __init__(self) -> None:
        #: When it was last put on, in nanoseconds. This changes first, and never repeats.
        self.epoch = 0
        #: Whether the storage has been seen to change while the mark was on.
        self.is_bypassed = False

    def put_on(self, tensor: Tensor) -> bool:
        """False if the storage cannot be marked."""
        with _lock():
            if not self.is_on(tensor):
                self.forget()
                self._set(tensor)
            return self.is_on(tensor)

    def forget(self) -> None:
        """Have every watcher take it that the mark has been off."""
        global _latest_change
        self.epoch = max(time.monotonic_ns(), self.epoch + 1)
        _latest_change = object()

    @abstractmethod
    def is_on(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def _set(self, tensor: Tensor) -> None: ...

    def make_way(self) -> None:
        """For a lazy clone, which would otherwise hide that the mark had been off."""
        self.forget()


class _Hook(Mark):
    """From torch 2.13 on, a storage has a one-shot hook for this purpose: its materializer.

    Ours does nothing, so it moves no memory, and any number of threads may take it off at once.
    Python has no way to set it, so we write the pointer and the flag that has torch look at it.
    """

    disturbs_writers = False
    #: A C function that ignores its argument, has no effect, needs no GIL and is never unloaded.
    _NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0

    def __init__(self, storage: UntypedStorage, flag: int, hook: int) -> None:
        super().__init__()
        self._keeps_fields_valid = StorageWeakRef(storage)  # But lets the data go.
        self.flag = ctypes.c_bool.from_address(storage._cdata + flag)
        self.hook = ctypes.c_size_t.from_address(storage._cdata + hook)

    def is_on(self, tensor: Tensor) -> bool:
        return bool(self.flag and self.hook)

    def _set(self, tensor: Tensor) -> None:
        self.hook.value, self.flag.value = self._NOTHING, True

    def make_way(self) -> None:
        """A lazy clone needs the hook. Its own then serves as the mark."""
        super().make_way()
        if self.hook.value == self._NOTHING:
            self.hook.value = 0


class _CopyOnWrite(Mark):
    """A lazy clone that is dropped at once leaves the storage copy-on-write, with one owner.

    A write then keeps the memory. But torch has no lock there, so two threads that take the mark
    off in the same microsecond can free it twice.
    """

    disturbs_writers = True

    def is_on(self, tensor: Tensor) -> bool:
        return is_copy_on_write(tensor)

    def _set(self, tensor: Tensor) -> None:
        try:
            with torch.no_grad():
                torch._lazy_clone(tensor)
        except RuntimeError:
            return  # The memory is not from torch's allocator.


_lock = ForkSafeLock()
_marks: weakref.WeakKeyDictionary[UntypedStorage, Mark] = weakref.WeakKeyDictionary()
#: Replaced after any mark's epoch has changed.
_latest_change = object()


def mark_of(storage: UntypedStorage) -> Mark:
    with _lock():
        if storage not in _marks:
            fields = hook_fields()
            _marks[storage] = _CopyOnWrite() if fields is None else _Hook(storage, *fields)
            state.wrap_lazy_clone(_lazy_clone)
        return _marks[storage]


class StillOn:
    """A quick test, given their tensors, of whether all marks have stayed on since those epochs.

    An engine leaves the CPU's caches cold, so this costs by the number of objects that it reads.
    """

    def __init__(self, marks: Sequence[Mark], epochs: list[int | None]) -> None:
        self._marks, self._epochs = marks, epochs
        # torch clears the flag with the hook, and only a new epoch sets it again.
        self._flags = [mark.flag for mark in marks if isinstance(mark, _Hook)]
        self._seen: object = None

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        if not all(self._flags or map(is_copy_on_write, tensors)):
            return False
        if (latest := _latest_change) is not self._seen:
            if [mark.epoch for mark in self._marks] != self._epochs:
                return False
            self._seen = latest
        return True


def _lazy_clone(clone: Callable[[], Tensor], tensor: Tensor) -> Tensor:
    with _lock():
        if (mark := _marks.get(tensor.untyped_storage())) is not None:
            mark.make_way()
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
    mark = _Hook(storage, *found[0])
    before = list(words)  # The mark has raised a count.
    mark.put_on(probe)
    survives_reading = bool(probe.sum() == 1) and mark.is_on(probe)
    probe.add_(1)
    return found[0] if survives_reading and list(words) == before else None
