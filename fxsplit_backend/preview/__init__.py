"""The plan of a real run, from one call on the host that leaves no trace."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.eager_layers import forbidding_eager_layers
from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend._torch.isolated_compile import isolated_compile
from fxsplit_backend._torch.tracing import meta_constants
from fxsplit_backend.frontend import aten
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.options import Options
from fxsplit_backend.plan import make_plan
from fxsplit_backend.plan.tracker import track
from fxsplit_backend.preview.trials import with_trials
from fxsplit_backend.report import DEFAULT_BANDWIDTH, Report
from fxsplit_backend.report.recording import Recording
from fxsplit_backend.report.report import reporting
from fxsplit_backend.runtime.events import GraphNotes
from fxsplit_backend.targets.registry import targets_for
from fxsplit_backend.weights.saved_state import SavedState

__all__ = ["preview"]


def preview(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    mode: str | None = None,
    dynamic: bool | None = None,
    bandwidth: float = DEFAULT_BANDWIDTH,
    trial: bool = False,
) -> Report:
    """The report that `torch.compile(model, backend="fxsplit")(*args, **kwargs)` would give.

    `options`, `mode` and `dynamic` are torch.compile's, and the grad mode is the caller's. The
    model runs once, on the host; its state, its inputs and the random state are then put back.
    Nothing is lowered unless `trial` asks to lower, run and check each acc piece. `bandwidth` is
    that of the link to an engine, in bytes a second.
    """
    if not callable(model):
        raise TypeError(f"preview takes a module or a function, not a {type(model).__name__}")
    if isinstance(args, Mapping):
        raise TypeError("preview's args is a dict: pass it as kwargs, or as args=(the_dict,)")
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    kwargs = dict(kwargs or {})
    settings = parse_options(options, mode)
    recording = Recording()
    trials: dict[Hashable, dict[str, Any]] = {}

    def plan_only(captured: CapturedGraph) -> Callable[[list[Any]], Any]:
        targets = targets_for(captured.graph, captured.kind, settings)
        plan, notes = make_plan(captured.graph, targets, settings), GraphNotes(captured)
        for piece in plan.pieces:
            if piece.target is not None:
                notes.pieces[piece.identity] = _left_to_a_real_run(settings)
        if trial:
            forward = with_trials(plan, settings, trials)
        else:
            track(plan)  # As cutting would.
            forward = for_the_host(captured.graph).forward

        def run(inputs: list[Any]) -> Any:
            with recording.graph_runs(notes, plan):
                results = forward(*inputs)
            recording.graph_ran(notes, plan, ())
            return results

        return run

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = aten.for_each_aten_graph(graph, inputs, settings, plan_only)

        def run(*inputs: Any) -> Any:
            state.add_tensors(inputs)  # Whatever the graph reaches by ways that a search cannot.
            return compiled(*inputs)

        return run

    if isinstance(model, torch.nn.Module) and any(
        map(torch.nn.parameter.is_lazy, model.parameters())
    ):
        model = copy.deepcopy(model)  # A lazy module's first call cannot be undone.
    with (
        reporting(recording, bandwidth, trials) as report,
        SavedState(model, args, kwargs) as state,
        isolated_compile(model, backend, dynamic) as compiled,
        meta_constants(state.has_meta_tensors),
        forbidding_eager_layers() if settings.require_full else contextlib.nullcontext(),
    ):
        compiled(*args, **kwargs)
    if settings.report is not None:
        report.save(settings.report)
    return report


def _left_to_a_real_run(options: Options) -> dict[str, str]:
    notes = {}
    if options.autotune:
        notes["autotune"] = "not timed in a preview; a real run may move this piece"
    if options.precision is not None:
        notes["precision"] = "not measured in a preview; a real run decides on its first call"
    return notes
