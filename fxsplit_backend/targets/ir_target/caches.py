"""KV caches as views of buffers with spare room, so that a token is appended with no copy.

A buffer is written only beyond the end of every view of it, and only by the call that has taken its
`_Room`. Any other cache, such as one that was copied, cropped or reordered, moves to a new buffer.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxsplit_backend._torch import memory
from fxsplit_backend._torch.state import on_one_thread
from fxsplit_backend.errors import Declined, Unsuited
from fxsplit_backend.ir.memory import dense_view
from fxsplit_backend.ir.program import Caches

#: An attribute of a buffer's storage.
_ROOM = "fxsplit_room"
#: The engine reads the room too, and each new capacity costs a copy and new kernels.
_LEAST_ROOM, _SHARE_OF_ROOM, _STEP = 32, 8, 64


@dataclass(slots=True)
class _Room:
    """`array` is the whole buffer. From `stop` on, its places hold zeros."""

    array: np.ndarray
    address: int
    strides: tuple[int, ...]
    stop: int


def has_room(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _ROOM)


class Step:
    """One call's use of a group of caches. It puts the engine's own arguments into `args`."""

    def __init__(self, group: Caches, args: list[Any]) -> None:
        self._group = group
        self._caches = caches = [args[position] for position in group.arguments]
        if len({cache.shape[::2] for cache in caches}) > 1:
            raise Unsuited("its KV caches have come to differ in length")
        rooms: list[Any] = [_taken(cache) for cache in caches]
        if (
            None in rooms
            or len({(room.stop, room.strides[1] // room.strides[2]) for room in rooms}) > 1
        ):
            self._caches, rooms = map(list, zip(*map(_moved, caches), strict=True))
        self._rooms: list[_Room] = rooms
        for position, room in zip(group.arguments, rooms, strict=True):
            args[position] = room.array
        length, stop, capacity = caches[0].shape[2], rooms[0].stop, rooms[0].array.shape[2]
        places = np.arange(length - stop, length - stop + capacity)
        places[stop + 1 :] = -1
        args += [length, places]

    def finish(self, results: list[Any]) -> None:
        """The engine's first result has each cache's new position. The caches take its place."""
        new, start = results.pop(0).to(self._caches[0].dtype), 0
        rows = dense_view(new, new.shape)
        for index, cache, room in zip(self._group.results, self._caches, self._rooms, strict=True):
            batch, heads, length, width = cache.shape
            end = start + heads * width
            room.array[:, :, room.stop] = rows[:, start:end].reshape(batch, heads, width)
            start, room.stop = end, room.stop + 1
            longer = cache.as_strided((batch, heads, length + 1, width), room.strides).detach()
            setattr(longer.untyped_storage(), _ROOM, room)
            results.insert(index, longer)


def _taken(cache: Tensor) -> _Room | None:
    """Its room, if the cache reaches that, and no other tensor would see what is done to it."""
    room: _Room | None = vars(cache.untyped_storage()).pop(_ROOM, None)
    if room is None or cache.stride() != room.strides or memory.storage_holders(cache):
        return None
    batch, heads, length, width = cache.shape
    start, array = room.stop - length, room.array
    fits = array.shape[:2] == (batch, heads) and array.shape[3] == width and not cache.is_neg()
    reaches = memory.address(cache) == room.address + start * array.strides[2]
    is_its_type = cache.element_size() == array.itemsize
    return room if fits and reaches and is_its_type and room.stop < array.shape[2] else None


def _moved(cache: Tensor) -> tuple[Tensor, _Room]:
    if not cache.is_cpu or not cache.numel():
        raise Declined("an input has no elements" if cache.is_cpu else "an input has no data")
    batch, heads, length, width = cache.shape
    capacity = -(-(length + max(_LEAST_ROOM, length // _SHARE_OF_ROOM)) // _STEP) * _STEP
    buffer = torch.empty(batch, heads, capacity, width, dtype=cache.dtype, device="cpu")
    array = dense_view(buffer, buffer.shape)
    array[:, :, length:] = 0
    moved = on_one_thread(functools.partial(Tensor.copy_, buffer[:, :, :length]), cache)
    return moved, _Room(array, memory.address(buffer), buffer.stride(), length)
