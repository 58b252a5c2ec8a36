"""Runs a model, and asks its engines how long each kernel of each piece takes."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend import capture
from fxsplit_backend._torch.isolated_compile import compiled_for_now
from fxsplit_backend._torch.profiler import is_recording
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.options import Options, parse_options
from fxsplit_backend.plan.cut import ORIGINAL
from fxsplit_backend.profiling.attribution import Kernel, attribute
from fxsplit_backend.profiling.module_times import ModuleTimes
from fxsplit_backend.profiling.perfetto import ENGINE_RANGE, draw_kernels, pieces_without_kernels
from fxsplit_backend.profiling.recorders import trace_of
from fxsplit_backend.profiling.timeline import profiler_range
from fxsplit_backend.report import DEFAULT_BANDWIDTH
from fxsplit_backend.report.report import reporting
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.recording import ACTIVE, Recording
from fxsplit_backend.target import Region, Target
from fxsplit_backend.targets.kernels import KernelTime, TimesKernels

#: The first call compiles and checks; the second warms the engine's caches.
_WARM_CALLS = 2


def profile_modules(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    calls: int = 20,
) -> ModuleTimes:
    """The time of each module inside the pieces of `model`, from the engines' own counters.

    The model is compiled with `options` and called three times, without gradients. Each piece on
    an engine that has counters then runs `calls` more times by itself.
    """
    if not callable(model):
        raise TypeError(f"expected a module or a function, not a {type(model).__name__}")
    if isinstance(args, Mapping):
        raise TypeError("args is a dict: pass it as kwargs, or as args=(the_dict,)")
    if isinstance(calls, bool) or not isinstance(calls, int) or calls < 1:
        raise ValueError(f"calls must be a whole number of 1 or more, not {calls!r}")
    if is_recording():
        raise FxsplitError("torch.profiler is already recording, and only one can at a time")
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    settings = parse_options(options)
    tap, recording = _Tap(dataclasses.replace(settings, nvtx=True, report=None)), Recording()

    with reporting(recording, DEFAULT_BANDWIDTH) as report, torch.no_grad():
        with compiled_for_now(model, tap.backend) as fast:
            for _ in range(_WARM_CALLS):
                fast(*args, **(kwargs or {}))
            ACTIVE.append(recording)
            try:
                with torch.profiler.profile() as profile:
                    fast(*args, **(kwargs or {}))
            finally:
                ACTIVE.remove(recording)
        kernels = _kernels(tap.runs, recording, calls)

    trace = trace_of(profile)
    others = pieces_without_kernels(trace["traceEvents"], kernels)
    trace["traceEvents"] += draw_kernels(trace["traceEvents"], kernels)
    times = ModuleTimes([kernel for run in kernels for kernel in run], others, report, trace)
    if settings.report is not None:
        report.save(settings.report)
    return times


@dataclass
class _Run:
    """An engine's call of `module`, a part of `graph`. `inputs` stays None if it gave no result."""

    graph: GraphModule
    target: TimesKernels
    module: GraphModule
    inputs: tuple[Any, ...] | None = None


@dataclass
class _Tap:
    """A backend that notes the calls of engines with counters, while torch.profiler is on."""

    options: Options
    runs: list[_Run] = field(default_factory=list)

    def __post_init__(self) -> None:
        def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return capture.for_each_aten_graph(graph, inputs, self.options, self._compile)

        self.backend = backend

    def _compile(self, captured: capture.CapturedGraph) -> CompiledGraph:
        targets = tuple(self._tapped(target, captured.graph) for target in captured.targets)
        return CompiledGraph(dataclasses.replace(captured, targets=targets))

    def _tapped(self, target: Target, graph: GraphModule) -> Target:
        if not isinstance(target, TimesKernels):
            return target

        def lower(region: Region) -> Callable[..., Any]:
            module = _copy_sharing_weights(region.module)
            engine = target.lower(region)

            def run(*inputs: Any) -> Any:
                if not is_recording():
                    return engine(*inputs)
                noted = _Run(graph, target, module)
                self.runs.append(noted)
                with profiler_range(f"{ENGINE_RANGE} {len(self.runs) - 1}"):
                    results = engine(*inputs)
                noted.inputs = inputs
                return results

            return run

        twin = copy.copy(target)  # To the planner and the runtime, it is the target in all else.
        vars(twin)["lower"] = lower
        return twin


def _copy_sharing_weights(module: GraphModule) -> GraphModule:
    """A target may edit the graph that it is given."""
    return GraphModule(module, copy.deepcopy(module.graph))


def _kernels(runs: list[_Run], recording: Recording, calls: int) -> list[list[Kernel]]:
    """The kernels of each run. Runs of one engine on the same shapes are timed once."""
    places = {
        (record.captured.graph, node.name): (index, piece.name)
        for index, record in enumerate(recording.records())
        for piece in record.plan.pieces
        for node in piece.nodes
    }
    timed: dict[Any, list[KernelTime]] = {}
    kernels: list[list[Kernel]] = []
    for run in runs:
        nodes = {
            node.name: node
            for node in run.module.graph.nodes
            if node.op == "call_function" and (run.graph, node.meta.get(ORIGINAL)) in places
        }
        if run.inputs is None or not nodes:
            kernels.append([])
            continue
        key = run.module, *(getattr(value, "shape", value) for value in run.inputs)
        if key not in timed:
            region = Region(_copy_sharing_weights(run.module), run.inputs)
            timed[key] = run.target.kernel_times(region, calls)
        graph, piece = places[run.graph, next(iter(nodes.values())).meta[ORIGINAL]]
        kernels.append(attribute(timed[key], nodes, graph, piece))
    return kernels
