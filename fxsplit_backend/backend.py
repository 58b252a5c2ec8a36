"""The one entry for Dynamo's graphs, whether they come from torch.compile or from accelerate."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.breaks import Tracing, seconds_traced_so_far
from fxsplit_backend._torch.calls import current_model, is_the_whole_call
from fxsplit_backend._torch.cuda import keep_device_guard_alive
from fxsplit_backend._torch.precompile import is_precompiling, without_inductors_cache
from fxsplit_backend._torch.results import (
    returned_by_frame,
    runs_in_the_outermost,
    traces_the_outermost,
)
from fxsplit_backend._torch.reuse import marking_symbolic_results, unseen_code
from fxsplit_backend._torch.symbolic import expression
from fxsplit_backend.assembly import as_dynamo_calls_it, assemble
from fxsplit_backend.collector import seldom_collecting
from fxsplit_backend.errors import WarnOnce, noting_warnings
from fxsplit_backend.frontend.aten import CapturedGraph, for_each_aten_graph
from fxsplit_backend.frontend.shapes import settle_small_sizes
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.options import Options
from fxsplit_backend.profiling import sessions
from fxsplit_backend.progress import waiting
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.storage.kept import NOT_KEPT, keep
from fxsplit_backend.storage.precompile import Precompiled
from fxsplit_backend.storage.reuse import Reuse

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
    name, so_far = current_model().name, seconds_traced_so_far()
    why = "a new kind of call" if Tracing.now().cause else "its first call"
    shown = waiting(f"compiling {name}", why, is_shown=settings.progress, so_far=so_far)
    with shown as wait, seldom_collecting():
        if is_precompiling():
            with without_inductors_cache():
                return Precompiled(*compile_graph(graph, inputs, settings), options or {})
        skips = settings.skip_padding and traces_the_outermost()
        returned = returned_by_frame(graph) if skips else None
        reuse = Reuse(graph, inputs, settings, returned)
        function, compiled = compile_graph(graph, inputs, settings, reuse=reuse, returned=returned)
        if compiled is not None and is_the_whole_call(graph):
            compiled.mark_as_the_whole_call()
        wait.remarks += [f"{NOT_KEPT} {reuse.why_not}"] * bool(reuse.why_not)
    return function if returned is None else _only_outermost(function, graph, name)


def _only_outermost(skipping: Callable[..., Any], graph: GraphModule, name: str) -> Any:
    warn_once = WarnOnce()

    def run(*args: Any) -> Any:
        if runs_in_the_outermost():
            return skipping(*args)
        warn_once(
            f"{name} was compiled with skip_padding as the outermost call, and now runs inside "
            "another or under a hook. Its padding may be read there, so it runs in eager."
        )
        return graph.forward(*args)

    return run


# torch.compiler.reset() calls this. The sessions of the graphs that it drops write their traces.
backend.reset = sessions.close_automatic_sessions  # type: ignore[attr-defined]


def backend_for(
    options: Options,
    on_graph: Callable[[tuple[CompiledGraph | None, str | None]], None],
    is_outermost: Callable[[], object],
) -> Callable[..., Any]:
    """The backend for a caller that chooses each frame's symbolic sizes, as `accelerate` does.

    `on_graph` is given each inference graph, and the name of any code in it that has no guard.
    Dynamo keeps the backend for good, and so that too. `is_outermost` is about the traced frame.
    """

    def fxsplit(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        unseen = unseen_code(graph)
        returned = returned_by_frame(graph) if options.skip_padding and is_outermost() else None
        function, compiled = compile_graph(
            graph, inputs, options, sizes_are_chosen=True, returned=returned
        )
        on_graph((compiled, unseen))
        return function

    fxsplit.reset = sessions.close_automatic_sessions  # type: ignore[attr-defined]
    return fxsplit


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    *,
    sizes_are_chosen: bool = False,
    reuse: Reuse | None = None,
    returned: Collection[int] | None = None,
) -> tuple[Callable[..., Any], CompiledGraph | None]:
    """Dynamo's graph -> functional ATen graphs -> a plan -> pieces.

    Returns the function that Dynamo calls, and the graph behind it if that is for inference.
    """
    # Only AOTAutograd's slower wrapper gives a view of an input its gradient.
    tracks_gradients = torch.is_grad_enabled() and any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in inputs
    )
    inference, found = list[CompiledGraph](), list[CompiledGraph]()
    reuse, warnings = None if tracks_gradients else reuse, list[str]()

    def compile_aten(captured: CapturedGraph) -> CompiledGraph:
        if sizes_are_chosen:
            settle_small_sizes(captured.graph)
        with noting_warnings() as warned:
            compiled = assemble(captured)
        warnings.extend(warned)
        return compiled

    def earlier() -> CompiledGraph | None:
        found.extend(filter(None, [reuse.find() if reuse else None]))
        return next(iter(found), None)

    function = for_each_aten_graph(
        graph, inputs, options, compile_aten, inference.append, earlier, returned
    )
    if not (inference or found):
        return function, None
    [compiled] = inference or found
    if reuse and not found:
        reuse.offer(compiled, warnings)
    if compiled.captured.convention is not None and not tracks_gradients:
        function = as_dynamo_calls_it(compiled)
        if not sizes_are_chosen and (axes := _symbolic_axes(graph)):
            function = marking_symbolic_results(function, axes)
    is_all_host = compiled.is_all_host if _stands_for(graph, compiled.captured.graph) else None
    unkept = [functools.partial(keep, compiled, if_built=bool(found))] if reuse else []
    if not (is_all_host or unkept):
        return function, compiled

    def run(*args: Any) -> Any:
        # Dynamo's own graph has eager's calls, which are fewer and quicker than ATen's.
        results = graph.forward(*args) if is_all_host and is_all_host(args) else function(*args)
        if unkept:
            with contextlib.suppress(IndexError):  # Another thread has taken it.
                unkept.pop()()
        return results

    return run, compiled


def _symbolic_axes(graph: GraphModule) -> dict[int, set[int]]:
    """Of each result of Dynamo's graph that has any."""
    results: Any = graph.graph.output_node().args[0]
    values = (getattr(node, "meta", {}).get("example_value") for node in results)
    shapes = {i: value.shape for i, value in enumerate(values) if torch.is_tensor(value)}
    found = {
        i: {axis for axis, size in enumerate(shape) if type(expression(size)) is not int}
        for i, shape in shapes.items()
    }
    return {i: axes for i, axes in found.items() if axes}


def _stands_for(graph: GraphModule, aten: GraphModule) -> bool:
    """Whether Dynamo's graph can run in the ATen graph's place.

    It cannot if it takes other arguments, or switches a mode, which an exception would leave on.
    """
    inputs, aten_inputs = (g.graph.find_nodes(op="placeholder") for g in (graph, aten))
    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    return len(inputs) == len(aten_inputs) and all(
        "example_value" in node.meta or node.target is operator.setitem for node in calls
    )
