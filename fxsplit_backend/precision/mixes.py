"""Finds the fastest mix of integer recipes that keeps the tolerance.

The survey predicts each option's noise, which orders the mixes from bold to safe. Real engines on
real calls then say where in that order the tolerance lies.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.errors import Declined
from fxsplit_backend.ir.quantization import survey
from fxsplit_backend.ir.quantization.layers import Layer, is_product, layers_of
from fxsplit_backend.ir.quantization.recipes import boldest, recipes_for
from fxsplit_backend.ir.quantization.survey import Option
from fxsplit_backend.precision import tokens
from fxsplit_backend.precision.calibration import Calibration
from fxsplit_backend.target import INTEGER_BITS, Spec
from fxsplit_backend.targets.build import Engine, Example, Fault, build
from fxsplit_backend.verify.measures import precision_error

Chosen = Mapping[str, Option]

#: The search ends once a mix has passed and so many were built, or in any case at twice as many.
_BUILDS = 4
#: No error is taken on for less than this share of the saving.
_NO_GAIN = 0.015
#: The first guess of the measured error over the predicted one.
_FIRST_RATIO = 1.4
#: The hardest calls are surveyed first, and later a few more on which a mix has failed.
_SURVEYED, _FURTHER_SURVEYS = 4, 2
#: A mix that fails on some call is taken to do this much worse on one that it has not seen.
_UNSEEN = 1.1
#: The logarithm of the error varies by about this from call to call. It counts as two calls.
_USUAL_SPREAD = 0.15
#: Standard deviations, and the multiple of the tolerance that they have to keep: about one call in
#: forty is over the tolerance, and one in a thousand over 1.25 times it.
_MARGINS = ((2.0, 1.0), (3.1, _NEVER := 1.25))


@dataclass(frozen=True)
class Trial:
    """`errors` has one for each call. Without an engine, no layer is quantized."""

    calibration: Calibration
    engine: Engine | None
    errors: Sequence[float]


class Search:
    """For one piece with one set of weights."""

    def __init__(self, spec: Spec, calls: Sequence[Example], tolerance: float) -> None:
        ability = spec.target.abilities.low_precision
        assert ability is not None and spec.precision is not None
        self._spec, self._kernels = spec, ability.integer_kernels()
        self._precision, self._tolerance = spec.precision, tolerance
        self._calls, self._wanted = calls, [call.on_host() for call in calls]
        #: The positions of the calls that did not calibrate.
        self._held_out = list(range(len(calls)))
        self._hardest_first, self._surveyed_calls = list(self._held_out), set[int]()
        self._program = ability.program_for(calls[0].region())[0]
        self.layers: dict[str, Layer] = layers_of(self._program)
        self.has_exact_layers = any(map(is_product, self._program.values())) and not self.layers

    def afresh(self) -> Trial | Fault:
        """Half of the calls calibrate while the mix is chosen, and in the end all do.

        A single call calibrates nothing, since none would be left to show the error.
        """
        blank = Calibration(self._precision, self._tolerance, 0, {}, {}, {})
        if len(self._calls) == 1:
            return self._best(self._surveyed(blank, [0]))
        seen = [survey.ranges_in(self._program, self.layers, c.inputs) for c in self._calls]
        calibrating, self._held_out = survey.unlike_halves(seen)
        ranges = survey.merged([seen[i] for i in calibrating])
        half = dataclasses.replace(blank, calls=len(seen), ranges=ranges)
        best = self._best(self._surveyed(half, self._hardest(half)))
        if isinstance(best, Fault) or best.engine is None:
            return best
        whole = dataclasses.replace(best.calibration, ranges=survey.merged(seen))
        final = self._attempt(whole, keep=True)
        if isinstance(final, Fault):
            return best
        if max(final.errors) > _NEVER * self._tolerance:  # So much is no effect of the ranges.
            surveyed = self._surveyed(best.calibration, self._hardest_first[:1])
            return self._best(surveyed, [whole.chosen])
        if self._excess(final) > 1:
            return best
        return Trial(whole, final.engine, list(map(max, best.errors, final.errors)))

    def on_tokens(self, engine: Engine) -> dict[str, float]:
        """For the report, if the piece ends in a language model's logits."""
        if (position := tokens.logits_among(self._calls[0].module)) is None:
            return {}
        runs: Any = (engine.run(call.inputs) for call in self._calls)
        served = (pair for pair in zip(runs, self._wanted, strict=True) if type(pair[0]) is tuple)
        pairs = [[tokens.last_rows(results[position]) for results in pair] for pair in served]
        return tokens.next_token(pairs) if pairs else {}

    def _hardest(self, calibration: Calibration) -> list[int]:
        """The calls to survey. A few tokens of some calls magnify an error many times over."""
        chosen = {}
        for name, layer in self.layers.items():
            settings = self._kernels, INTEGER_BITS[self._precision]
            if recipes := recipes_for(layer, *settings, is_calibrated=name in calibration.ranges):
                chosen[name] = Option(boldest(recipes), 0, 0)
        self._attempt(dataclasses.replace(calibration, chosen=chosen), keep=False, limit=math.inf)
        return self._hardest_first[:_SURVEYED]

    def again(self, earlier: Calibration) -> Trial | Fault:
        """The earlier mix if it still keeps the tolerance, or else a safer one."""
        if earlier.tolerance != self._tolerance:
            earlier = dataclasses.replace(earlier, tolerance=self._tolerance)
            return self._best(self._surveyed(earlier, self._hardest(earlier)))
        trial = self._attempt(earlier, keep=True)
        if isinstance(trial, Fault) or max(trial.errors, default=0) <= self._tolerance:
            return trial
        surveyed = self._surveyed(earlier, self._hardest_first[:_SURVEYED])
        return self._best(surveyed, [earlier.chosen])

    def _surveyed(self, earlier: Calibration, positions: Sequence[int]) -> Calibration:
        bits, calls = INTEGER_BITS[earlier.precision], [self._calls[i].inputs for i in positions]
        self._surveyed_calls.update(positions)
        settings = earlier.ranges, self._kernels, bits, calls, earlier.options
        options = survey.options_of(self._program, self.layers, *settings)
        return dataclasses.replace(earlier, options=options)

    def _best(self, calibration: Calibration, failed: Sequence[Chosen] = ()) -> Trial | Fault:
        """No mix is taken that is as noisy as one that has `failed`: it may have passed by luck."""
        passed = [Trial(dataclasses.replace(calibration, chosen={}), None, ())]
        budget, surveys = (self._tolerance / _FIRST_RATIO) ** 2, 0
        for builds in itertools.count():
            ceiling = min((_noise(calibration, mix) for mix in failed), default=math.inf)
            while passed[1:] and _noise(calibration, passed[-1].calibration.chosen) > ceiling:
                passed.pop()
            best, chosen = passed[-1], within(calibration.options, min(budget, 0.9 * ceiling))
            gains = _saving(chosen) > (1 + _NO_GAIN) * _saving(best.calibration.chosen)
            if not gains or chosen in failed or builds >= (_BUILDS if best.engine else 2 * _BUILDS):
                break
            trial = self._attempt(dataclasses.replace(calibration, chosen=chosen), keep=False)
            if isinstance(trial, Fault):
                return trial
            if (excess := self._excess(trial)) <= 1:
                passed.append(best := trial)
            else:
                failed, worst = [*failed, chosen], self._hardest_first[0]
                if worst not in self._surveyed_calls and surveys < _FURTHER_SURVEYS:
                    calibration, surveys = self._surveyed(calibration, [worst]), surveys + 1
            noise, safe = (_noise(calibration, mix) for mix in (chosen, best.calibration.chosen))
            budget = noise * min(max(0.97 / max(excess, 1e-3), 0.3), 10) ** 2
            if excess > 1:
                budget = max(budget, math.sqrt(safe * noise) if safe < noise else 0)
        return passed[-1]

    def _excess(self, trial: Trial) -> float:
        """The error to expect, over the tolerance."""
        if (worst := max(trial.errors)) > self._tolerance:
            return _UNSEEN * worst / self._tolerance
        return max(likely_worst([trial.errors[i] for i in self._held_out]), worst) / self._tolerance

    def _attempt(
        self, calibration: Calibration, *, keep: bool, limit: float | None = None
    ) -> Trial | Fault:
        """It stops at an error over `limit`, by default the tolerance. The rest are then 0."""
        if not calibration.chosen:
            return Trial(calibration, None, ())
        cache = self._spec.cache if keep else None
        spec = dataclasses.replace(self._spec, mix=calibration.mix, cache=cache)
        if isinstance(engine := build(self._calls[0].region(), spec), Fault):
            return engine
        errors = [0.0] * len(self._calls)
        for count, i in enumerate(self._hardest_first, 1):
            got: Any = engine.run(self._calls[i].inputs)
            if isinstance(got, Fault):
                return got
            each = (
                [math.inf]
                if isinstance(got, Declined)
                else map(precision_error, got, self._wanted[i])
            )
            errors[i] = max(each, default=0)
            if count >= _SURVEYED and max(errors) > (limit or self._tolerance):
                break
        self._hardest_first.sort(key=lambda i: -errors[i])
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

    Each step makes the change that saves most for its noise, among those that still fit. Once
    nearly all is saved, no layer gets a bolder recipe, though others may still save their bytes.
    """
    chosen: dict[str, Option] = {}
    top = sum(max((o.saving for o in each), default=0) for each in options.values())

    def step(name: str) -> tuple[float, Option] | None:
        noise, saving = (chosen[name].noise, chosen[name].saving) if name in chosen else (0, 0)
        fitting = (o for o in options[name] if o.saving > saving and o.noise - noise <= budget)
        rated = (((o.noise - noise) / (o.saving - saving), o) for o in fitting)
        return min(rated, key=lambda pair: pair[0], default=None)

    steps = {name: found for name in options if (found := step(name))}
    while steps:
        name = min(steps, key=lambda name: steps[name][0])
        option = steps.pop(name)[1]
        if name in chosen and _saving(chosen) > (1 - _NO_GAIN) * top:
            continue
        if (more := option.noise - (chosen[name].noise if name in chosen else 0)) <= budget:
            chosen[name], budget = option, budget - more
        if found := step(name):
            steps[name] = found
    return chosen


def _noise(calibration: Calibration, chosen: Chosen) -> float:
    """By the latest survey, which may be later than the choice."""
    return sum(
        option.noise
        for name in chosen
        for option in calibration.options.get(name, ())
        if option.recipe == chosen[name].recipe
    )


def _saving(chosen: Chosen) -> float:
    return sum(option.saving for option in chosen.values())
