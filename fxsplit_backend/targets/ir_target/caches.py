"""KV caches as views of buffers with spare room, so that a token is appended with no copy.

A buffer is written only beyond the end of every view of it, and only by the call that has taken its
`_Room`. Any other cache, such as one that was copied, cropped or reordered, moves to a new buffer.
A model has dozens of caches, so they are tested, moved and extended together.
"""

import operator
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxsplit_backend._torch import memory
from fxsplit_backend._torch.state import on_one_thread
from fxsplit_backend.errors import Declined, Unsuited
from fxsplit_backend.ir.memory import dense_view
from fxsplit_backend.ir.program import Caches
from fxsplit_backend.targets.ir_target.process import trim_heap

#: An attribute of a buffer's storage.
_ROOM = "fxsplit_room"
#: The engine reads the room too, and each new capacity costs a copy and new kernels.
_LEAST_ROOM, _SHARE_OF_ROOM, _STEP = 32, 8, 64
#: The holes that outgrown buffers leave in the heap fit no later ones. From so many bytes on, they
#: are given back to the system.
_WORTH_TRIMMING = 1 << 24

_dtype = operator.attrgetter("dtype")


@dataclass(slots=True, eq=False)
class _Room:
    """Of a group's buffers. `arrays` has each whole one, and from `stop` on they hold zeros.

    `rows` has the heads and the features of each.
    """

    arrays: list[np.ndarray]
    addresses: list[int]
    strides: list[tuple[int, ...]]
    rows: list[tuple[int, int]]
    dtype: torch.dtype
    stop: int
    taken: threading.Lock = field(default_factory=threading.Lock)

    def shapes(self, length: int) -> list[tuple[int, ...]]:
        batch = len(self.arrays[0])
        return [(batch, heads, length, width) for heads, width in self.rows]

    def is_full(self) -> bool:
        return bool(self.stop == self.arrays[0].shape[2])

    def follows(self, caches: Sequence[Tensor]) -> bool:
        """Whether they all end where it starts."""
        length, addresses = caches[0].shape[2], self.addresses
        if skipped := (self.stop - length) * self.dtype.itemsize:  # A window has moved on.
            pairs = zip(addresses, self.rows, strict=True)
            addresses = [start + skipped * width for start, (_, width) in pairs]
        return (
            list(map(memory.address, caches)) == addresses
            and list(map(Tensor.size, caches)) == self.shapes(length)
            and list(map(Tensor.stride, caches)) == self.strides
            and set(map(_dtype, caches)) == {self.dtype}
            and not any(map(Tensor.is_neg, caches))
        )


def has_room(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _ROOM)


class Step:
    """One call's use of a group of caches. It puts the engine's own arguments into `args`."""

    def __init__(self, group: Caches, args: list[Any]) -> None:
        self._group = group
        caches = [args[position] for position in group.arguments]
        if (room := _taken(caches)) is None:
            caches, room = on_one_thread(_moved, caches)
        self._caches, self._room = caches, room
        for position, array in zip(group.arguments, room.arrays, strict=True):
            args[position] = array
        length, capacity = caches[0].shape[2], room.arrays[0].shape[2]
        places = np.arange(length - room.stop, length - room.stop + capacity)
        places[room.stop + 1 :] = -1
        args += [length, places]

    def finish(self, results: list[Any]) -> None:
        """The engine's first result has each cache's new position. The caches take its place."""
        room, start = self._room, 0
        new = results.pop(0).to(room.dtype)
        joined, place = dense_view(new, new.shape), np.s_[:, :, room.stop]
        for array, (heads, width) in zip(room.arrays, room.rows, strict=True):
            end = start + heads * width
            array[place], start = joined[:, start:end].reshape(-1, heads, width), end
        shapes = room.shapes(self._caches[0].shape[2] + 1)
        longer = memory.restrided(self._caches, shapes, room.strides)
        for index, cache in zip(self._group.results, longer, strict=True):
            results.insert(index, cache)
        room.stop += 1
        if room.is_full() and sum(array.nbytes for array in room.arrays) > _WORTH_TRIMMING:
            trim_heap()
        room.taken.release()


def _taken(caches: Sequence[Tensor]) -> _Room | None:
    """Their room, if they reach that, and no other tensor would see what is done to it."""
    storages = list(map(Tensor.untyped_storage, caches))
    rooms: set[_Room | None] = {getattr(storage, _ROOM, None) for storage in storages}
    if (room := rooms.pop()) is None or rooms or not room.taken.acquire(blocking=False):
        return None
    return None if room.is_full() or not room.follows(caches) or memory.any_held(caches) else room


def _moved(caches: Sequence[Tensor]) -> tuple[list[Tensor], _Room]:
    """The caches in new buffers, and their room, which is taken."""
    if len({cache.shape[::2] for cache in caches}) > 1:
        raise Unsuited("its KV caches have come to differ in length")
    for cache in caches:
        if not cache.is_cpu or not cache.numel():
            raise Declined("an input has no elements" if cache.is_cpu else "an input has no data")
    (batch, _, length, _), dtype = caches[0].shape, caches[0].dtype
    capacity = -(-(length + max(_LEAST_ROOM, length // _SHARE_OF_ROOM)) // _STEP) * _STEP
    room, moved = _Room([], [], [], [], dtype, length), []
    room.taken.acquire()
    for cache in caches:
        _, heads, _, width = cache.shape
        buffer = torch.empty(batch, heads, capacity, width, dtype=dtype, device="cpu")
        setattr(buffer.untyped_storage(), _ROOM, room)
        room.arrays.append(array := dense_view(buffer, buffer.shape))
        room.addresses.append(memory.address(buffer))
        room.strides.append(buffer.stride())
        room.rows.append((heads, width))
        array[:, :, length:] = 0
        moved.append(buffer[:, :, :length].copy_(cache))
    return moved, room
