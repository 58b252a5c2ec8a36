"""Remembers where in the cache an array's bytes lie, so that a kept graph can refer to them."""

import weakref
from typing import NamedTuple

import numpy as np


class Place(NamedTuple):
    """`key` is that of an entry of the cache."""

    key: str
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def array_in(self, entry: np.ndarray) -> np.ndarray:
        size = np.dtype(self.dtype).itemsize * int(np.prod(self.shape))
        return entry[self.offset : self.offset + size].view(self.dtype).reshape(self.shape)


_places: dict[int, Place] = {}


def note_place(array: np.ndarray, key: str, offset: int = 0) -> np.ndarray:
    """Returns the array."""
    _places[id(array)] = Place(key, offset, array.dtype.str, array.shape)
    weakref.finalize(array, _places.pop, id(array), None).atexit = False
    return array


def place_of(array: np.ndarray) -> Place | None:
    return _places.get(id(array))
