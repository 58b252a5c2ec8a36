"""Reads or writes many scattered places in the process's memory with one call of NumPy.

Memory is seen as an array of aligned cells of one size. The caller keeps those cells alive.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

#: A cell's size in bytes divides this.
LARGEST = 64


def at(addresses: Any, size: int) -> np.ndarray:
    """The indices of the cells of that size which hold these addresses."""
    return (np.asarray(addresses, np.intp) - LARGEST) // size


def read(indices: np.ndarray, size: int) -> np.ndarray:
    return _memory(size).take(indices)


def write(indices: np.ndarray, values: np.ndarray) -> None:
    """The cells have the size of the values' elements."""
    _memory(values.itemsize)[indices] = values.view(f"V{values.itemsize}")


@functools.cache
def _memory(size: int) -> np.ndarray:
    """Printing this array would crash, so no variable holds it for a debugger to show."""
    everything: Any = (ctypes.c_char * (sys.maxsize + 1 - 2 * LARGEST)).from_address(LARGEST)
    return np.frombuffer(everything, f"V{size}")
