"""Warns of a model of which no node reaches the target that its user has named first."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

from fxsplit_backend import _torch
from fxsplit_backend._torch.profiler import after_compiled_call
from fxsplit_backend.errors import WarnOnce
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.graph.work import flops
from fxsplit_backend.plan import Plan, Refusal
from fxsplit_backend.plan.what_if import WhatIf
from fxsplit_backend.report.ranking import fixing_sizes

#: The user has asked for these, or they follow from another refusal.
_NO_SURPRISE = ("exclude_ops", "exclude_modules", "views")


@dataclass
class _Seen:
    """Of one model. `new` are the plans that the call under way has made."""

    new: list[Plan] = field(default_factory=list)
    has_reached: bool = False
    warn: WarnOnce = field(default_factory=WarnOnce)


_seen = weakref.WeakKeyDictionary[Any, _Seen]()


def warn_if_unreached(captured: CapturedGraph, plan: Plan, *, follows_a_break: bool) -> None:
    """Another graph of the same call may reach the target, so the verdict waits for its end.

    Outside a call, as in `load`, only a graph that is a whole model is judged.
    """
    if captured.options.targets == "auto" or captured.kind == "backward":
        return
    context = _torch.compile_context()
    seen = _Seen() if context is None else _seen.setdefault(context, _Seen())
    seen.new.append(plan)
    judge = functools.partial(_judge, captured, seen)
    if not after_compiled_call(judge) and not (captured.graph_break or follows_a_break):
        judge()


def _judge(captured: CapturedGraph, seen: _Seen) -> None:
    plans, seen.new = seen.new, []
    if any(piece.target is plan.targets[0] for plan in plans for piece in plan.pieces):
        seen.has_reached = True
        return
    refusals = [(*weightiest, plan) for plan in plans if (weightiest := _weightiest(plan))]
    if not refusals:
        return
    _, refusal, plan = max(refusals, key=lambda each: each[0])
    is_for_sizes = WhatIf(plan).cause_of(refusal) == "symbolic_sizes"
    if seen.has_reached and not is_for_sizes:
        return
    remedy = "fxsplit_backend.preview lists all that it refuses"
    if is_for_sizes:
        remedy = f"It would take that at fixed sizes, so {fixing_sizes(captured.model._asdict())}"
    seen.warn(
        f"No node of {captured.model.name} reaches {refusal.target}"
        f"{' at its new shapes' * seen.has_reached}: {refusal}. {remedy}."
    )


def _weightiest(plan: Plan) -> tuple[tuple[bool, int], Refusal] | None:
    """Of the first target's refusals. Those that it gave itself come first."""
    nodes = {node.name: node for node in plan.graph.graph.nodes}
    found = [
        ((refusal.rule == "target", flops(nodes[refusal.node])), refusal)
        for refusal in plan.refusals
        if refusal.target == plan.targets[0].name and refusal.rule not in _NO_SURPRISE
    ]
    is_asked_for = any(refusal.rule.startswith("exclude") for refusal in plan.refusals)
    own = [each for each in found if each[1].rule == "target" or not is_asked_for]
    return max(own, key=lambda each: each[0], default=None)
