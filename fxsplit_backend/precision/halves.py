"""Chooses the `Spec` with the most layers in a lower precision that keeps within the tolerance."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.plan import Plan
from fxsplit_backend.precision.bench import Bench, Measured, likely_worst
from fxsplit_backend.target import INTEGER_BITS, Precision, Spec
from fxsplit_backend.targets.build import Engine, Example, Fault, for_target
from fxsplit_backend.verify.envelope import Envelope

#: Half precision costs more than this, unless the call's results hide it.
_LEAST_ERROR = 1e-6


@dataclass(frozen=True)
class Choice:
    """`engine` is None if no layer is lowered. `note` and `layers` go in the report."""

    engine: Engine | None
    note: dict[str, Any]
    warnings: Sequence[str] = ()
    layers: Sequence[dict[str, Any]] = ()
    #: The kinds of call on which the engine has kept the tolerance.
    envelope: Envelope | None = None


def shares_of_tolerance(plan: Plan, precision: Precision | None) -> dict[str, float]:
    """By the acc pieces' names. Rounding to integers is noise, whose squares add up, so there each
    piece gets the root of its share of the work."""
    pieces = [piece for piece in plan.pieces if piece.target is not None]
    if precision not in INTEGER_BITS:
        return {piece.name: 1 / len(pieces) for piece in pieces}
    work = {piece.name: piece.flops + 1 for piece in pieces}
    return {name: math.sqrt(own / sum(work.values())) for name, own in work.items()}


def choose_parts(
    spec: Spec, calls: Sequence[Example], tolerance: float, share: float, too_bold: frozenset[int]
) -> Choice:
    """For half precision. `tolerance` is the piece's `share` of the graph's.

    If the parts in `too_bold` have failed in service, only some of those are taken.
    """
    ability = spec.target.abilities.low_precision
    assert ability is not None
    if not (layers := ability.parts_of_layers(for_target(calls[0].region(), spec.target))):
        return unchanged("it has no linear layer or convolution")
    bench = Bench(calls)

    def attempt(parts: frozenset[int], *, is_a_probe: bool = False) -> Measured | Fault:
        """A probe runs only the hardest calls."""
        own = dataclasses.replace(spec, reduced=parts, cache=None if is_a_probe else spec.cache)
        return bench.measure(own, limit=-1 if is_a_probe else math.inf)

    def expected(found: Measured | Fault) -> float:
        return math.inf if isinstance(found, Fault) else likely_worst(found.errors)

    parts = too_bold or frozenset(layers)
    if isinstance(whole := attempt(parts), Fault):
        return stays(f"in {spec.precision} it {whole}")
    if (whole_error := max(whole.errors)) < _LEAST_ERROR:
        return stays("its calls cannot show the error, as with integers out")
    found: Measured | Fault = whole
    if expected(found) > tolerance and len(parts) > 1:
        hardest = ((part, attempt(frozenset([part]), is_a_probe=True)) for part in sorted(parts))
        alone = {p: math.inf if isinstance(m, Fault) else max(m.errors) for p, m in hardest}
        for parts in _shrinking(alone, tolerance):
            if expected(found := attempt(parts)) <= tolerance:
                break
    if isinstance(found, Fault) or expected(found) > tolerance:
        whose = "the" if share == 1 else "this piece's share of the"
        return stays(
            f"{spec.precision} gives an error of {whole_error:.2e}, up to {expected(whole):.2e} is "
            f"to be expected, and {whose} tolerance is {tolerance:.2e}"
            if whole_error < math.inf
            else f"{spec.precision} changes an integer, a boolean or an infinity"
        )
    note = {
        "used": spec.precision,
        "share_of_layers": sum(part in parts for part in layers) / len(layers),
        "error": max(found.errors),
        "tolerance": tolerance,
        "calls_calibrated": len(calls) if len(calls) > 1 else 0,
    }
    return Choice(found.engine, note, envelope=found.envelope)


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
