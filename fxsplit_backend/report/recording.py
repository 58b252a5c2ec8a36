"""Counts and times what runs."""

import functools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.runtime.events import GraphNotes, Listener, Span
from fxsplit_backend.runtime.piece import HostPiece
from fxsplit_backend.runtime.steps import Step


@dataclass
class GraphRecord:
    """A graph's latest plan, and its pieces' calls by the reason for the host (None: engine).

    `pieces` has those of earlier plans too.
    """

    graph: GraphNotes
    plan: Plan
    runs: int = 0
    calls: dict[Hashable, Counter[str | None]] = field(default_factory=lambda: defaultdict(Counter))
    pieces: dict[Hashable, Piece] = field(default_factory=dict)


class _Timer:
    def __init__(self, add: Callable[[float], None]) -> None:
        self._add = add

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_exception: object) -> None:
        self._add(time.perf_counter() - self._start)


class Recording(Listener):
    """The graphs that ran, in the order of their first calls. It holds no engine and no weight.

    `news` counts the changes that are more than a higher count of something already seen.
    """

    def __init__(self) -> None:
        self._graphs: dict[GraphNotes, GraphRecord] = {}
        self._lock = threading.Lock()
        self.news = 0
        self._seconds: dict[str, float] = dict.fromkeys(("graphs", "engines", "host", "checks"), 0)

    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Span:
        """A graph whose call raises is in the report too."""
        with self._lock:
            if graph not in self._graphs:
                self._graphs[graph] = GraphRecord(graph, plan)
        return _Timer(functools.partial(self._add, "graphs"))

    def piece_runs(self, step: Step, args: Sequence[Any]) -> Span:
        if isinstance(runner := step.runner, HostPiece):
            return _Timer(functools.partial(self._add, "host"))
        host_calls, interrupted = runner.host_calls, runner.core.interrupted

        def add(seconds: float) -> None:
            if step.is_autotuned or runner.core.interrupted != interrupted:
                self._add("checks", seconds)
            elif runner.host_calls != host_calls:
                self._add("host", seconds)
            else:
                self._add("engines", min(seconds, runner.engine_seconds))

        return _Timer(add)

    def _add(self, place: str, seconds: float) -> None:
        with self._lock:
            self._seconds[place] += seconds

    def seconds(self) -> dict[str, float]:
        """In all graphs, and in three kinds of piece within them; summed over threads."""
        with self._lock:
            return dict(self._seconds)

    def graph_ran(self, graph: GraphNotes, plan: Plan, reasons: Sequence[str | None]) -> None:
        with self._lock:
            record = self._graphs[graph]
            self.news += record.plan is not plan or not record.runs
            record.plan = plan
            record.runs += 1
            for piece, reason in zip(plan.pieces, reasons, strict=False):  # None in a preview.
                calls = record.calls[identity := piece.identity]
                record.pieces[identity] = piece
                self.news += reason not in calls
                calls[reason] += 1

    def records(self) -> list[GraphRecord]:
        """Copies, which other threads' calls leave alone."""
        with self._lock:
            return [
                replace(r, calls={k: c.copy() for k, c in r.calls.items()}, pieces=dict(r.pieces))
                for r in self._graphs.values()
            ]
