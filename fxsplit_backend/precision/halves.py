"""Chooses the `Spec` with the most layers in a lower precision that keeps within the tolerance."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.errors import Declined
from fxsplit_backend.plan import Plan
from fxsplit_backend.target import INTEGER_BITS, Precision, Spec
from fxsplit_backend.targets.build import Engine, Example, Fault, build, for_target
from fxsplit_backend.verify.measures import precision_error

#: Half precision costs more than this, unless the call's results hide it.
_LEAST_ERROR = 1e-6


@dataclass(frozen=True)
class Choice:
    """`engine` is None if no layer is lowered. `note` and `layers` go in the report."""

    engine: Engine | None
    note: dict[str, Any]
    warnings: Sequence[str] = ()
    layers: Sequence[dict[str, Any]] = ()


def shares_of_tolerance(plan: Plan, precision: Precision | None) -> dict[str, float]:
    """By the acc pieces' names. Rounding to integers is noise, whose squares add up, so there each
    piece gets the root of its share of the work."""
    pieces = [piece for piece in plan.pieces if piece.target is not None]
    if precision not in INTEGER_BITS:
        return {piece.name: 1 / len(pieces) for piece in pieces}
    work = {piece.name: piece.flops + 1 for piece in pieces}
    return {name: math.sqrt(own / sum(work.values())) for name, own in work.items()}


def choose_parts(spec: Spec, example: Example, tolerance: float, share: float) -> Choice:
    """For half precision. `tolerance` is the piece's `share` of the graph's."""
    ability = spec.target.abilities.low_precision
    assert ability is not None
    if not (layers := ability.parts_of_layers(for_target(example.region(), spec.target))):
        return unchanged("it has no linear layer or convolution")
    want = example.on_host()

    def attempt(parts: frozenset[int], keep: bool = True) -> tuple[Any, float]:
        """An engine and its error, or why there are no results and an infinite error."""
        cache = spec.cache if keep else None
        engine = build(example.region(), dataclasses.replace(spec, reduced=parts, cache=cache))
        got = engine if isinstance(engine, Fault) else engine.run(example.inputs)
        if isinstance(got, Declined | Fault):
            return got, math.inf
        return engine, max(map(precision_error, got, want), default=0)

    parts = frozenset(layers)
    engine, error = attempt(parts)
    if isinstance(engine, Fault):
        return stays(f"in {spec.precision} it {engine}")
    if isinstance(engine, Declined):
        return stays(f"the call that would measure its error is left to the host ({engine})")
    if (whole_error := error) < _LEAST_ERROR:
        return stays("its first call cannot show the error, as with integers out")
    if error > tolerance and len(parts) > 1:
        alone = {part: attempt(frozenset([part]), keep=False)[1] for part in sorted(parts)}
        for parts in _shrinking(alone, tolerance):
            engine, error = attempt(parts)
            if error <= tolerance:
                break
    if error > tolerance:
        whose = "the" if share == 1 else "this piece's share of the"
        return stays(
            f"{spec.precision} gives an error of {whole_error:.2e}, and {whose} tolerance is "
            f"{tolerance:.2e}"
            if whole_error < math.inf
            else f"{spec.precision} changes an integer, a boolean or an infinity"
        )
    reduced = sum(part in parts for part in layers) / len(layers)
    found = {"used": spec.precision, "share_of_layers": reduced, "error": error}
    return Choice(engine, {**found, "tolerance": tolerance})


def _shrinking(alone: dict[int, float], tolerance: float) -> list[frozenset[int]]:
    """Sets of the least sensitive parts, from the largest whose errors may add up to fit."""
    ranked = sorted(alone, key=alone.__getitem__)
    sets = [frozenset(ranked[:count]) for count in range(len(ranked) - 1, 0, -1)]
    return [s for s in sets if math.hypot(*(alone[part] for part in s)) <= 1.5 * tolerance]


def unchanged(because: str, *warnings: str) -> Choice:
    return Choice(None, {"used": "unchanged", "because": because}, warnings)


def stays(because: str) -> Choice:
    warning = (
        f"A piece stays in float32: {because}. fxsplit_backend.record() shows each piece's "
        "precision."
    )
    return Choice(None, {"used": "float32", "because": because}, [warning])
