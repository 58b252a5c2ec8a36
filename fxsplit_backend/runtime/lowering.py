"""Lowers a piece as the options ask: through the cache, and in as low a precision as they allow."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from fxsplit_backend.errors import Declined
from fxsplit_backend.options import Options
from fxsplit_backend.target import Region, Target
from fxsplit_backend.targets.extras import ExtendedRegion, ReducesPrecision
from fxsplit_backend.verify.compare import relative_error

Engine = Callable[..., Any]

#: Values from this size on that the engine gets right are masks, and would hide any error.
_MASK = 1e4
#: Half precision costs more than this, unless the call's results hide it.
_LEAST_ERROR = 1e-6


class Measured:
    """An engine that has been compared with the host already, against the user's own tolerance."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __call__(self, *args: Any) -> Any:
        return self._engine(*args)


@dataclasses.dataclass(frozen=True)
class Lowering:
    """`share` is this piece's share of the tolerance. `note` puts a fact in the report."""

    target: Target
    options: Options
    share: float
    note: Callable[[str, Any], None]
    warn: Callable[[str], None]

    def lower(self, region: Region) -> Engine:
        start = time.perf_counter()
        extended = ExtendedRegion(
            region.module, region.example_inputs, cache=self.options.cache, note=self.note
        )
        engine = self._reduced(extended) or self.target.lower(extended)
        self.note("lowering_seconds", round(time.perf_counter() - start, 3))
        return engine

    def _reduced(self, region: ExtendedRegion) -> Engine | None:
        precision, target = self.options.precision, self.target
        if precision is None:
            return None
        if not isinstance(target, ReducesPrecision):
            self._unused(f"the {target.name} target cannot lower its precision")
        elif obstacle := target.precision_obstacle(precision):
            self._unused(obstacle)
        elif layers := target.parts_of_layers(region):
            try:
                return self._search(dataclasses.replace(region, precision=precision), layers)
            except Declined as declined:
                self._stays(
                    f"the call that would measure its error is left to the host ({declined})"
                )
        else:
            because = "it has no linear layer or convolution"
            self.note("precision", {"used": "unchanged", "because": because})
        return None

    def _search(self, region: ExtendedRegion, layers: list[int]) -> Engine | None:
        """`layers` has each layer's part."""
        want = region.module(*region.example_inputs)
        tolerance = self.options.tolerance * self.share

        def attempt(parts: frozenset[int], keep: bool = True) -> tuple[Engine, float]:
            cache = region.cache if keep else None
            engine = self.target.lower(dataclasses.replace(region, reduced=parts, cache=cache))
            got = engine(*region.example_inputs)
            return engine, max((_error(*pair) for pair in zip(got, want, strict=True)), default=0)

        parts = frozenset(layers)
        engine, error = attempt(parts)
        if (whole_error := error) < _LEAST_ERROR:
            self._stays("its first call cannot show the error, as with zeros in or integers out")
            return None
        if error > tolerance and len(parts) > 1:
            alone = {part: attempt(frozenset([part]), keep=False)[1] for part in sorted(parts)}
            for parts in _shrinking(alone, tolerance):
                engine, error = attempt(parts)
                if error <= tolerance:
                    break
        if error > tolerance:
            whose = "the" if self.share == 1 else "this piece's share of the"
            self._stays(
                f"{region.precision} gives an error of {whole_error:.2e}, and {whose} tolerance is "
                f"{tolerance:.2e}"
                if whole_error < math.inf
                else f"{region.precision} changes an integer, a boolean or an infinity"
            )
            return None
        share = sum(part in parts for part in layers) / len(layers)
        found = {"used": region.precision, "share_of_layers": share, "error": error}
        self.note("precision", {**found, "tolerance": tolerance})
        return Measured(engine)

    def _unused(self, because: str) -> None:
        self.note("precision", {"used": "unchanged", "because": because})
        precision = self.options.precision
        self.warn(f"precision={precision!r} is not used, and float32 stays float32: {because}.")

    def _stays(self, because: str) -> None:
        self.note("precision", {"used": "float32", "because": because})
        self.warn(
            f"A piece stays in float32: {because}. fxsplit_backend.record() shows each piece's "
            "precision."
        )


def _shrinking(alone: dict[int, float], tolerance: float) -> list[frozenset[int]]:
    """Sets of the least sensitive parts, from the largest whose errors may add up to fit."""
    ranked = sorted(alone, key=alone.__getitem__)
    sets = [frozenset(ranked[:count]) for count in range(len(ranked) - 1, 0, -1)]
    return [s for s in sets if math.hypot(*(alone[part] for part in s)) <= 1.5 * tolerance]


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The difference in the maximum norm or the Euclidean, whichever is larger."""
    if not want.is_floating_point():  # Another index is not a nearby one.
        return 0.0 if torch.equal(got, want) else math.inf
    masks = ~(want.abs() < _MASK) & torch.isclose(got, want, rtol=1e-6, equal_nan=True)
    got, want = (tensor.double().masked_fill(masks, 0) for tensor in (got, want))
    if not want.any():
        return relative_error(got, want)
    norm = torch.linalg.vector_norm
    ratios = (norm(got - want, order) / norm(want, order) for order in (2, math.inf))
    return max(float(ratio.nan_to_num(math.inf, math.inf)) for ratio in ratios)
