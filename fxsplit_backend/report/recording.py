"""Counts what runs."""

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fxsplit_backend.plan import Plan
from fxsplit_backend.runtime.events import GraphNotes, Listener, Span


@dataclass
class GraphRecord:
    """A graph's latest plan, and its pieces' calls by the reason for the host (None: engine)."""

    graph: GraphNotes
    plan: Plan
    runs: int = 0
    calls: dict[Hashable, Counter[str | None]] = field(default_factory=lambda: defaultdict(Counter))


class Recording(Listener):
    """The graphs that ran, in the order of their first calls. It holds no engine and no weight.

    `news` counts the changes that are more than a higher count of something already seen.
    """

    def __init__(self) -> None:
        self._graphs: dict[GraphNotes, GraphRecord] = {}
        self._lock = threading.Lock()
        self.news = 0

    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Span:
        """A graph whose call raises is in the report too."""
        with self._lock:
            if graph not in self._graphs:
                self._graphs[graph] = GraphRecord(graph, plan)
        return super().graph_runs(graph, plan)

    def graph_ran(self, graph: GraphNotes, plan: Plan, reasons: Sequence[str | None]) -> None:
        with self._lock:
            record = self._graphs[graph]
            self.news += record.plan is not plan or not record.runs
            record.plan = plan
            record.runs += 1
            for piece, reason in zip(plan.pieces, reasons, strict=False):  # None in a preview.
                calls = record.calls[piece.identity]
                self.news += reason not in calls
                calls[reason] += 1

    def records(self) -> list[GraphRecord]:
        """Copies, which other threads' calls leave alone."""
        with self._lock:
            return [
                GraphRecord(r.graph, r.plan, r.runs, {k: c.copy() for k, c in r.calls.items()})
                for r in self._graphs.values()
            ]
