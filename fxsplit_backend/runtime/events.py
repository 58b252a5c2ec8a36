"""What a call of a graph tells reports and profilers."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxsplit_backend._torch.breaks import Break, breaks_on_the_way
from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.runtime.steps import Step

#: Entered when something begins, and left when it returns or raises.
Span = contextlib.AbstractContextManager[object]

_NO_SPAN = contextlib.nullcontext()


@dataclass(eq=False)
class GraphNotes:
    """Stands for a graph in events, and holds no engine and no weight. Made while Dynamo traces.

    `pieces` has facts for the report as JSON values, by a piece's `identity`. `described` is a
    plan, and what a report has worked out about it, as JSON text.
    """

    captured: CapturedGraph
    pieces: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    breaks: list[Break] = field(default_factory=breaks_on_the_way)
    described: tuple[Plan, str] | None = None


class Listener:
    """Each event comes in the thread that makes the call. This base class ignores them all."""

    def is_listening(self) -> bool:
        """Asked on every call of a graph. If nobody is, that call has no events."""
        return True

    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Span:
        return _NO_SPAN

    def piece_runs(self, graph: GraphNotes, step: Step, args: Sequence[Any]) -> Span:
        return _NO_SPAN

    def piece_ran(self, graph: GraphNotes, piece: Piece, reason: str | None) -> None:
        """`reason` says why the host computed it, and is None if its engine did."""

    def plan_changed(self, graph: GraphNotes, plan: Plan) -> None:
        """During this call. `piece_ran` follows for each piece that is new in `plan`."""


class _Several(Listener):
    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners

    def graph_runs(self, graph: GraphNotes, plan: Plan) -> Span:
        return _nested(listener.graph_runs(graph, plan) for listener in self._listeners)

    def piece_runs(self, graph: GraphNotes, step: Step, args: Sequence[Any]) -> Span:
        return _nested(listener.piece_runs(graph, step, args) for listener in self._listeners)

    def piece_ran(self, graph: GraphNotes, piece: Piece, reason: str | None) -> None:
        for listener in self._listeners:
            listener.piece_ran(graph, piece, reason)

    def plan_changed(self, graph: GraphNotes, plan: Plan) -> None:
        for listener in self._listeners:
            listener.plan_changed(graph, plan)


@contextlib.contextmanager
def _nested(spans: Iterator[Span]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for span in spans:
            if span is not _NO_SPAN:
                stack.enter_context(span)
        yield


_of_all_graphs: list[Listener] = []


def audience(own: Sequence[Listener]) -> Listener | None:
    """For one call of a graph: its `own` listeners, and those of all graphs, if any listens."""
    for listener in own:
        if listener.is_listening():
            return _Several((*own, *_of_all_graphs))
    return _Several(tuple(_of_all_graphs)) if _of_all_graphs else None


@contextlib.contextmanager
def listening_to_all_graphs(listener: Listener) -> Iterator[None]:
    """In all threads, from their next calls on."""
    _of_all_graphs.append(listener)
    try:
        yield
    finally:
        _of_all_graphs.remove(listener)
