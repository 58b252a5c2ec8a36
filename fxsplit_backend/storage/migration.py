"""Reads what an earlier fxsplit pickled, with none of its classes.

Each class or function that a pickle names becomes an inert stand-in, which keeps what it is given.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fxsplit_backend._torch import pickling
from fxsplit_backend._torch.dynamo import Convention
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.ir.quantization.recipes import Ranges, Recipe
from fxsplit_backend.ir.quantization.survey import Option
from fxsplit_backend.options import Options
from fxsplit_backend.precision.calibration import Calibration
from fxsplit_backend.precision.graph_calibration import (
    GraphCalibration,
    LayerCalibration,
    Shape,
    Site,
    by_place,
    places_of,
)

_NUMPY = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
}
#: The default `tolerance` of each precision in format 1.
_TOLERANCES = {"int8": 0.1, "int4": 0.3}


class Inert:
    """`args` are what it was made of, and `state` has its attributes."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_kwargs: Any) -> "Inert":
        made = super().__new__(cls)
        made.args = args
        return made

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_items: Any) -> None:
        pass

    append = extend = add = __setitem__ = _ignore


def _inert_class(module: str, name: str) -> type:
    return type(name, (Inert,), {"__module__": module})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_safe = (module, name) in _NUMPY
        return super().find_class(module, name) if is_safe else _inert_class(module, name)

    def persistent_load(self, key: Any) -> Any:
        return key


def _loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _GraphUnpickler(_Unpickler):
    """Makes torch's objects for real, so it needs the torch and the Python that wrote them."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("fxsplit_backend.") and module != pickling.__name__:
            return _inert_class(module, name)
        return pickle.Unpickler.find_class(self, module, name)


def captured_in(graph: bytes, options: Options) -> tuple[CapturedGraph, Any]:
    """The ATen graph alone, and any calibration that format 2 keeps with it, as JSON."""
    with without_modes(), torch.inference_mode(False):
        stored = _GraphUnpickler(io.BytesIO(graph)).load()[0].state
    then = stored["notes"].state["captured"].state
    convention = Convention(**then["convention"].state)
    _, calibration = stored.get("calibration") or (None, None)
    return CapturedGraph(then["graph"], then["kind"], options, None, convention), calibration


def traces_in(body: bytes) -> Iterator[tuple[str, bytes | None]]:
    """Of a saved model of format 1: the name of each traced or skipped frame, and its graph."""
    traces, skipped = _loads(body)
    for (name, _), data in traces:
        yield name, _loads(data).state["graph"]
    for name, _ in skipped:
        yield name, None


def calibration_in(
    graph: bytes, options: Mapping[str, Any], unshelve: Callable[[Any], np.ndarray] = np.asarray
) -> GraphCalibration | None:
    """Of a graph in format 1. `options` are those that it was saved with, as JSON."""
    stored = _loads(graph)[0].state
    pieces = [_calibration(c.state, unshelve) for c in stored["calibrations"].values() if c]
    rows = [row.args for row in stored["notes"].state["captured"].state["graph"].args[0]]
    shapes = {name: _shape(meta.get("val")) for _, _, _, name, meta in rows}
    sites, inputs = [], []
    for op, target, (args, _), name, meta in rows:
        if op == "placeholder" and _is(meta.get("val"), "_fake") and "fxsplit_weight" not in meta:
            inputs.append(str(shapes[name]))
        elif op == "call_function" and _is(target, "_operator"):
            path, _ = [("", None), *meta.get("nn_module_stack", {}).values()][-1]
            given = [shapes[arg.state["name"]] if _is(arg, "_Earlier") else [] for arg in args]
            sites.append(Site(name, target.args[0], path, given))
    places, layers = places_of(sites), dict[str, LayerCalibration]()
    for piece in pieces:
        layers |= by_place(piece, places, options.get("tolerance", _TOLERANCES[piece.precision]))
    return GraphCalibration(pieces[0].precision, sorted(inputs), layers) if layers else None


def _is(thing: Any, name: str) -> bool:
    return isinstance(thing, Inert) and type(thing).__name__ == name


def _shape(value: Any) -> Shape:
    """A fake tensor's terms are its sizes, its strides and its offset."""
    terms = value.args[3] if _is(value, "_fake") else ()
    return [term if isinstance(term, int) else None for term in terms[: len(terms) // 2]]


def _calibration(fields: Mapping[str, Any], unshelve: Callable[[Any], np.ndarray]) -> Calibration:
    def option(stored: Inert) -> Option:
        state = stored.state
        return Option(
            Recipe(**state["recipe"].state), float(state["noise"]), float(state["saving"])
        )

    def ranges(stored: Inert) -> Ranges:
        rows = (stored.state[name] for name in ("low", "high", "mean", "square"))
        return Ranges(*(unshelve(row[1]) if isinstance(row, tuple) else row for row in rows))

    return Calibration(
        fields["precision"],
        fields["tolerance"],
        fields["calls"],
        {name: ranges(each) for name, each in fields["ranges"].items()},
        {name: list(map(option, each)) for name, each in fields["options"].items()},
        {name: option(each) for name, each in fields["chosen"].items()},
    )
