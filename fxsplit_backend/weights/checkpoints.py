"""Weights that are mapped from a checkpoint, as those of `from_pretrained` are."""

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

from fxsplit_backend._torch import memory

#: The bits of a page in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


class Checkpoints:
    """The private mappings of files that the process has now."""

    def __contains__(self, weight: torch.Tensor) -> bool:
        if memory.is_from_an_array(weight):  # A `numpy.memmap`, which can write it.
            return False
        place = bisect.bisect(self._mappings, (memory.address(weight), True))
        return place > 0 and self._mappings[place - 1][1]

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, bool]]:
        """Where each mapping starts, and whether it is such a one."""
        if sys.platform != "linux":
            return []
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        return [(int(r[0].split(b"-")[0], 16), r[1].endswith(b"p") and r[4] != b"0") for r in rows]


def move_out(weight: torch.Tensor) -> torch.Tensor:
    """Moves a mapped weight to ordinary memory, where it can be made copy-on-write.

    Returns the old tensor. Keep that for a while: another thread may be reading it.
    """
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        old = weight.data
        storage = old.untyped_storage()
        weight.data = old.new_empty(0).set_(
            storage.clone(), old.storage_offset(), old.shape, old.stride()
        )
    # The file's other tensors keep the mapping, and with it these pages.
    _release(storage.data_ptr(), storage.nbytes())
    return old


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
