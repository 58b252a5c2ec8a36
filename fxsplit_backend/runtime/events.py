"""What a call of a graph tells reports and profilers."""

import contextlib
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxsplit_backend._torch.breaks import Break, Tracing, breaks_on_the_way
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.plan import Plan
from fxsplit_backend.runtime.steps import Step

#: Entered when something begins, and left when it returns or raises.
Span = contextlib.AbstractContextManager[object]

#: The place of the time that reports and profilers take themselves, which a report leaves out.
OWN = "own"
#: A reason for `ran_in_eager` that a report has advice on.
WITH_GRADIENTS = "gradients were on"


@dataclass(eq=False)
class GraphNotes:
    """Stands for a graph in events, and holds no engine and no weight. Made while Dynamo traces.

    `pieces` has facts for the report as JSON values, by a piece's `identity`. `described` is a
    plan, and what a report has worked out about it, as JSON text.
    """

    captured: CapturedGraph
    pieces: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    breaks: list[Break] = field(default_factory=breaks_on_the_way)
    tracing: Tracing = field(default_factory=Tracing.now)
    described: tuple[Plan, str] | None = None
    #: Whether running the graph is all that a call of its model does.
    is_the_whole_call: bool = False


class Listener:
    """Each event comes in the thread that makes the call. This base class ignores them all."""

    def is_listening(self) -> bool:
        """Asked on every call of a graph. If not, it has no events from that call."""
        return True

    def call_arrives(self, graph: Any, args: Sequence[Any]) -> None:
        """`graph` is the `CompiledGraph` itself."""

    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Span:
        return contextlib.nullcontext()

    def piece_runs(self, step: Step, args: Sequence[Any]) -> Span:
        return contextlib.nullcontext()

    def graph_ran(self, graph: GraphNotes, plan: Plan, reasons: Sequence[str | None]) -> None:
        """For each piece, why the host computed it, or None if its engine did.

        If the call has changed the plan, this is the new one.
        """

    def works(self, place: str) -> Span:
        """For a listener of all graphs: see `working`."""
        return contextlib.nullcontext()

    def model_ran_in_eager(self, model: str, reason: str) -> None:
        """For a listener of all graphs: see `ran_in_eager`."""


@contextlib.contextmanager
def inside(spans: Iterable[Span]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for span in spans:
            stack.enter_context(span)
        yield


_of_all_graphs: list[Listener] = []
_unheard_threads: set[int] = set()


@contextlib.contextmanager
def working(place: str) -> Iterator[None]:
    """Goes round work outside the pieces. Its time counts as "tracing", "checks" or `OWN`."""
    with inside([listener.works(place) for listener in _of_all_graphs.copy()]):
        yield


def ran_in_eager(model: str, reason: str) -> None:
    """A call of an accelerated model has gone past its graphs. Reports count them by `reason`."""
    for listener in _of_all_graphs.copy():
        listener.model_ran_in_eager(model, reason)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """This thread's calls of graphs are not the program's, so they bring no events."""
    _unheard_threads.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _unheard_threads.remove(thread)


def audience(own: Sequence[Listener]) -> list[Listener]:
    """For one call of a graph: its `own` listeners that listen now, and those of all graphs."""
    found = _of_all_graphs.copy()
    for listener in own:  # A comprehension would cost every call a frame.
        if listener.is_listening():
            found.append(listener)
    return [] if found and threading.get_ident() in _unheard_threads else found


@contextlib.contextmanager
def listening_to_all_graphs(listener: Listener) -> Iterator[None]:
    """In all threads, from their next calls on."""
    _of_all_graphs.append(listener)
    try:
        yield
    finally:
        _of_all_graphs.remove(listener)
