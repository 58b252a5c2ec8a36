"""Fused cuDNN graphs.

`match` finds patterns (`heads`, `composites`, `tails`), `translate` turns one into the plain data
of `graph`, and `fuse` puts its calls into a piece. Only `frontend` and `device` need cuDNN.
"""

import functools
import importlib.metadata
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from fxsplit_backend.errors import Declined, FxsplitError, nearest, warn
from fxsplit_backend.graph.values import value_of
from fxsplit_backend.target import Abilities, Region
from fxsplit_backend.targets.cudnn import device, frontend
from fxsplit_backend.targets.cudnn.fuse import as_traced, fuse
from fxsplit_backend.targets.cudnn.graph import Dtypes
from fxsplit_backend.targets.cudnn.match import refusals
from fxsplit_backend.targets.cudnn.pattern import Pattern, Unfit
from fxsplit_backend.targets.cudnn.tails import DTYPES
from fxsplit_backend.targets.gpu import GpuTarget, at_least_one, data_dependent, off_gpu

_HEURISTICS = ("A", "B", "FALLBACK")

#: A graph is matched once for all its nodes. The values name nodes, and so do not keep it alive.
_refusals: weakref.WeakKeyDictionary[Graph, dict[Any, dict[str, str]]] = weakref.WeakKeyDictionary()


class CuDNN(GpuTarget):
    """Runs each convolution, matrix product, norm or attention, with its tail, as one cuDNN graph.

    `io_dtype` is what a graph reads and writes; by default, the model's own dtype. `heuristics`
    are cuDNN's ways to choose an engine, in order. A pattern gets plans for at most `max_shapes`
    shapes, and the host serves any others.
    """

    name = "cudnn"

    def __init__(
        self,
        *,
        io_dtype: torch.dtype | None = None,
        intermediate_dtype: torch.dtype = torch.float32,
        compute_dtype: torch.dtype = torch.float32,
        heuristics: str | Sequence[str] = ("A", "FALLBACK"),
        max_shapes: int = 64,
    ) -> None:
        self._dtypes = Dtypes(
            None if io_dtype is None else _dtype("io_dtype", io_dtype),
            _dtype("intermediate_dtype", intermediate_dtype),
            _dtype("compute_dtype", compute_dtype),
        )
        self._heuristics = _heuristics(heuristics)
        self._max_shapes = at_least_one("max_shapes", max_shapes)

    @property
    def abilities(self) -> Abilities:
        return replace(
            super().abilities,
            borrows_weights=type(self).lower is CuDNN.lower,  # A subclass's own may edit them.
            computes_on_host_device=True,
            builds_in_background=False,
        )

    def refusal(self, node: Node) -> str | None:
        known = _refusals.setdefault(node.graph, {})
        key = self._dtypes, self._heuristics, len(node.graph.nodes)
        if key not in known:
            known[key] = refusals(node.graph, self._dtypes.io, self._declines)
        return off_gpu(node) or data_dependent(node) or known[key].get(node.name)

    def _declines(self, pattern: Pattern) -> str | None:
        """With a GPU, cuDNN is asked now, so that the next target can have what it declines."""
        for node in pattern.nodes:
            if reason := off_gpu(node) or data_dependent(node):
                return reason
        result = value_of(pattern.result)
        if result.is_cuda and torch.cuda.is_available():
            try:
                device.build(as_traced(pattern, self._dtypes), result.device, self._heuristics)
            except Unfit as unfit:
                return str(unfit)
            except Exception as error:
                reason = f"cuDNN failed ({type(error).__name__}: {' '.join(str(error).split())})"
                warn(f"{reason}, so what it was asked about goes to the next target.")
                return reason
        return None

    def lower(self, region: Region) -> Callable[..., Any]:
        self.check_machine()
        build = functools.partial(device.build, heuristics=self._heuristics)
        run: Callable[..., Any] = fuse(region.module, self._dtypes, build, self._max_shapes).forward
        try:
            run(*region.example_inputs)
        except Declined as declined:  # For the first shape it is a refusal, not one call's loss.
            raise FxsplitError(str(declined)) from None
        return run

    def check_machine(self) -> None:
        super().check_machine()
        frontend.load()

    def describe(self) -> str:
        try:
            library = f"cuDNN frontend {importlib.metadata.version('nvidia-cudnn-frontend')}"
        except importlib.metadata.PackageNotFoundError:
            library = f"to run it, {frontend.INSTALL}"
        return f"{super().describe()}; {library}"


def _dtype(name: str, value: Any) -> torch.dtype:
    if not isinstance(value, torch.dtype) or value not in DTYPES:
        raise ValueError(f"{name} must be one of {', '.join(map(str, DTYPES))}, not {value!r}")
    return value


def _heuristics(given: Any) -> tuple[str, ...]:
    """Each is a name, or a member of the frontend's `heur_mode`."""
    items = given if isinstance(given, list | tuple) else [given]
    names = tuple(str(getattr(item, "name", item)).upper() for item in items)
    for name in names or ("",):
        if name not in _HEURISTICS:
            raise ValueError(
                f"heuristics must list some of {', '.join(_HEURISTICS)}, not {given!r}."
                f"{nearest(name, _HEURISTICS)}"
            )
    return names
