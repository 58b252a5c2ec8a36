"""Finds the fastest mix of integer recipes that keeps the tolerance.

The survey predicts each option's noise, which orders the mixes from bold to safe. Real engines on
real calls then say where in that order the tolerance lies.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.engines.build import Engine, Example, Fault, build
from fxsplit_backend.engines.calibration import Calibration
from fxsplit_backend.engines.precision import Measure
from fxsplit_backend.errors import Declined
from fxsplit_backend.ir.quantization.layers import Layer, layers_of
from fxsplit_backend.ir.quantization.survey import Option, options_of, ranges_of
from fxsplit_backend.target import INTEGER_BITS, Spec
from fxsplit_backend.targets.ir_target import IrTarget

Chosen = Mapping[str, Option]

#: The search ends once a mix has passed and so many were built, or in any case at twice as many.
_BUILDS = 4
#: Or once a bolder mix would add less than this share to the saving.
_NO_GAIN = 0.015
#: The first guess of the measured error over the predicted one.
_FIRST_RATIO = 2.0
#: The logarithm of the error varies by about this from call to call. It counts as two calls.
_USUAL_SPREAD = 0.15
#: Standard deviations, and the multiple of the tolerance that they have to keep: about one call in
#: forty is over the tolerance, and one in a thousand over 1.25 times it.
_MARGINS = ((2.0, 1.0), (3.1, 1.25))


@dataclass(frozen=True)
class Trial:
    """`errors` has one for each measured call. Without an engine, no layer is quantized."""

    calibration: Calibration
    engine: Engine | None
    errors: Sequence[float]


class Search:
    """For one piece with one set of weights. Errors are measured on the `measured` calls."""

    def __init__(
        self, spec: Spec, measured: Sequence[Example], tolerance: float, measure: Measure
    ) -> None:
        assert isinstance(spec.target, IrTarget)
        self._spec, self._kernels = spec, spec.target.integer_kernels()
        self._measured, self._tolerance, self._measure = measured, tolerance, measure
        self._wanted = [call.module.forward(*call.args) for call in measured]
        self._program = spec.target.program_for(measured[0].region())[0]
        self.layers: dict[str, Layer] = layers_of(self._program)

    def afresh(self, calibrating: Sequence[Example]) -> Trial | Fault:
        ranges = ranges_of(self._program, self.layers, [call.inputs for call in calibrating])
        precision = str(self._spec.precision)
        blank = Calibration(precision, self._tolerance, len(calibrating), ranges, {}, {})
        return self._best(self._surveyed(blank), math.inf)

    def again(self, earlier: Calibration) -> Trial | Fault:
        """The earlier mix if it still keeps the tolerance, or else a safer one."""
        if earlier.tolerance != self._tolerance:
            earlier = dataclasses.replace(earlier, tolerance=self._tolerance)
            return self._best(self._surveyed(earlier), math.inf)
        trial = self._attempt(earlier, keep=True)
        if isinstance(trial, Fault) or max(trial.errors, default=0) <= self._tolerance:
            return trial
        surveyed = self._surveyed(earlier)
        now = [
            option.noise
            for name, options in surveyed.options.items()
            for option in options
            if name in earlier.chosen and option.recipe == earlier.chosen[name].recipe
        ]
        return self._best(surveyed, sum(now))

    def _surveyed(self, earlier: Calibration) -> Calibration:
        """An option that was surveyed before keeps its saving, and the larger of its noises."""
        bits, calls = INTEGER_BITS[earlier.precision], [call.inputs for call in self._measured]
        found = options_of(self._program, self.layers, earlier.ranges, self._kernels, bits, calls)
        for name, options in found.items():
            known = {option.recipe: option for option in earlier.options.get(name, ())}
            pairs = ((known.get(new.recipe, new), new) for new in options)
            found[name] = [Option(o.recipe, max(o.noise, n.noise), o.saving) for o, n in pairs]
        return dataclasses.replace(earlier, options=found)

    def _best(self, calibration: Calibration, too_noisy: float) -> Trial | Fault:
        best = Trial(dataclasses.replace(calibration, chosen={}), None, ())
        budget = (self._tolerance / _FIRST_RATIO) ** 2
        for builds in range(2 * _BUILDS):
            chosen = within(calibration.options, min(budget, 0.9 * too_noisy))
            gains = _saving(chosen) > (1 + _NO_GAIN) * _saving(best.calibration.chosen)
            if not gains or (best.engine is not None and builds >= _BUILDS):
                break
            trial = self._attempt(dataclasses.replace(calibration, chosen=chosen), keep=False)
            if isinstance(trial, Fault):
                return trial
            noise, excess = _noise(chosen), likely_worst(trial.errors) / self._tolerance
            best, too_noisy = (trial, too_noisy) if excess <= 1 else (best, noise)
            budget = noise * min(max(0.97 / max(excess, 1e-3), 0.25), 10) ** 2
            if best.engine is not None and budget <= _noise(best.calibration.chosen) and excess > 1:
                budget = math.sqrt(_noise(best.calibration.chosen) * too_noisy)
        return best

    def _attempt(self, calibration: Calibration, *, keep: bool) -> Trial | Fault:
        if not calibration.chosen:
            return Trial(calibration, None, ())
        cache = self._spec.cache if keep else None
        spec = dataclasses.replace(self._spec, mix=calibration.mix, cache=cache)
        if isinstance(engine := build(self._measured[0].region(), spec), Fault):
            return engine
        errors = []
        for call, want in zip(self._measured, self._wanted, strict=True):
            got: Any = engine.run(call.inputs)
            if isinstance(got, Fault):
                return got
            wrong = isinstance(got, Declined)
            errors.append(math.inf if wrong else max(map(self._measure, got, want), default=0))
        return Trial(calibration, engine, errors)


def likely_worst(errors: Sequence[float]) -> float:
    """What few later calls will exceed, if errors are log-normal. Fewer widen the margin."""
    if not 0 < (worst := max(errors)) < math.inf:
        return worst
    logs = [math.log(max(error, worst / 10)) for error in errors]
    mean, count = statistics.fmean(logs), len(logs)
    variance = (sum((x - mean) ** 2 for x in logs) + 2 * _USUAL_SPREAD**2) / (count + 1)
    spread = math.sqrt(variance * (1 + 1 / count))
    return max(worst, *(math.exp(mean + k * spread) / multiple for k, multiple in _MARGINS))


def within(options: Mapping[str, Sequence[Option]], budget: float) -> Chosen:
    """About the largest saving whose noises add up to no more than `budget`.

    Each step makes the change that saves most for its noise, among those that still fit.
    """
    chosen: dict[str, Option] = {}

    def step(name: str) -> tuple[float, Option] | None:
        noise, saving = (chosen[name].noise, chosen[name].saving) if name in chosen else (0, 0)
        fitting = (o for o in options[name] if o.saving > saving and o.noise - noise <= budget)
        rated = (((o.noise - noise) / (o.saving - saving), o) for o in fitting)
        return min(rated, key=lambda pair: pair[0], default=None)

    steps = {name: found for name in options if (found := step(name))}
    while steps:
        name = min(steps, key=lambda name: steps[name][0])
        option = steps.pop(name)[1]
        if (more := option.noise - (chosen[name].noise if name in chosen else 0)) <= budget:
            chosen[name], budget = option, budget - more
        if found := step(name):
            steps[name] = found
    return chosen


def _noise(chosen: Chosen) -> float:
    return sum(option.noise for option in chosen.values())


def _saving(chosen: Chosen) -> float:
    return sum(option.saving for option in chosen.values())
