"""A range around each piece, on the timelines of NVTX tools and of torch.profiler."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fxsplit_backend._torch.profiler import is_recording
from fxsplit_backend.graph.origin import modules_of
from fxsplit_backend.plan import Piece
from fxsplit_backend.profiling import markers
from fxsplit_backend.profiling.timeline import nvtx_domain, profiler_range
from fxsplit_backend.runtime.events import GraphNotes, Listener, Span
from fxsplit_backend.runtime.steps import Step

DOMAIN = "fxsplit"

_LONGEST_LIST = 400


class PieceRanges(Listener):
    """Names each range after the piece, its target and its modules. One serves one graph."""

    def __init__(self) -> None:
        self._domain = nvtx_domain(DOMAIN)
        self._names: dict[str, _RangeName] = {}

    def is_listening(self) -> bool:
        return self._domain is not None or is_recording()

    def piece_runs(self, graph: GraphNotes, step: Step, args: Sequence[Any]) -> Span:
        return (
            self._range(step.piece)
            if self.is_listening()
            else super().piece_runs(graph, step, args)
        )

    @contextlib.contextmanager
    def _range(self, piece: Piece) -> Iterator[None]:
        name = self._names.get(piece.name)
        if name is None or name.piece is not piece:
            name = self._names[piece.name] = _RangeName(piece)
        message = name.current()
        if self._domain is not None:
            self._domain.push_range(message=message)
        try:
            with profiler_range(message):
                yield
        finally:
            if self._domain is not None:
                self._domain.pop_range()


def piece_title(piece: Piece) -> str:
    """How the name of a piece's range begins."""
    return f"{piece.name} [{'host' if piece.target is None else piece.target.name}]"


class _RangeName:
    """Calls modules what `mark_layers` calls them, which can change after compiling."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self._known: tuple[list[str | None], str] | None = None

    @functools.cached_property
    def _modules(self) -> dict[str, int | None]:
        """The path and `id` of each module whose own code the piece runs."""
        modules = {}
        for node in self.piece.nodes:
            if around := modules_of(node):
                key = next(reversed(node.meta.get("nn_module_stack") or [""])).partition("@")[0]
                modules[around[-1][0]] = int(key) if key.isdecimal() else None
        return modules

    def current(self) -> str:
        marks = [markers.names.get(key or 0) for key in self._modules.values()]
        known = self._known
        if known is None or known[0] != marks:
            paths = [mark or path for mark, path in zip(marks, self._modules, strict=True)]
            known = self._known = marks, f"{piece_title(self.piece)} {_listed(paths)}".rstrip()
        return known[1]


def _listed(paths: Iterable[str]) -> str:
    """The innermost modules, or their ancestors as far up as it takes to make the list short."""
    parts = [path.split(".") for path in paths if path]
    innermost: list[str] = []
    for depth in range(max(map(len, parts), default=0), 0, -1):
        shorter = _innermost([path[:depth] for path in parts])
        if innermost and len(shorter) == 1:  # A common ancestor says less than a cut list.
            break
        innermost = shorter
        if len(text := ", ".join(innermost)) <= _LONGEST_LIST:
            return text
    if len(innermost) > 2:
        return f"{innermost[0]} ... {innermost[-1]} ({len(innermost)} modules)"
    return ", ".join(innermost)


def _innermost(paths: Sequence[list[str]]) -> list[str]:
    ancestors = {".".join(path[:end]) for path in paths for end in range(len(path))}
    return [path for path in dict.fromkeys(map(".".join, paths)) if path not in ancestors]
