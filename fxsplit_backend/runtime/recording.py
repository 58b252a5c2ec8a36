"""Counts what runs, for whoever is listening."""

import json
import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from fxsplit_backend._torch.breaks import Break, breaks_on_the_way
from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.plan import Piece, Plan


@dataclass
class GraphNotes:
    """What stays with a graph from one recording to the next. Made while Dynamo compiles it.

    `notes` has JSON values, by a piece's identity and a key. `described` is a plan, and what a
    report has worked out about it, as JSON text.
    """

    notes: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    breaks: list[Break] = field(default_factory=breaks_on_the_way)
    described: tuple[Plan, str] | None = None


@dataclass
class GraphRecord:
    """A graph's latest plan, and its pieces' calls by the reason for the host (None: engine)."""

    captured: CapturedGraph
    dossier: GraphNotes
    plan: Plan
    runs: int = 0
    calls: dict[Hashable, Counter[str | None]] = field(default_factory=dict)


class Recording:
    """The graphs that ran, in the order of their first calls. It holds no engine and no weight.

    `news` counts the changes that are more than a higher count of something already seen.
    """

    def __init__(self) -> None:
        self._graphs: dict[CapturedGraph, GraphRecord] = {}
        self._lock = threading.Lock()
        self.news = 0

    def saw(self, graph: CapturedGraph, dossier: GraphNotes, plan: Plan) -> None:
        with self._lock:
            record = self._graphs.get(graph)
            if record is None:
                self._graphs[graph] = GraphRecord(graph, dossier, plan)
                self.news += 1
            elif record.plan is not plan:
                record.plan = plan
                self.news += 1

    def count(self, graph: CapturedGraph, piece: Hashable, reason: str | None) -> None:
        with self._lock:
            if graph in self._graphs:  # Otherwise the call began before the recording did.
                calls = self._graphs[graph].calls
                if piece not in calls:
                    calls[piece] = Counter()
                self.news += reason not in calls[piece]
                calls[piece][reason] += 1

    def count_run(self, graph: CapturedGraph) -> None:
        with self._lock:
            if graph in self._graphs:
                self._graphs[graph].runs += 1

    def records(self) -> list[GraphRecord]:
        """Copies, which other threads' calls leave alone."""
        with self._lock:
            return [
                GraphRecord(
                    r.captured, r.dossier, r.plan, r.runs, {k: c.copy() for k, c in r.calls.items()}
                )
                for r in self._graphs.values()
            ]


def identity(piece: Piece) -> Hashable:
    """Equal for a piece that a new plan leaves as it was, whatever its new number."""
    return id(piece.target), frozenset(piece.nodes)


#: The open `record()` blocks of all threads.
ACTIVE: list[Recording] = []


class Tally:
    """Tells the listeners of one compiled graph what it does: `record()` and the `report` option.

    Its methods are on the path of every call, so with no listener each costs one test.
    """

    def __init__(self, graph: CapturedGraph) -> None:
        from fxsplit_backend.report.file import report_file  # Imports this module.

        self._graph = graph
        self._dossier = GraphNotes()
        path = graph.options.report
        self._file = None if path is None else report_file(path)
        self._own = () if self._file is None else (self._file.recording,)

    def runs(self, plan: Plan) -> None:
        """A call of the graph begins, or the plan has changed during one."""
        if ACTIVE or self._own:
            for recording in (*ACTIVE, *self._own):
                recording.saw(self._graph, self._dossier, plan)

    def count(self, piece: Hashable, reason: str | None) -> None:
        """A piece, by its `identity`, served a call: on its engine, or on the host for `reason`."""
        if ACTIVE or self._own:
            for recording in (*ACTIVE, *self._own):
                recording.count(self._graph, piece, reason)

    def ran(self) -> None:
        """A call of the graph has returned."""
        if ACTIVE or self._own:
            for recording in (*ACTIVE, *self._own):
                recording.count_run(self._graph)
            if self._file is not None:
                self._file.refresh()

    def note(self, piece: Hashable, key: str, value: Any) -> None:
        """Keep a fact about a piece, by its `identity`, for every report of the graph from now on.

        It shows under the piece's "notes", and replaces an earlier note with the same key. Raises
        TypeError or ValueError for a value that JSON cannot hold, which includes NaN and infinity.
        """
        plain = json.loads(json.dumps(value, allow_nan=False))
        notes = self._dossier.notes
        notes[piece] = {**notes.get(piece, {}), key: plain}
        for recording in self._own:
            recording.news += 1
