"""The entry point that torch.compile calls."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend._torch.cuda import keep_device_guard_alive
from fxsplit_backend._torch.precompile import is_precompiling, without_inductors_cache
from fxsplit_backend.assembly import assemble
from fxsplit_backend.frontend.aten import for_each_aten_graph
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.profiling import sessions
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.storage.precompile import Precompiled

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
    if settings.on_miss != "compile":
        raise ValueError("fxsplit option 'on_miss' is for fxsplit_backend.accelerate and load")
    graphs: list[CompiledGraph] = []
    if is_precompiling():
        with without_inductors_cache():
            compiled = for_each_aten_graph(graph, inputs, settings, assemble, graphs.append)
        return Precompiled(compiled, graphs[0] if graphs else None, options or {})
    compiled = for_each_aten_graph(graph, inputs, settings, assemble, graphs.append)
    if not graphs or not _stands_for(graph, graphs[0].captured.graph):
        return compiled
    is_all_host = graphs[0].is_all_host

    def run(*args: Any) -> Any:
        # Dynamo's own graph has eager's calls, which are fewer and quicker than ATen's.
        return graph.forward(*args) if is_all_host(args) else compiled(*args)

    return run


def _stands_for(graph: GraphModule, aten: GraphModule) -> bool:
    """Not if it takes other arguments, or switches a mode, which an exception would leave on."""
    inputs, aten_inputs = (g.graph.find_nodes(op="placeholder") for g in (graph, aten))
    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    return len(inputs) == len(aten_inputs) and all(
        "example_value" in node.meta or node.target is operator.setitem for node in calls
    )


# torch.compiler.reset() calls this. The sessions of the graphs that it drops write their traces.
backend.reset = sessions.close_automatic_sessions  # type: ignore[attr-defined]
