"""A compiled graph as bytes, and how much of it still holds in another process."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxsplit_backend._torch import pickling
from fxsplit_backend.assembly import assemble
from fxsplit_backend.errors import warn
from fxsplit_backend.files.cache import key_of
from fxsplit_backend.ir.definitions import attach_definitions
from fxsplit_backend.options import Options
from fxsplit_backend.precision.graph_calibration import GraphCalibration
from fxsplit_backend.runtime.graph import CompiledGraph, StoredGraph
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import target_named

#: Keeps an array outside the bytes, and returns the key for it.
Shelve = Callable[[np.ndarray], Any]


class Valid(enum.IntEnum):
    """Each includes those before it."""

    OPTIONS = enum.auto()
    TRACES = enum.auto()
    PLANS = enum.auto()
    ENGINES = enum.auto()


ENGINES = ("openvino", "onnxruntime")
#: What is left after a change of each part of `surroundings`.
_LEFT = {
    **dict.fromkeys(("fxsplit", "torch", "Python"), Valid.OPTIONS),
    **dict.fromkeys(ENGINES, Valid.TRACES),
    "the CPU": Valid.PLANS,
}


def surroundings(engines: set[str]) -> dict[str, str]:
    """`engines` are the names of the targets in use."""
    found = {"fxsplit": _sources(), "torch": torch.__version__, "the CPU": key_of([])[:12]}
    found["Python"] = ".".join(platform.python_version_tuple()[:2])
    for name in sorted(engines.intersection(ENGINES)):
        installed = importlib.metadata.distributions(name=name)
        found[name] = next((distribution.version for distribution in installed), "another build")
    return found


def still_valid(then: Mapping[str, str]) -> tuple[Valid, list[str]]:
    """From earlier `surroundings`. The list names what has changed."""
    now = surroundings(set(then))
    changed = [name for name in {**then, **now} if then.get(name) != now.get(name)]
    left = (_LEFT.get(name, Valid.OPTIONS) for name in changed)
    return min(left, default=Valid.ENGINES), changed


@functools.cache
def _sources() -> str:
    """Pickles follow the code more closely than a version number does."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def dump_graph(graph: CompiledGraph, shelve: Shelve | None = None) -> bytes:
    """Waits for what is being built, so that the file has it."""
    WORKER.join()
    return dump_stored(graph, graph.store(), shelve)


def dump_stored(graph: CompiledGraph, stored: StoredGraph, shelve: Shelve | None) -> bytes:
    """`stored` is all or part of `graph.store()`."""
    listed = graph.captured.options.targets

    def outside(thing: Any) -> Any:
        if isinstance(thing, Target):
            places = [i for i, target in enumerate(listed) if target is thing]
            return "target", places[0] if places else thing.name
        if isinstance(thing, GraphCalibration):  # It outlasts the engines, and the classes.
            return "calibration", thing.to_json(lambda array: array.astype("<f8").tobytes())
        if type(thing) in (np.ndarray, np.memmap) and shelve is not None:
            return "array", shelve(thing)
        return ("options", None) if isinstance(thing, Options) else None

    attach_definitions(graph.captured.graph.graph)
    return pickling.dumps((stored, list(graph.targets)), outside)


def calibration_from(stored: Mapping[str, Any]) -> GraphCalibration:
    return GraphCalibration.from_json(
        stored, lambda rows: np.frombuffer(rows, "<f8").reshape(4, -1)
    )


def load_graph(
    data: bytes,
    options: Options,
    valid: Valid,
    unshelve: Callable[[Any], np.ndarray] | None = None,
    renamed: Mapping[str, str] | None = None,
) -> CompiledGraph:
    """`unshelve` is needed only for engines."""

    @functools.cache
    def target(key: int | str) -> Any:
        if valid < Valid.PLANS:
            return None
        return target_named(key) if isinstance(key, str) else options.targets[key]

    finders: dict[str, Any] = {"target": target, "options": lambda _: options}
    finders |= {"array": unshelve or _nothing, "calibration": calibration_from}
    try:
        stored, targets = pickling.loads(data, lambda key: finders[key[0]](key[1]), renamed)
    except ImportError as error:  # A warm-up may have chosen an engine that cannot start here.
        if options.targets != "auto" or valid < Valid.PLANS:
            raise
        graph = load_graph(data, options, Valid.TRACES, unshelve, renamed)
        warn(f"A saved graph is planned and compiled again, because {error}.")
        return graph
    if valid < Valid.PLANS:
        stored, targets = StoredGraph(stored.notes, calibration=stored.calibration), ()
    elif valid < Valid.ENGINES:
        stored = dataclasses.replace(stored, engines={})
    return assemble(stored.notes.captured, stored, targets)


def _nothing(_key: Any) -> None:
    pass
