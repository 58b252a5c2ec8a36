"""Counts and times what runs."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fxsplit_backend._torch.breaks import ModelCode
from fxsplit_backend._torch.calls import CompiledCall, Model
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.report.clock import Clock
from fxsplit_backend.report.whole_call import WholeCall
from fxsplit_backend.runtime.events import OWN, GraphNotes, Listener, Span, listening_to_all_graphs
from fxsplit_backend.runtime.piece import HostPiece
from fxsplit_backend.runtime.steps import Step
from fxsplit_backend.runtime.worker import WORKER


@dataclass
class GraphRecord:
    """A graph's latest plan, and its pieces' calls by the reason for the host (None: engine).

    `pieces` has those of earlier plans too.
    """

    graph: GraphNotes
    plan: Plan
    #: The seconds that its pieces had taken to lower before the first call that is recorded.
    lowered_earlier: float
    whole_call: WholeCall
    runs: int = 0
    calls: dict[Hashable, Counter[str | None]] = field(default_factory=lambda: defaultdict(Counter))
    pieces: dict[Hashable, Piece] = field(default_factory=dict)


class TracingTime(NamedTuple):
    """Its `seconds` leave out whatever else was timed between its ends."""

    start: float
    end: float
    seconds: float
    is_in_a_warm_up: bool


class Recording(Listener):
    """The graphs that ran, in the order of their first calls. It holds no engine and no weight.

    `news` counts the changes that are more than a higher count of something already seen.
    """

    def __init__(self) -> None:
        self._graphs: dict[GraphNotes, GraphRecord] = {}
        self._models: dict[Model, ModelCode] = defaultdict(ModelCode)
        self._functions: set[tuple[int, Model]] = set()
        self._eager_calls: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()
        self.news = 0
        self.clock, self.traces = Clock(), list[TracingTime]()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Inside, it hears of all graphs, and its clock runs."""
        self.traces.clear()
        with self.clock.running(), listening_to_all_graphs(self):
            yield

    def call_begins(self, call: CompiledCall) -> None:
        with self.clock.span(OWN):
            if (key := (id(call.function), call.model)) not in self._functions:
                module = call.module
                classes = () if module is None else map(type, module.modules())
                with self._lock:
                    self._functions.add(key)
                    self._models[call.model].add(call.function, classes)

    def dynamo_traces(self) -> Span:
        return self.works("tracing")

    def works(self, place: str) -> Span:
        start = time.perf_counter()

        def as_a_trace(seconds: float) -> dict[str, float]:
            self.traces.append(TracingTime(start, time.perf_counter(), seconds, bool(WORKER.waits)))
            return {place: seconds}

        return self.clock.span(as_a_trace if place == "tracing" else place)

    def model_ran_in_eager(self, model: str, reason: str) -> None:
        with self._lock:
            self._eager_calls[model, reason] += 1

    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Span:
        """A graph whose call raises is in the report too. Only listeners work between pieces."""
        with self._lock:
            if graph not in self._graphs:
                notes = list(graph.pieces.values())
                lowered = sum(note.get("lowering_seconds", 0) for note in notes)
                self._graphs[graph] = GraphRecord(graph, plan, lowered, WholeCall(graph, plan))
                self._models[graph.captured.model].functions.add(graph.tracing.function)
            whole, start = self._graphs[graph].whole_call, time.perf_counter()

        def divide(seconds: float) -> dict[str, float]:
            whole.quickest = min(whole.quickest, time.perf_counter() - start - seconds)
            return {OWN: seconds}

        return self.clock.span(divide)

    def piece_runs(self, step: Step, args: Sequence[Any]) -> Span:
        if isinstance(runner := step.runner, HostPiece):
            return self.clock.span("host")
        host_calls, interrupted = runner.host_calls, runner.core.interrupted

        def divide(seconds: float) -> dict[str, float]:
            is_interrupted = step.is_autotuned or runner.core.interrupted != interrupted
            if runner.host_calls != host_calls:
                return {"checks" if is_interrupted else "host": seconds}
            engine = min(seconds, runner.engine_seconds)
            return {"engines": engine, "checks" if is_interrupted else "cuts": seconds - engine}

        return self.clock.span(divide)

    def graph_ran(self, graph: GraphNotes, plan: Plan, reasons: Sequence[str | None]) -> None:
        with self.clock.span(OWN):
            with self._lock:
                record = self._graphs[graph]
                self.news += record.plan is not plan or not record.runs
                if record.plan is not plan:
                    record.plan, record.whole_call = plan, WholeCall(graph, plan)
                record.runs += 1
                for piece, reason in zip(plan.pieces, reasons, strict=False):  # None in a preview.
                    calls = record.calls[identity := piece.identity]
                    record.pieces[identity] = piece
                    self.news += reason not in calls
                    calls[reason] += 1
            if self.clock.start is not None:
                record.whole_call.graph_ran(reasons)

    def records(self) -> list[GraphRecord]:
        """Copies, which other threads' calls leave alone."""
        with self._lock:
            return [
                replace(r, calls={k: c.copy() for k, c in r.calls.items()}, pieces=dict(r.pieces))
                for r in self._graphs.values()
            ]

    def models(self) -> dict[Model, ModelCode]:
        """Those that were called, whether or not they reached a graph."""
        with self._lock:
            return {model: code.copy() for model, code in self._models.items()}

    def eager_calls(self) -> Counter[tuple[str, str]]:
        """By model and reason."""
        with self._lock:
            return self._eager_calls.copy()
