"""Gives a captured graph its targets and its listeners."""

from collections.abc import Sequence

from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.profiling import sessions
from fxsplit_backend.profiling.ranges import PieceRanges
from fxsplit_backend.report.file import report_file
from fxsplit_backend.runtime.events import Listener
from fxsplit_backend.runtime.graph import CompiledGraph, StoredGraph
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import targets_for


def assemble(
    captured: CapturedGraph, stored: StoredGraph | None = None, targets: Sequence[Target] = ()
) -> CompiledGraph:
    """`targets` are those of the stored plan, if there is one."""
    options = captured.options
    listeners: list[Listener] = [sessions.SessionListener(options.profiler)]
    if options.nvtx:
        listeners.append(PieceRanges())
    if options.report is not None:
        listeners.append(report_file(options.report))
    targets = targets or targets_for(captured.graph, captured.kind, options)
    return CompiledGraph(captured, targets, listeners, stored)
