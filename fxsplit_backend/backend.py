"""The entry point that torch.compile calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend._torch.state import keep_device_guard_alive
from fxsplit_backend.capture import CapturedGraph, for_each_aten_graph
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.options.profiler import from_environment
from fxsplit_backend.profiling import sessions
from fxsplit_backend.profiling.ranges import PieceRanges
from fxsplit_backend.report.file import report_file
from fxsplit_backend.runtime.events import Listener
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.targets.registry import targets_for

# torch.compile imports this module before anything is traced.
keep_device_guard_alive()


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """A graph: Dynamo's -> functional ATen graphs -> a plan -> pieces.

    A call: `CompiledGraph` -> each piece -> its engine, built and checked when first needed.
    """
    settings = parse_options(options, mode)
    profiler = settings.profiler if "profiler" in (options or {}) else from_environment()

    def compile_aten(captured: CapturedGraph) -> CompiledGraph:
        listeners: list[Listener] = [sessions.SessionListener(profiler)]
        if settings.nvtx:
            listeners.append(PieceRanges())
        if settings.report is not None:
            listeners.append(report_file(settings.report))
        targets = targets_for(captured.graph, captured.kind, settings)
        return CompiledGraph(captured, targets, listeners)

    return for_each_aten_graph(graph, inputs, settings, compile_aten)


# torch.compiler.reset() calls this. The sessions of the graphs that it drops write their traces.
backend.reset = sessions.close_automatic_sessions  # type: ignore[attr-defined]
