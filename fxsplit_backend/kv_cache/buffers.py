"""KV caches as views of buffers with spare room, so that a token is appended with no copy.

A buffer is written only beyond the end of every view of it, and only by the call that has taken its
`_Room`. Any other cache, such as one that was copied, cropped or reordered, moves to a new buffer.
Each step's caches have storages of their own, which share the buffers until they are written. So a
cache that was kept and one that went on from it never see each other's writes. A torch that cannot
share storages that way has every step move its caches.

A model has dozens of caches, so they are tested, moved and extended together.
"""

import math
import operator
import threading
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fxsplit_backend._torch import cells, memory, sharing
from fxsplit_backend._torch.threads import on_one_thread
from fxsplit_backend.errors import Declined, Unsuited
from fxsplit_backend.ir.memory import dense_view, trim_heap
from fxsplit_backend.ir.program import Caches

#: An attribute of a buffer's storage.
_ROOM = "fxsplit_room"
#: The engine reads the room too, and each new capacity costs a copy and new kernels.
_LEAST_ROOM, _SHARE_OF_ROOM, _STEP = 32, 8, 64
#: The holes that outgrown buffers leave in the heap fit no later ones. From so many bytes on, they
#: are given back to the system.
_WORTH_TRIMMING = 1 << 24

_dtype, _room_of, _buffer_of = map(operator.attrgetter, ("dtype", _ROOM, sharing.BUFFER))


class _Room:
    """Of a group's buffers. `arrays` has each whole one, and from `stop` on they hold zeros."""

    def __init__(self, buffers: Sequence[Tensor], stop: int) -> None:
        self.arrays = [dense_view(buffer, buffer.shape) for buffer in buffers]
        self.stop, self.taken = stop, threading.Lock()
        self._addresses = list(map(memory.address, buffers))
        self._strides = list(map(Tensor.stride, buffers))
        self._dtype = buffers[0].dtype
        self._batch, _, self.capacity, _ = buffers[0].shape
        #: The heads and the features of each.
        self._rows = [array.shape[1::2] for array in self.arrays]
        self._latest_shapes: list[tuple[int, ...]] = []
        self._find_cells()

    def _find_cells(self) -> None:
        """Where each cell of all caches' position 0 is, and how far on that of the next one."""
        heads, widths = np.array(self._rows).T
        row_bytes = widths * self._dtype.itemsize
        size = math.gcd(cells.LARGEST, *row_bytes.tolist(), *self._addresses)
        counts = heads * row_bytes // size
        cache = np.arange(len(counts)).repeat(counts)
        self._cell, self._cells_in_a_row = np.dtype(f"V{size}"), (row_bytes // size)[cache]
        in_cache = np.arange(len(cache)) - (counts.cumsum() - counts)[cache]
        head, in_row = np.divmod(in_cache, self._cells_in_a_row)
        row = (np.arange(self._batch)[:, None] * heads[cache] + head) * self.capacity
        self._cells = cells.at(self._addresses, size)[cache] + row * self._cells_in_a_row + in_row

    def is_full(self) -> bool:
        return self.stop == self.capacity

    def follows(self, caches: Sequence[Tensor]) -> bool:
        """Whether they all end where it starts."""
        length, addresses = caches[0].shape[2], self._addresses
        if length != self.stop:  # A window has moved on.
            pairs = zip(addresses, self._offsets(length), strict=True)
            addresses = [start + offset * self._dtype.itemsize for start, offset in pairs]
        return (
            list(map(memory.address, caches)) == addresses
            and list(map(Tensor.size, caches)) == self._shapes(length)
            and list(map(Tensor.stride, caches)) == self._strides
            and set(map(_dtype, caches)) == {self._dtype}
            and not any(map(Tensor.is_neg, caches))
        )

    def append(self, rows: Tensor) -> None:
        """`rows` has the new position of all caches, side by side."""
        rows = rows.to(self._dtype)
        places = self._cells + self.stop * self._cells_in_a_row
        cells.write(places, dense_view(rows, rows.shape).view(self._cell))
        self.stop += 1

    def caches(self, storages: Sequence[UntypedStorage], length: int) -> list[Tensor]:
        """The latest positions, as tensors on these storages of its buffers."""
        offsets, shapes = self._offsets(length), self._shapes(length)
        return memory.tensors_on(storages, self._dtype, offsets, shapes, self._strides)

    def _offsets(self, length: int) -> list[int]:
        skipped = self.stop - length
        return [skipped * width for _, width in self._rows] if skipped else [0] * len(self._rows)

    def _shapes(self, length: int) -> list[tuple[int, ...]]:
        """A step is given the shapes that the one before made."""
        if not self._latest_shapes or self._latest_shapes[0][2] != length:
            batch = self._batch
            self._latest_shapes = [(batch, heads, length, width) for heads, width in self._rows]
        return self._latest_shapes


def have_room(tensors: Sequence[Tensor]) -> bool:
    """Whether all are caches that a step has extended."""
    mark = sharing.BUFFER if sharing.is_available() else _ROOM
    return all(map(hasattr, map(Tensor.untyped_storage, tensors), repeat(mark)))


class CacheAppend:
    """One call's use of a group of caches. It puts the engine's own arguments into `args`."""

    def __init__(self, group: Caches, args: list[Any]) -> None:
        caches = [args[position] for position in group.arguments]
        room, storages = _taken(caches) or on_one_thread(_moved, caches)
        self._storages: list[UntypedStorage] = storages
        self._group, self._room, self._length = group, room, caches[0].shape[2]
        for position, array in zip(group.arguments, room.arrays, strict=True):
            args[position] = array
        first = self._length - room.stop
        places = np.arange(first, first + room.capacity)
        places[room.stop + 1 :] = -1
        args += [self._length, places]

    def finish(self, results: list[Any]) -> None:
        """The engine's first result has each cache's new position. The caches take its place."""
        room = self._room
        room.append(results.pop(0))
        longer = room.caches(self._storages, self._length + 1)
        for index, cache in zip(self._group.results, longer, strict=True):
            results.insert(index, cache)
        if room.is_full() and sum(array.nbytes for array in room.arrays) > _WORTH_TRIMMING:
            trim_heap()
        room.taken.release()


def _taken(caches: Sequence[Tensor]) -> tuple[_Room, list[UntypedStorage]] | None:
    """Their room and the storages of their extensions, if they can be appended to in place."""
    storages = list(map(Tensor.untyped_storage, caches))
    try:
        buffers = list(map(_buffer_of, storages))
    except AttributeError:
        return None
    room, *others = set(map(_room_of, buffers))
    if others or not room.taken.acquire(blocking=False):
        return None
    if room.is_full() or not room.follows(caches):
        return None
    shared = sharing.share(buffers)  # First, so that a write from now on finds them shared.
    return (room, shared) if sharing.will_separate(caches, storages) else None


def _moved(caches: Sequence[Tensor]) -> tuple[_Room, list[UntypedStorage]]:
    """The same for copies of the caches in new buffers."""
    if len({cache.shape[::2] for cache in caches}) > 1:
        raise Unsuited("its KV caches have come to differ in length")
    for cache in caches:
        if not cache.is_cpu or not cache.numel():
            raise Declined("an input has no elements" if cache.is_cpu else "an input has no data")
    (batch, _, length, _), dtype = caches[0].shape, caches[0].dtype
    capacity = -(-(length + max(_LEAST_ROOM, length // _SHARE_OF_ROOM)) // _STEP) * _STEP
    shapes = [(batch, cache.shape[1], capacity, cache.shape[3]) for cache in caches]
    buffers = [torch.empty(shape, dtype=dtype, device="cpu") for shape in shapes]
    room = _Room(buffers, length)
    room.taken.acquire()
    for cache, buffer, array in zip(caches, buffers, room.arrays, strict=True):
        array[:, :, length:] = 0
        buffer[:, :, :length].copy_(cache)
        setattr(buffer.untyped_storage(), _ROOM, room)
    storages = list(map(Tensor.untyped_storage, buffers))
    return room, sharing.share(storages) if sharing.is_available() else storages
