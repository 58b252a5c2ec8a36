"""Counts what runs, for whoever is listening."""

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.plan import Piece, Plan


@dataclass
class GraphRecord:
    """A graph's latest plan, and its pieces' calls by the reason for the host (None: engine)."""

    plan: Plan
    calls: dict[Hashable, Counter[str | None]] = field(default_factory=dict)

    def calls_of(self, piece: Piece) -> Counter[str | None]:
        return self.calls.get(identity(piece), Counter())


class Recording:
    """The graphs that ran, in the order of their first calls. It holds no engine and no weight."""

    def __init__(self) -> None:
        self.graphs: dict[CapturedGraph, GraphRecord] = {}
        self.lock = threading.Lock()

    def saw(self, graph: CapturedGraph, plan: Plan) -> None:
        with self.lock:
            self.graphs.setdefault(graph, GraphRecord(plan)).plan = plan

    def count(self, graph: CapturedGraph, piece: Hashable, reason: str | None) -> None:
        with self.lock:
            if graph in self.graphs:  # Otherwise the call began before the recording did.
                self.graphs[graph].calls.setdefault(piece, Counter())[reason] += 1


def identity(piece: Piece) -> Hashable:
    """Equal for a piece that a new plan leaves as it was, whatever its new number."""
    return id(piece.target), frozenset(piece.nodes)


#: The open `record()` blocks of all threads.
ACTIVE: list[Recording] = []


class Tally:
    """Tells the listeners of one compiled graph what it does."""

    def __init__(self, graph: CapturedGraph) -> None:
        self._graph = graph

    def runs(self, plan: Plan) -> None:
        """A call of the graph begins, or the plan has changed during one."""
        for recording in tuple(ACTIVE):
            recording.saw(self._graph, plan)

    def count(self, piece: Hashable, reason: str | None) -> None:
        """A piece, by its `identity`, served a call: on its engine, or on the host for `reason`."""
        for recording in tuple(ACTIVE):
            recording.count(self._graph, piece, reason)

    def ran(self) -> None:
        """A call of the graph has returned."""
