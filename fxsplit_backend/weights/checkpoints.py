"""Weights that are mapped from a checkpoint, as those of `from_pretrained` are."""

import contextlib
import ctypes
import mmap
import os

import numpy as np
import torch

#: The bits of a page in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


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
    """On Linux, unmap a file's pages, unless one was written: a reader would see the file's."""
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
