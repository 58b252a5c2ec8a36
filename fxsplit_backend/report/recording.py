"""Counts what runs."""

import contextlib
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.runtime.events import GraphNotes, Listener


@dataclass
class GraphRecord:
    """A graph's latest plan, and its pieces' calls by the reason for the host (None: engine)."""

    graph: GraphNotes
    plan: Plan
    runs: int = 0
    calls: dict[Hashable, Counter[str | None]] = field(default_factory=dict)


class Recording(Listener):
    """The graphs that ran, in the order of their first calls. It holds no engine and no weight.

    `news` counts the changes that are more than a higher count of something already seen.
    """

    def __init__(self) -> None:
        self._graphs: dict[GraphNotes, GraphRecord] = {}
        self._lock = threading.Lock()
        self.news = 0

    @contextlib.contextmanager
    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Iterator[None]:
        self.plan_changed(graph, plan)
        yield
        with self._lock:
            self._graphs[graph].runs += 1

    def plan_changed(self, graph: GraphNotes, plan: Plan) -> None:
        with self._lock:
            record = self._graphs.get(graph)
            if record is None or record.plan is not plan:
                self._graphs.setdefault(graph, GraphRecord(graph, plan)).plan = plan
                self.news += 1

    def piece_ran(self, graph: GraphNotes, piece: Piece, reason: str | None) -> None:
        with self._lock:
            calls = self._graphs[graph].calls
            if piece.identity not in calls:
                calls[piece.identity] = Counter()
            self.news += reason not in calls[piece.identity]
            calls[piece.identity][reason] += 1

    def records(self) -> list[GraphRecord]:
        """Copies, which other threads' calls leave alone."""
        with self._lock:
            return [
                GraphRecord(r.graph, r.plan, r.runs, {k: c.copy() for k, c in r.calls.items()})
                for r in self._graphs.values()
            ]
