"""Weights that every compiled model in the process reads from one place.

OpenVINO packs each constant anew for each compiled model, and Dynamo makes several graphs of one
model. So a large weight becomes a `shared` value: an input of the model, bound once, to memory that
we have packed ourselves. The cache keeps that memory apart from the compiled models.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fxsplit_backend.files.cache import Cache, digest, key_of
from fxsplit_backend.files.places import note_place
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value, array_of
from fxsplit_backend.targets.ir_target.cache_entry import code_version

#: Writes its first argument, a weight, into its second. A module has one, whose name it goes by.
Pack = Callable[[np.ndarray, np.ndarray], None]

#: A weight of fewer elements stays a constant.
LARGE = 1 << 16
_ITEM, _CACHE_LINE = 4, 64

_packed: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def packed(weight: np.ndarray, pack: Pack, shape: Sequence[int]) -> Value:
    """It has no `array` until `fill` has run."""
    return Value("shared", (), FLOAT, shape, weight=weight, pack=pack)


def table_in_place(value: Value) -> Value | None:
    """An embedding table is read where PyTorch keeps it."""
    table = array_of(value.inputs[0]) if value.op == "take" and value.kind is FLOAT else None
    if table is None or table.size < LARGE or not table.flags.c_contiguous:
        return None
    source = Value("shared", (), FLOAT, table.shape, array=table)
    return Value("take", [source, value.inputs[1]], FLOAT, value.shape, **value.attrs)


def packed_size(program: Program) -> int:
    """The bytes that `fill` may have to pack."""
    shapes: list[Any] = [value.shape for value in program.shared() if "pack" in value.attrs]
    return _ITEM * sum(map(math.prod, shapes))


def fill(program: Program, cache: Cache | None) -> None:
    """Give each shared value its `array`: the one in use for an equal weight, or a new one."""
    keys = {value: _key(value) for value in program.shared() if "pack" in value.attrs}
    arrays = {key: array for key in keys.values() if (array := _packed.get(key)) is not None}
    if missing := {key: value for value, key in keys.items() if key not in arrays}:
        fresh = _load_or_pack({key: missing[key] for key in sorted(missing)}, cache)
        # Of two threads that have packed one weight at once, the first one's copy stays.
        arrays |= {key: _packed.setdefault(key, array) for key, array in fresh.items()}
    for value, key in keys.items():
        value.attrs = {"array": arrays[key]}


def _key(value: Value) -> str:
    """By contents, which an address would not follow through a write or a copy."""
    return repr((value.attrs["pack"].__module__, value.shape, digest(value.attrs["weight"])))


def _load_or_pack(values: dict[str, Value], cache: Cache | None) -> dict[str, np.ndarray]:
    """Together they are one entry of the cache. Processes that map it share its memory."""
    name = key_of(["packed weights", code_version(), *values])
    stored = None if cache is None else cache.get(name)
    arrays: dict[str, np.ndarray] = {}
    start = 0
    for key, value in values.items():
        shape: Any = value.shape
        if stored is None:  # Each on its own, so that a weight that stays keeps no other alive.
            arrays[key] = _aligned(shape)
            value.attrs["pack"](value.attrs["weight"], arrays[key])
            if _key(value) != key:  # It would be kept under the key of other contents.
                raise RuntimeError("a weight was written while it was being packed")
        else:
            arrays[key] = np.ndarray(shape, np.float32, stored, start)
        start += note_place(arrays[key], name, start).nbytes

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(array.data for array in arrays.values())

    if stored is None and cache is not None:
        cache.put(name, write)
    return arrays


def _aligned(shape: Sequence[int]) -> np.ndarray:
    memory = np.empty(_ITEM * math.prod(shape) + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, np.float32, memory, -memory.ctypes.data % _CACHE_LINE)
