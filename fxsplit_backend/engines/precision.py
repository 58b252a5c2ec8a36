"""Chooses the `Spec` with the most layers in a lower precision that keeps within the tolerance."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.engines.build import Engine, Example, Fault, build
from fxsplit_backend.errors import Declined
from fxsplit_backend.target import Precision, Spec
from fxsplit_backend.targets.extras import ReducesPrecision

#: Half precision costs more than this, unless the call's results hide it.
_LEAST_ERROR = 1e-6


@dataclass(frozen=True)
class Goal:
    """The acc pieces of a graph share `tolerance`, and this one has `share` of it.

    `error` measures an engine's result against the host's.
    """

    precision: Precision
    tolerance: float
    share: float
    error: Callable[[Any, Any], float]


@dataclass(frozen=True)
class Choice:
    """`engine` is None if no layer is lowered. `note` goes in the report."""

    engine: Engine | None
    note: dict[str, Any]
    warning: str | None = None


def choose_precision(example: Example, spec: Spec, goal: Goal) -> Choice | Fault:
    target = spec.target
    if not isinstance(target, ReducesPrecision):
        return _unused(goal, f"the {target.name} target cannot lower its precision")
    try:
        if obstacle := target.precision_obstacle(goal.precision):
            return _unused(goal, obstacle)
        layers = target.parts_of_layers(example.region())
    except Exception as error:
        return Fault.raised("lower", error)
    if not layers:
        because = "it has no linear layer or convolution"
        return Choice(None, {"used": "unchanged", "because": because})
    try:
        return _search(example, dataclasses.replace(spec, precision=goal.precision), goal, layers)
    except _NoMeasure as stop:
        if isinstance(stop.cause, Fault):
            return stop.cause
        return _stays(f"the call that would measure its error is left to the host ({stop.cause})")


class _NoMeasure(Exception):
    """Ends the search at an engine that gives no results."""

    def __init__(self, cause: Declined | Fault) -> None:
        self.cause = cause


def _search(example: Example, spec: Spec, goal: Goal, layers: list[int]) -> Choice:
    """`layers` has each layer's part."""
    want = example.module.forward(*example.args)
    tolerance = goal.tolerance * goal.share

    def attempt(parts: frozenset[int], keep: bool = True) -> tuple[Engine, float]:
        cache = spec.cache if keep else None
        engine = build(example.region(), dataclasses.replace(spec, reduced=parts, cache=cache))
        if isinstance(engine, Fault):
            raise _NoMeasure(engine)
        got = engine.run(example.inputs)
        if isinstance(got, Declined | Fault):
            raise _NoMeasure(got)
        return engine, max(map(goal.error, got, want), default=0)

    parts = frozenset(layers)
    engine, error = attempt(parts)
    if (whole_error := error) < _LEAST_ERROR:
        return _stays("its first call cannot show the error, as with zeros in or integers out")
    if error > tolerance and len(parts) > 1:
        alone = {part: attempt(frozenset([part]), keep=False)[1] for part in sorted(parts)}
        for parts in _shrinking(alone, tolerance):
            engine, error = attempt(parts)
            if error <= tolerance:
                break
    if error > tolerance:
        whose = "the" if goal.share == 1 else "this piece's share of the"
        return _stays(
            f"{goal.precision} gives an error of {whole_error:.2e}, and {whose} tolerance is "
            f"{tolerance:.2e}"
            if whole_error < math.inf
            else f"{goal.precision} changes an integer, a boolean or an infinity"
        )
    share = sum(part in parts for part in layers) / len(layers)
    found = {"used": goal.precision, "share_of_layers": share, "error": error}
    return Choice(engine, {**found, "tolerance": tolerance})


def _shrinking(alone: dict[int, float], tolerance: float) -> list[frozenset[int]]:
    """Sets of the least sensitive parts, from the largest whose errors may add up to fit."""
    ranked = sorted(alone, key=alone.__getitem__)
    sets = [frozenset(ranked[:count]) for count in range(len(ranked) - 1, 0, -1)]
    return [s for s in sets if math.hypot(*(alone[part] for part in s)) <= 1.5 * tolerance]


def _unused(goal: Goal, because: str) -> Choice:
    warning = f"precision={goal.precision!r} is not used, and float32 stays float32: {because}."
    return Choice(None, {"used": "unchanged", "because": because}, warning)


def _stays(because: str) -> Choice:
    warning = (
        f"A piece stays in float32: {because}. fxsplit_backend.record() shows each piece's "
        "precision."
    )
    return Choice(None, {"used": "float32", "because": because}, warning)
