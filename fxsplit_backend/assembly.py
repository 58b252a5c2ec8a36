"""Makes a callable of a captured graph, whether it was just traced or comes from a file."""

from collections.abc import Callable, Sequence
from typing import Any

from fxsplit_backend._torch import frames
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.profiling import sessions
from fxsplit_backend.profiling.ranges import PieceRanges
from fxsplit_backend.report.file import report_file
from fxsplit_backend.report.unreached import warn_if_unreached
from fxsplit_backend.runtime.events import Listener
from fxsplit_backend.runtime.graph import CompiledGraph, StoredGraph
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import targets_for


def assemble(
    captured: CapturedGraph, stored: StoredGraph | None = None, targets: Sequence[Target] = ()
) -> CompiledGraph:
    """Give a graph its targets and its listeners. `targets` are those of a stored plan."""
    options = captured.options
    listeners: list[Listener] = [sessions.SessionListener(options.profiler)]
    if options.nvtx:
        listeners.append(PieceRanges())
    if options.report is not None:
        listeners.append(report_file(options.report))
    targets = targets or targets_for(captured.graph, captured.kind, options)
    compiled = CompiledGraph(captured, targets, listeners, stored)
    warn_if_unreached(captured, compiled.plan, follows_a_break=bool(stored and stored.notes.breaks))
    return compiled


def as_dynamo_calls_it(graph: CompiledGraph) -> Callable[..., Any]:
    """An inference graph as a function of Dynamo's arguments, without AOTAutograd's wrapper."""
    assert graph.captured.convention is not None
    return frames.unhooked(graph.captured.convention.around(graph))
