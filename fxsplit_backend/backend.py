"""The one entry for Dynamo's graphs, whether they come from torch.compile or from accelerate."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.cuda import keep_device_guard_alive
from fxsplit_backend._torch.precompile import is_precompiling, without_inductors_cache
from fxsplit_backend.assembly import as_dynamo_calls_it, assemble
from fxsplit_backend.frontend.aten import CapturedGraph, for_each_aten_graph
from fxsplit_backend.frontend.shapes import has_symbolic_results, settle_small_sizes
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.options import Options
from fxsplit_backend.profiling import sessions
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.storage.precompile import Precompiled

# This module is imported before anything is traced.
keep_device_guard_alive()


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="fxsplit")` calls with each graph."""
    settings = parse_options(options, mode)
    if settings.on_miss != "compile":
        raise ValueError("fxsplit option 'on_miss' is for fxsplit_backend.accelerate and load")
    if not is_precompiling():
        return compile_graph(graph, inputs, settings)[0]
    with without_inductors_cache():
        return Precompiled(*compile_graph(graph, inputs, settings), options or {})


# torch.compiler.reset() calls this. The sessions of the graphs that it drops write their traces.
backend.reset = sessions.close_automatic_sessions  # type: ignore[attr-defined]


def backend_for(
    options: Options, on_graph: Callable[[CompiledGraph | None], None]
) -> Callable[..., Any]:
    """The backend for a caller that chooses each frame's symbolic sizes, as `accelerate` does.

    `on_graph` is given each inference graph. Dynamo keeps the backend for good, and so that too.
    """

    def fxsplit(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        function, compiled = compile_graph(graph, inputs, options, sizes_are_chosen=True)
        on_graph(compiled)
        return function

    fxsplit.reset = sessions.close_automatic_sessions  # type: ignore[attr-defined]
    return fxsplit


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], options: Options, *, sizes_are_chosen: bool = False
) -> tuple[Callable[..., Any], CompiledGraph | None]:
    """Dynamo's graph -> functional ATen graphs -> a plan -> pieces.

    Returns the function that Dynamo calls, and the graph behind it if that is for inference.
    """

    def compile_aten(captured: CapturedGraph) -> CompiledGraph:
        if sizes_are_chosen:
            settle_small_sizes(captured.graph)
        return assemble(captured)

    inference: list[CompiledGraph] = []
    function = for_each_aten_graph(graph, inputs, options, compile_aten, inference.append)
    if not inference:
        return function, None
    [compiled] = inference
    if not _needs_aot_autograd(compiled.captured, inputs, sizes_are_chosen):
        function = as_dynamo_calls_it(compiled)
    if not _stands_for(graph, compiled.captured.graph):
        return function, compiled
    is_all_host = compiled.is_all_host

    def run(*args: Any) -> Any:
        # Dynamo's own graph has eager's calls, which are fewer and quicker than ATen's.
        return graph.forward(*args) if is_all_host(args) else function(*args)

    return run, compiled


def _needs_aot_autograd(
    captured: CapturedGraph, inputs: Sequence[Any], sizes_are_chosen: bool
) -> bool:
    """Whether AOTAutograd's slower wrapper does more for a call than the graph's convention.

    It gives a view of an input its gradient, and marks symbolic results for the next trace.
    """
    tracks_gradients = torch.is_grad_enabled() and any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in inputs
    )
    needs_marks = not sizes_are_chosen and has_symbolic_results(captured.graph)
    return captured.convention is None or tracks_gradients or needs_marks


def _stands_for(graph: GraphModule, aten: GraphModule) -> bool:
    """Whether Dynamo's graph can run in the ATen graph's place.

    It cannot if it takes other arguments, or switches a mode, which an exception would leave on.
    """
    inputs, aten_inputs = (g.graph.find_nodes(op="placeholder") for g in (graph, aten))
    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    return len(inputs) == len(aten_inputs) and all(
        "example_value" in node.meta or node.target is operator.setitem for node in calls
    )
