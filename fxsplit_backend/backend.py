"""The entry point that torch.compile calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend import capture
from fxsplit_backend._torch.device_guard import keep_device_guard_alive
from fxsplit_backend.options import parse_options
from fxsplit_backend.profiling import sessions
from fxsplit_backend.profiling.config import from_environment
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.tuned_graph import TunedGraph

# torch.compile imports this module before anything is traced.
keep_device_guard_alive()


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Dynamo's graph -> functional ATen graphs -> a plan -> pieces, lowered on their first call."""
    settings = parse_options(options, mode)
    profiler = settings.profiler if "profiler" in (options or {}) else from_environment()

    def compile_aten(captured: capture.CapturedGraph) -> Callable[[list[Any]], Any]:
        compiled = (TunedGraph if settings.autotune else CompiledGraph)(captured)
        return sessions.watched(compiled, profiler, backward=captured.kind == "backward")

    return capture.for_each_aten_graph(graph, inputs, settings, compile_aten)


# torch.compiler.reset() calls this. The sessions of the graphs that it drops write their traces.
backend.reset = sessions.close_automatic_sessions  # type: ignore[attr-defined]
