"""A range around each piece, on the timelines of NVTX tools and of torch.profiler."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fxsplit_backend._torch.profiler import is_recording
from fxsplit_backend.graph.origin import modules_of
from fxsplit_backend.plan import Piece
from fxsplit_backend.profiling import markers
from fxsplit_backend.profiling.timeline import nvtx_domain, profiler_range
from fxsplit_backend.runtime.events import Listener
from fxsplit_backend.runtime.steps import Step

DOMAIN = "fxsplit"

_LONGEST_LIST = 400

#: The path and `id` of each module whose own code a piece runs.
_Modules = dict[str, int | None]


class PieceRanges(Listener):
    """Names each range after the piece, its target and its modules. One serves one graph."""

    def __init__(self) -> None:
        self._domain = nvtx_domain(DOMAIN)
        #: By a piece's name: the piece, its modules, their marks, and its range's name with those.
        self._known: dict[str, tuple[Piece, _Modules, list[str | None], str]] = {}

    def is_listening(self) -> bool:
        return self._domain is not None or is_recording()

    @contextlib.contextmanager
    def piece_runs(self, step: Step, args: Sequence[Any]) -> Iterator[None]:
        message = self._name(step.piece)
        if self._domain is not None:
            self._domain.push_range(message=message)
        try:
            with profiler_range(message):
                yield
        finally:
            if self._domain is not None:
                self._domain.pop_range()

    def _name(self, piece: Piece) -> str:
        """Calls modules what `mark_layers` calls them, which can change after compiling."""
        known = self._known.get(piece.name)
        known = known if known and known[0] is piece else None
        modules = known[1] if known else _modules_of(piece)
        marks = [markers.names.get(key or 0) for key in modules.values()]
        if known is None or known[2] != marks:
            paths = [mark or path for mark, path in zip(marks, modules, strict=True)]
            name = f"{piece_title(piece)} {_listed(paths)}".rstrip()
            known = self._known[piece.name] = piece, modules, marks, name
        return known[3]


def piece_title(piece: Piece) -> str:
    """How the name of a piece's range begins."""
    return f"{piece.name} [{'host' if piece.target is None else piece.target.name}]"


def _modules_of(piece: Piece) -> _Modules:
    modules = {}
    for node in piece.nodes:
        if around := modules_of(node):
            key = next(reversed(node.meta.get("nn_module_stack") or [""])).partition("@")[0]
            modules[around[-1][0]] = int(key) if key.isdecimal() else None
    return modules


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
