"""Keeps a weight's value without copying it, in a way that shows any later write.

A lazy clone shares the weight's memory. torch moves whichever side is written to a new address
first, whether the write comes from an operator, `.data`, NumPy or a fused optimizer. So while the
weight's address is the clone's, its value is the clone's.
"""

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import torch

from fxsplit_backend import _torch
from fxsplit_backend.locks import ForkSafeLock

#: The bits of a page in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))

#: Held for one weight, which several pieces may share: its first lazy clone changes its storage.
_lock = ForkSafeLock()


class Unwatchable(Exception):
    """The weight can be written without torch knowing. The message says how."""


class Snapshots:
    """Takes snapshots. Keep it for a while: another thread may be reading memory that it holds."""

    def __init__(self) -> None:
        self._vacated: list[torch.Tensor] = []

    def take(self, weight: torch.Tensor) -> torch.Tensor:
        """A lazy clone of `weight`. Nobody may compute on it: hand out lazy clones of it."""
        if type(weight) not in (torch.Tensor, torch.nn.Parameter):
            raise Unwatchable("it is not a plain tensor")
        if weight.is_cpu and weight.is_shared():
            raise Unwatchable("it is in shared memory, where another process may write it")
        with _lock(), torch.inference_mode(weight.is_inference()), torch.no_grad():
            if not weight.untyped_storage().resizable():
                self._adopt(weight)
            try:
                return _torch.lazy_clone(weight.detach())
            except RuntimeError:
                raise Unwatchable("its memory comes from an allocator of its own") from None

    def _adopt(self, weight: torch.Tensor) -> None:
        """Move a weight to ordinary memory from a storage that cannot be resized.

        That is a mapped checkpoint, which has no lazy clones; what `torch.load` read, where a write
        after a lazy clone crashes for want of an allocator; or memory that NumPy has seen.
        """
        if _torch.has_aliases(weight):
            raise Unwatchable(
                "a NumPy array or another tensor, as in a kept checkpoint, aliases it"
            )
        old = weight.data
        mapped = self._in_checkpoint(_torch.address(old))
        if not mapped and not _owned_by_torch(old):
            raise Unwatchable("its memory belongs to NumPy or another library")
        storage = old.untyped_storage()
        weight.data = old.new_empty(0).set_(
            storage.clone(), old.storage_offset(), old.shape, old.stride()
        )
        self._vacated.append(old)
        if mapped:  # The file's other tensors keep the mapping, and with it these pages.
            _release(storage.data_ptr(), storage.nbytes())

    def _in_checkpoint(self, address: int) -> bool:
        return self._mappings[bisect.bisect(self._mappings, (address, True)) - 1][1]

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, bool]]:
        """Where each mapping of the process starts, and whether it is a private one of a file."""
        if sys.platform != "linux":
            return [(0, False)]
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        return [(int(r[0].split(b"-")[0], 16), r[1].endswith(b"p") and r[4] != b"0") for r in rows]


def _release(address: int, size: int) -> None:
    """Unmap a file's pages, unless one was written: a reader would then see the file's again."""
    first, end = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        pages = np.frombuffer(
            os.pread(table.fileno(), 8 * max(end - first, 0), 8 * first), np.uint64
        )
        written = (pages & (_PRESENT | _SWAPPED) != 0) & (pages & _OF_A_FILE == 0)
        if not written.any():
            span = (
                ctypes.c_void_p(first * mmap.PAGESIZE),
                ctypes.c_size_t(len(pages) * mmap.PAGESIZE),
            )
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def _owned_by_torch(tensor: torch.Tensor) -> bool:
    try:
        _torch.lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Like `torch.equal`, but a NaN equals itself and the two zeros differ."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(a.element_size())
    return bits is not None and torch.equal(a.view(bits), b.view(bits))
