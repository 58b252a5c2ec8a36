"""Runs a model, and asks its engines how long each kernel of each piece takes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.isolated_compile import isolated_compile
from fxsplit_backend._torch.profiler import is_recording
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.frontend.aten import CapturedGraph, for_each_aten_graph
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.plan.cut import ORIGINAL
from fxsplit_backend.profiling.attribution import Kernel, attribute
from fxsplit_backend.profiling.module_times import ModuleTimes
from fxsplit_backend.profiling.perfetto import ENGINE_RANGE, draw_kernels, pieces_without_kernels
from fxsplit_backend.profiling.ranges import PieceRanges
from fxsplit_backend.profiling.recorders import trace_of
from fxsplit_backend.profiling.timeline import profiler_range
from fxsplit_backend.report import DEFAULT_BANDWIDTH
from fxsplit_backend.report.recording import Recording
from fxsplit_backend.report.report import reporting
from fxsplit_backend.runtime.events import GraphNotes, Listener, Span
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.piece import AccPiece
from fxsplit_backend.runtime.steps import Step
from fxsplit_backend.target import KernelTime, Region, Target
from fxsplit_backend.targets.build import Example, for_target
from fxsplit_backend.targets.registry import targets_for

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

    The model is compiled with `options` and called four times, without gradients. Each piece on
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
    recording, runs = Recording(), _EngineRuns()
    as_planned = dataclasses.replace(settings, autotune=False)

    def compile_aten(captured: CapturedGraph) -> CompiledGraph:
        targets = targets_for(captured.graph, captured.kind, as_planned)
        return CompiledGraph(captured, targets, [PieceRanges(), runs])

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return for_each_aten_graph(graph, inputs, as_planned, compile_aten)

    with reporting(recording, DEFAULT_BANDWIDTH) as report, torch.no_grad():
        with isolated_compile(model, backend) as fast:
            for _ in range(_WARM_CALLS):
                fast(*args, **(kwargs or {}))
            with recording.listening():  # The report's times are without the profiler's cost.
                fast(*args, **(kwargs or {}))
            with torch.profiler.profile() as profile:
                fast(*args, **(kwargs or {}))
        kernels = _kernels(runs.seen, recording, calls)

    trace = trace_of(profile)
    others = pieces_without_kernels(trace["traceEvents"], kernels)
    trace["traceEvents"] += draw_kernels(trace["traceEvents"], kernels)
    times = ModuleTimes([kernel for run in kernels for kernel in run], others, report, trace)
    if settings.report is not None:
        report.save(settings.report)
    return times


@dataclass
class _Run:
    """A call of a piece whose target has counters. `graph` is set if its engine served it."""

    piece: Piece
    target: Target
    kernel_times: Callable[[Region, int], list[KernelTime]]
    example: Example
    graph: GraphNotes | None = None


class _EngineRuns(Listener):
    """Notes those calls while torch.profiler is on, and puts a numbered range around each."""

    def __init__(self) -> None:
        self.seen: list[_Run] = []
        self._ended = 0

    def is_listening(self) -> bool:
        return is_recording()

    def piece_runs(self, step: Step, args: Sequence[Any]) -> Span:
        runner, target = step.runner, step.piece.target
        kernel_times = target.abilities.kernel_times if target else None
        if not (isinstance(runner, AccPiece) and target and kernel_times):
            return super().piece_runs(step, args)
        self.seen.append(
            _Run(step.piece, target, kernel_times, runner.core.example(runner.call_of(args)[0]))
        )
        return profiler_range(f"{ENGINE_RANGE} {len(self.seen) - 1}")

    def graph_ran(self, graph: GraphNotes, plan: Plan, reasons: Sequence[str | None]) -> None:
        served = {id(p) for p, reason in zip(plan.pieces, reasons, strict=True) if reason is None}
        for run in self.seen[self._ended :]:
            run.graph = graph if id(run.piece) in served else None
        self._ended = len(self.seen)


def _kernels(runs: list[_Run], recording: Recording, calls: int) -> list[list[Kernel]]:
    """The kernels of each run. Runs of one piece on the same shapes are timed once."""
    positions = {record.graph: index for index, record in enumerate(recording.records())}
    timed: dict[Any, list[KernelTime]] = {}
    kernels: list[list[Kernel]] = []
    for run in runs:
        module, planned = run.example.module, {node.name for node in run.piece.nodes}
        nodes = {
            node.name: node
            for node in module.graph.nodes
            if node.op == "call_function" and node.meta.get(ORIGINAL) in planned
        }
        if run.graph is None or not nodes:
            kernels.append([])
            continue
        key = module, *(getattr(value, "shape", value) for value in run.example.inputs)
        if key not in timed:
            timed[key] = run.kernel_times(for_target(run.example.region(), run.target), calls)
        kernels.append(attribute(timed[key], nodes, positions[run.graph], run.piece.name))
    return kernels
