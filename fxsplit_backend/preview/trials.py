"""Lowers, runs and checks each acc piece once, while the host's results carry the model on."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend.errors import Declined
from fxsplit_backend.graph.values import acts_on_the_world, is_weight, tensors_of, value_of
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.plan.cut import cut
from fxsplit_backend.runtime import trial
from fxsplit_backend.runtime.boundary import separate
from fxsplit_backend.runtime.recording import identity
from fxsplit_backend.target import Target

Outcome = dict[str, Any]


def with_trials(
    plan: Plan, options: Options, outcomes: dict[Hashable, Outcome]
) -> Callable[..., Any]:
    """The graph as a function, whose first call adds an outcome for each acc piece."""
    module = cut(plan, return_tuple=True)
    for piece in plan.pieces:
        if piece.target is not None:
            shell = _on_trial(piece, module.get_submodule(piece.name), options, outcomes)
            setattr(module, piece.name, shell)
    return module.forward


def _on_trial(
    piece: Piece, module: Any, options: Options, outcomes: dict[Hashable, Outcome]
) -> GraphModule:
    target, key = piece.target, identity(piece)
    assert target is not None

    def compute(*args: Any) -> Sequence[Any]:
        if key not in outcomes:
            outcomes[key] = _try(target, core, args, options)
        return core.forward(*args)

    shell, core = separate(module, target, compute)
    return shell


def _try(target: Target, core: GraphModule, args: Sequence[Any], options: Options) -> Outcome:
    if any(tensor.is_meta for node in core.graph.nodes for tensor in tensors_of(node)):
        return _outcome("skipped", "meta tensors have no values to run on")
    if any(map(acts_on_the_world, core.graph.nodes)):
        return _outcome("skipped", "it has a side effect, which would happen twice")
    freeze = options.freeze_weights and target.freezes_weights
    placeholders = core.graph.find_nodes(op="placeholder")
    frozen = {
        position: args[position].detach().clone()
        for position, node in enumerate(placeholders)
        if freeze and is_weight(node) and isinstance(value_of(node), torch.Tensor)
    }
    want = trial.run_on_host(core, args)
    start = time.perf_counter()
    engine = trial.lower(target, core, frozen, args)
    seconds = time.perf_counter() - start
    if isinstance(engine, trial.Fault):
        return _outcome("failed", f"it {engine}", seconds)
    try:
        with trial.RandomState(core):
            result = trial.check(engine, core, frozen, args, want)
    except Declined as declined:
        return _outcome("declined", str(declined), seconds)
    if isinstance(result, trial.Fault):
        return _outcome("failed", f"it {result}", seconds)
    return _outcome("passed", None, seconds)


def _outcome(outcome: str, detail: str | None, seconds: float | None = None) -> Outcome:
    return {"outcome": outcome, "detail": detail, "lower_seconds": seconds}
