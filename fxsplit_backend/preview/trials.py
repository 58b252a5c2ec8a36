"""Lowers, runs and checks each acc piece once, while the host's results carry the model on."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined
from fxsplit_backend.graph.values import acts_on_the_world, is_weight, tensors_of, value_of
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.plan.cut import cut
from fxsplit_backend.runtime.boundary import Boundary
from fxsplit_backend.target import Spec, Target
from fxsplit_backend.targets.build import Example, Fault, build
from fxsplit_backend.verify.check import try_out

Trial = dict[str, Any]


def with_trials(
    plan: Plan, options: Options, outcomes: dict[Hashable, Trial]
) -> Callable[..., Any]:
    """The graph as a function, whose first call adds an outcome for each acc piece."""
    module = cut(plan, return_tuple=True)
    for piece in plan.pieces:
        part = module.get_submodule(piece.name)
        run = (
            _on_host(part) if piece.target is None else _with_trial(piece, part, options, outcomes)
        )
        delattr(module, piece.name)
        setattr(module, piece.name, run)
    return module.forward


def _on_host(module: Any) -> Callable[..., Any]:
    return for_the_host(module).forward


def _with_trial(
    piece: Piece, module: Any, options: Options, outcomes: dict[Hashable, Trial]
) -> Callable[..., Any]:
    target = piece.target
    assert target is not None
    boundary, on_host = Boundary(module, target), _on_host(module)

    def run(*args: Any) -> Any:
        if piece.identity not in outcomes:
            with without_modes():
                outcomes[piece.identity] = _try(
                    target, boundary.core, boundary.enter(args), options
                )
        return on_host(*args)

    return run


def _try(target: Target, core: GraphModule, args: Sequence[Any], options: Options) -> Trial:
    if any(tensor.is_meta for node in core.graph.nodes for tensor in tensors_of(node)):
        return _outcome("skipped", "meta tensors have no values to run on")
    if any(map(acts_on_the_world, core.graph.nodes)):
        return _outcome("skipped", "it has a side effect, which would happen twice")
    freeze = options.freeze_weights and target.freezes_weights
    placeholders = core.graph.find_nodes(op="placeholder")
    frozen = {
        position: args[position].detach()
        for position, node in enumerate(placeholders)
        if freeze and is_weight(node) and isinstance(value_of(node), torch.Tensor)
    }
    example, start = Example(core, args, frozen), time.perf_counter()
    engine = build(example.region(), Spec(target))
    seconds = time.perf_counter() - start
    match try_out(engine, example):
        case Fault() as fault:
            return _outcome("failed", f"it {fault}", seconds)
        case Declined() as declined:
            return _outcome("declined", str(declined), seconds)
    return _outcome("passed", None, seconds)


def _outcome(outcome: str, detail: str | None, seconds: float | None = None) -> Trial:
    return {"outcome": outcome, "detail": detail, "lower_seconds": seconds}
