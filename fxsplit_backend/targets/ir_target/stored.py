"""A compiled program as data, from which its function is made again with nothing translated."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxsplit_backend import _torch
from fxsplit_backend.ir.memory import dense_view
from fxsplit_backend.ir.program import Port, Program
from fxsplit_backend.ir.value import Value
from fxsplit_backend.targets.ir_target.cache_entry import Compiled, Entry


@dataclass(frozen=True, kw_only=True)
class SavedEntry(Entry):
    """Loads the export in a saved file, in the place of an entry of the cache."""

    export: np.ndarray

    def load_or_make(
        self,
        program: Program,
        engine: Any,
        load: Callable[[np.ndarray], Compiled],
        make: Callable[[Path | None], Compiled],
    ) -> Compiled:
        return load(self.export)


@dataclass(frozen=True)
class StoredProgram:
    """`outline` computes nothing. Its results are the program's inputs and shared weights."""

    outline: Program
    ports: list[Port]
    export: np.ndarray
    copies_weights: bool

    def program(self, weights: Mapping[str, torch.Tensor]) -> Program:
        def bound(value: Value) -> Value:
            if "name" not in value.attrs:
                return value
            shape: Any = value.shape
            start, weight = value.attrs.get("start", 0), weights[value.attrs["name"]]
            array = dense_view(weight, [start + math.prod(shape)])[start:].reshape(shape)
            return _like(value, **value.attrs, array=array)

        results = list(map(bound, self.outline.results))
        return dataclasses.replace(self.outline, results=results, weights=[*weights.values()])


def outline_of(program: Program, weights: Mapping[str, torch.Tensor]) -> Program:
    """The program's inputs and shared weights, without its operations and constants.

    A weight that is read in place, or a block of one, goes by its name among `weights`.
    """
    spans = [
        (name, _torch.address(w), w.nbytes) for name, w in weights.items() if _torch.is_dense(w)
    ]
    ends = [_like(value, **value.attrs) for value, _ in program.inputs()]
    for value in program.shared():
        array, stored = value.attrs["array"], value.attrs.get("stored")
        at = array.ctypes.data
        named = (
            {"name": name, "start": (at - address) // array.itemsize, "stored": stored}
            for name, address, size in spans
            if address <= at <= address + size - array.nbytes
        )
        ends.append(_like(value, **next(named, value.attrs)))
    return dataclasses.replace(program, results=ends, weights=[], padding=None)


def _like(value: Value, **attrs: Any) -> Value:
    return Value(value.op, (), value.kind, value.shape if value.op == "shared" else (), **attrs)
