"""Weights that every compiled model in the process reads from one place.

OpenVINO packs each constant anew for each compiled model, and Dynamo makes several graphs of one
model. So a large weight becomes a `shared` value: an input of the model, bound once, to memory that
we have packed ourselves. The cache keeps that memory apart from the compiled models.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fxsplit_backend.cache import Cache, key_of
from fxsplit_backend.targets.ir.entry import code_version
from fxsplit_backend.targets.ir.memory import digest
from fxsplit_backend.targets.ir.program import Program
from fxsplit_backend.targets.ir.value import FLOAT, Value, array_of

#: Writes its first argument, a weight, into its second. A module has one, whose name it goes by.
Pack = Callable[[np.ndarray, np.ndarray], None]

#: A weight of fewer elements stays a constant.
LARGE = 1 << 16
_ITEM, _CACHE_LINE = 4, 64

_packed: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
_lock = threading.Lock()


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


def fill(program: Program, cache: Cache | None) -> None:
    """Give each shared value its `array`: the one in use for an equal weight, or a new one."""
    keys = {value: _key(value) for value in program.shared() if "pack" in value.attrs}
    with _lock:
        arrays = {key: array for key in keys.values() if (array := _packed.get(key)) is not None}
        missing = {key: value for value, key in keys.items() if key not in arrays}
        if missing:
            fresh = _load_or_pack({key: missing[key] for key in sorted(missing)}, cache)
            arrays |= fresh
            _packed.update(fresh)
    for value, key in keys.items():
        value.attrs = {"array": arrays[key]}


def _key(value: Value) -> str:
    """By contents, which an address would not follow through a write or a copy."""
    return repr((value.attrs["pack"].__module__, value.shape, digest(value.attrs["weight"])))


def _load_or_pack(values: dict[str, Value], cache: Cache | None) -> dict[str, np.ndarray]:
    """In one block, which is one entry of the cache. Processes that map it share its memory."""
    shapes: list[Any] = [value.shape for value in values.values()]
    starts = [0, *itertools.accumulate(math.prod(shape) * _ITEM for shape in shapes)]
    name = key_of(["packed weights", code_version(), *values])
    cache = cache if cache is not None and starts[-1] < cache.max_bytes else None
    stored = None if cache is None else cache.get(name)
    block = _aligned(starts[-1]) if stored is None else stored
    arrays = [np.ndarray(s, np.float32, block, at) for s, at in zip(shapes, starts, strict=False)]
    if stored is None:
        for value, array in zip(values.values(), arrays, strict=True):
            value.attrs["pack"](value.attrs["weight"], array)
        if cache is not None:
            cache.put(name, lambda path: path.write_bytes(block.data))
    return dict(zip(values, arrays, strict=True))


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]
