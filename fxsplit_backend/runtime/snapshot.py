"""Keeps a weight's value without copying it, in a way that shows any later write.

A lazy clone shares the weight's memory. torch moves whichever side is written to a new address
first, whether the write comes from an operator, `.data`, NumPy or a fused optimizer. So while the
weight's address is the clone's, its value is the clone's.
"""

import bisect
import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from fxsplit_backend import _torch

_MADV_PAGEOUT = 21


class Unwatchable(Exception):
    """The weight can be written without torch knowing. The message says how."""


def snapshot(weight: torch.Tensor, in_checkpoint: Callable[[int], bool]) -> torch.Tensor:
    """A lazy clone of `weight`. Nobody may compute on it: hand out lazy clones of it instead."""
    if type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.layout != torch.strided:
        raise Unwatchable("it is not a plain dense tensor")
    if weight.device.type == "cpu" and weight.is_shared():
        raise Unwatchable("it is in shared memory, where another process may write it")
    # `.numpy()` leaves a storage unresizable, and its array keeps an alias alive.
    if not weight.untyped_storage().resizable() and _torch.has_aliases(weight):
        raise Unwatchable("another tensor or a NumPy array, such as a kept state_dict, aliases it")
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        try:
            return _torch.lazy_clone(weight.detach())
        except RuntimeError:  # torch does not own the memory.
            if not in_checkpoint(_torch.address(weight)):
                raise Unwatchable("its memory belongs to NumPy or another library") from None
        _move_off_checkpoint(weight)
        return _torch.lazy_clone(weight.detach())


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Like `torch.equal`, but a NaN equals itself and the two zeros differ."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(a.element_size())
    return bits is not None and torch.equal(a.detach().view(bits), b.view(bits))


def checkpoint_test() -> Callable[[int], bool]:
    """A test of whether an address is in a private mapping of a file, as loaded checkpoints are."""

    @functools.cache
    def mappings() -> list[tuple[int, bool]]:
        if sys.platform != "linux":
            return [(0, False)]
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        return [(int(r[0].split(b"-")[0], 16), r[1].endswith(b"p") and r[4] != b"0") for r in rows]

    return lambda address: mappings()[bisect.bisect(mappings(), (address, True)) - 1][1]


def _move_off_checkpoint(weight: torch.Tensor) -> None:
    mapped = weight.data
    weight.data = torch.empty_strided(mapped.shape, mapped.stride(), dtype=mapped.dtype).copy_(
        mapped
    )
    # Another thread may be reading the mapping, so it stays valid and only gives up its pages.
    weight.untyped_storage().fxsplit_checkpoint = mapped  # type: ignore[attr-defined]
    start = _torch.address(mapped) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(mapped.nbytes), _MADV_PAGEOUT)
