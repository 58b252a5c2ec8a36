"""Lowers a piece as the options ask: through the cache, and in as low a precision as they allow."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend.errors import warn
from fxsplit_backend.options import Options
from fxsplit_backend.runtime.compare import relative_error
from fxsplit_backend.target import Region, Target
from fxsplit_backend.targets.extras import PARTS, ExtendedRegion, ReducesPrecision

Engine = Callable[..., Any]


class Measured:
    """An engine that has been compared with the host already, against the user's own tolerance."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __call__(self, *args: Any) -> Any:
        return self._engine(*args)


class Lowering:
    """`share` is this piece's share of the tolerance. `note` puts a fact in the report."""

    def __init__(
        self, target: Target, options: Options, share: float, note: Callable[[str, Any], None]
    ) -> None:
        self._target, self._options, self._note = target, options, note
        self._tolerance = options.tolerance * share

    def lower(self, region: Region) -> Engine:
        start = time.perf_counter()
        extended = ExtendedRegion(
            region.module, region.example_inputs, cache=self._options.cache, note=self._note
        )
        engine = self._reduced(extended) or self._target.lower(extended)
        self._note("lowering_seconds", round(time.perf_counter() - start, 3))
        return engine

    def _reduced(self, region: ExtendedRegion) -> Engine | None:
        precision, target = self._options.precision, self._target
        if precision is None:
            return None
        obstacle: str | None = f"the {target.name} target cannot lower its precision"
        if isinstance(target, ReducesPrecision):
            obstacle = target.precision_obstacle(precision)
        if obstacle is not None:
            self._note("precision", {"used": "unchanged", "because": obstacle})
            warn(f"precision={precision!r} is not used, and float32 stays float32: {obstacle}.")
            return None
        want = region.module(*region.example_inputs)
        region = dataclasses.replace(region, precision=precision)

        def attempt(parts: frozenset[int], keep: bool = True) -> tuple[Engine, float]:
            cache = region.cache if keep else None
            engine = target.lower(dataclasses.replace(region, reduced=parts, cache=cache))
            return engine, _error(engine(*region.example_inputs), want)

        parts = frozenset(range(PARTS))
        engine, error = attempt(parts)
        if whole_error := (error if error > self._tolerance else None):
            alone = {part: attempt(frozenset([part]), keep=False)[1] for part in parts}
            for parts in _shrinking(alone, self._tolerance):
                engine, error = attempt(parts)
                if error <= self._tolerance:
                    break
        if error > self._tolerance:
            because = f"{precision} gives an error of {whole_error:.1e}"
            self._note("precision", {"used": "float32", "because": because})
            warn(
                f"A piece stays in float32: {because}, and its tolerance is {self._tolerance:.1e}."
            )
            return None
        found = {"used": precision, "share_of_layers": len(parts) / PARTS, "error": error}
        self._note("precision", {**found, "tolerance": self._tolerance})
        return Measured(engine)


def _shrinking(alone: dict[int, float], tolerance: float) -> list[frozenset[int]]:
    """Sets of the least sensitive parts, from the largest whose errors may add up to fit."""
    ranked = sorted(alone, key=alone.__getitem__)
    sets = [ranked[:count] for count in range(len(ranked) - 1, 0, -1)]
    fitting = [s for s in sets if sum(alone[part] ** 2 for part in s) ** 0.5 <= 1.5 * tolerance]
    # A part with no layer in it has no error, and is no gain.
    return [frozenset(s) for s in fitting if alone[s[-1]] > 1e-5]


def _error(got: Sequence[Any], want: Sequence[Any]) -> float:
    """The worst result's difference: in the maximum norm or the Euclidean, whichever is larger."""
    errors = [0.0]
    for mine, theirs in zip(got, want, strict=True):
        if theirs.is_floating_point() and theirs.any() and theirs.isfinite().all():
            difference, size = mine.double() - theirs, theirs.double()
            for order in (2, torch.inf):
                ratio = torch.linalg.vector_norm(difference, order) / torch.linalg.vector_norm(
                    size, order
                )
                errors.append(float(ratio.nan_to_num(torch.inf, torch.inf)))
        else:
            errors.append(relative_error(mine, theirs))
    return max(errors)
