"""Finds the fastest mix of integer recipes that keeps the tolerance.

The survey predicts each option's noise, which orders the mixes from bold to safe. Real engines on
real calls then say where in that order the tolerance lies.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxsplit_backend.ir.program import Port
from fxsplit_backend.ir.quantization import survey
from fxsplit_backend.ir.quantization.layers import Layer, is_product, layers_of
from fxsplit_backend.ir.quantization.recipes import boldest, recipes_for
from fxsplit_backend.ir.quantization.survey import Option, Probe
from fxsplit_backend.precision import tokens
from fxsplit_backend.precision.bench import HARDEST, NEVER, Bench, likely_worst
from fxsplit_backend.precision.calibration import Calibration
from fxsplit_backend.target import INTEGER_BITS, Spec
from fxsplit_backend.targets.build import Engine, Example, Fault
from fxsplit_backend.verify.envelope import Envelope

Chosen = Mapping[str, Option]

#: The search ends once a mix has passed and so many were built, or in any case at twice as many.
_BUILDS = 4
#: No error is taken on for less than this share of the saving.
_NO_GAIN = 0.015
#: The first guess of the measured error over the predicted one.
_FIRST_RATIO = 1.4
#: The hardest calls are surveyed first, and later so many more on which a mix has failed.
_FURTHER_SURVEYS = 2
#: A mix that fails on some call is taken to do this much worse on one that it has not seen.
_UNSEEN = 1.1
#: Mixes say something about each other's errors if their noises differ by less than this factor.
_AKIN = 10


@dataclass(frozen=True)
class Trial:
    """The other fields are as in `Measured`. Without an engine, no layer is quantized."""

    calibration: Calibration
    engine: Engine | None = None
    errors: Sequence[float] = ()
    envelope: Envelope | None = None
    on_tokens: Mapping[str, float] = field(default_factory=dict)


class Search:
    """For one piece with one set of weights."""

    def __init__(self, spec: Spec, calls: Sequence[Example], tolerance: float) -> None:
        ability = spec.target.abilities.low_precision
        assert ability is not None and spec.precision is not None
        self._spec, self._kernels = spec, ability.integer_kernels()
        self._precision, self._tolerance = spec.precision, tolerance
        self._calls, self._bench = calls, Bench(calls)
        #: The positions of the calls that did not calibrate.
        self._held_out = list(range(len(calls)))
        self._surveyed_calls, self._variety = set[int](), math.inf
        #: The mixes that have been measured, with their errors.
        self._history: list[tuple[Chosen, Sequence[float]]] = []
        #: The position of logits that have to keep the tolerance as probabilities too.
        self._logits = tokens.judged_as_text(calls[0].module, spec.precision)
        self._program, self._ports = ability.program_for(calls[0].region())
        self.layers: dict[str, Layer] = layers_of(self._program)
        self.has_exact_layers = any(map(is_product, self._program.values())) and not self.layers

    def afresh(self) -> Trial | Fault:
        """Half of the calls calibrate while the mix is chosen, and in the end all do.

        A single call calibrates nothing, since none would be left to show the error.
        """
        blank = Calibration(self._precision, self._tolerance, 0, {}, {}, {})
        if len(self._calls) == 1:
            return self._best(self._surveyed(Trial(blank), 1))
        seen = [survey.ranges_in(self._program, self.layers, c.inputs) for c in self._calls]
        calibrating, self._held_out, self._variety = survey.unlike_halves(seen)
        ranges = survey.merged([seen[i] for i in calibrating])
        half = dataclasses.replace(blank, calls=len(seen), ranges=ranges)
        best = self._best(self._surveyed(self._boldest(half), HARDEST))
        if isinstance(best, Fault) or best.engine is None:
            return best
        whole = dataclasses.replace(best.calibration, ranges=survey.merged(seen))
        final = self._attempt(whole, keep=True)
        if isinstance(final, Fault):
            return best
        if max(final.errors) > NEVER * self._tolerance:  # So much is no effect of the ranges.
            failed = dataclasses.replace(final, calibration=best.calibration)
            return self._best(self._surveyed(failed, 1), [whole.chosen])
        if self._excess(final) > max(self._excess(best), 1):
            return best
        assert final.envelope is not None and best.envelope is not None
        final.envelope.join(best.envelope)  # That has what calls clip when they did not calibrate.
        return dataclasses.replace(final, errors=list(map(max, best.errors, final.errors)))

    def again(self, earlier: Calibration) -> Trial | Fault:
        """The earlier mix if it still keeps the tolerance, or else a safer one."""
        if earlier.tolerance != self._tolerance:
            earlier = dataclasses.replace(earlier, tolerance=self._tolerance)
            return self._best(self._surveyed(self._boldest(earlier), HARDEST))
        trial = self._attempt(earlier, keep=True)
        if isinstance(trial, Fault) or max(trial.errors, default=0) <= self._tolerance:
            return trial
        return self._best(self._surveyed(trial, HARDEST), [earlier.chosen])

    def _boldest(self, calibration: Calibration) -> Trial:
        """It shows which calls to survey. A few tokens of some magnify an error many times over."""
        chosen = {}
        for name, layer in self.layers.items():
            settings = self._kernels, INTEGER_BITS[self._precision]
            if recipes := recipes_for(layer, *settings, is_calibrated=name in calibration.ranges):
                chosen[name] = Option(boldest(recipes), 0, 0)
        bold = dataclasses.replace(calibration, chosen=chosen)
        trial = self._attempt(bold, keep=False, limit=math.inf)
        return Trial(calibration) if isinstance(trial, Fault) else trial

    def _surveyed(self, trial: Trial, count: int) -> Calibration:
        """The trial's calibration, with what the `count` hardest calls add to it."""
        earlier, positions = trial.calibration, self._bench.hardest_first[:count]
        self._surveyed_calls.update(positions)
        probes = [self._probe(position, trial.engine) for position in positions]
        settings = self._kernels, INTEGER_BITS[earlier.precision], probes, earlier.options
        options = survey.options_of(self._program, self.layers, earlier.ranges, *settings)
        return dataclasses.replace(earlier, options=options)

    def _probe(self, position: int, engine: Engine | None) -> Probe:
        """The program has only the results with elements, and their axes in the engine's order."""
        inputs, want = self._calls[position].inputs, self._bench.wanted[position]
        got: Any = engine and engine.run(inputs)
        kept = [(i, port) for i, port in enumerate(self._ports) if 0 not in port.sizes]
        wrong = {
            place: (got[i].float() - want[i]).permute(port.order)
            for place, (i, port) in enumerate(kept)
            if isinstance(got, tuple) and port.dtype.is_floating_point
        }
        rows = (p for p, (i, port) in enumerate(kept) if i == self._logits and _ends_in_rows(port))
        return Probe(inputs, wrong, next(rows, None))

    def _best(self, calibration: Calibration, failed: Sequence[Chosen] = ()) -> Trial | Fault:
        """No mix is taken that is as noisy as one that has `failed`: it may have passed by luck."""
        passed = [Trial(dataclasses.replace(calibration, chosen={}))]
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
            # A further survey may find one culprit, which does not make the rest any quieter.
            noise = _noise(calibration, chosen)
            if (excess := self._excess(trial)) <= 1:
                passed.append(best := trial)
            else:
                failed, worst = [*failed, chosen], self._bench.hardest_first[0]
                if worst not in self._surveyed_calls and surveys < _FURTHER_SURVEYS:
                    calibration, surveys = self._surveyed(trial, 1), surveys + 1
            safe = _noise(calibration, best.calibration.chosen)
            budget = noise * min(max(0.97 / max(excess, 1e-3), 0.3), 10) ** 2
            if excess > 1:
                budget = max(budget, math.sqrt(safe * noise) if safe < noise else 0)
        return passed[-1]

    def _excess(self, trial: Trial) -> float:
        """The error to expect, over the tolerance."""
        errors = self._pooled(trial)
        if max(trial.errors) > self._tolerance:
            expected = _UNSEEN * max(errors)
        else:
            held_out = [errors[i] for i in self._held_out]
            expected = max(likely_worst(each, self._variety) for each in (held_out, errors))
        if self._logits is not None:
            expected = max(expected, tokens.text_error(trial.on_tokens.get(tokens.DIVERGENCE, 0)))
        return expected / self._tolerance

    def _pooled(self, trial: Trial) -> list[float]:
        """Each call's error, or what it was under like mixes, scaled to this one, if that is more.

        A rare token's error is a single draw of the noise, so a mix may pass it by luck.
        """
        noise, akin = _noise(trial.calibration, trial.calibration.chosen), []
        for mix, errors in self._history:
            if noise / _AKIN < (other := _noise(trial.calibration, mix)) < noise * _AKIN:
                akin.append([error**2 * noise / other for error in errors])
        draws = ([each[i] for each in akin if each[i]] or [0] for i in range(len(trial.errors)))
        return list(map(max, trial.errors, (math.sqrt(statistics.fmean(d)) for d in draws)))

    def _attempt(
        self, calibration: Calibration, *, keep: bool, limit: float | None = None
    ) -> Trial | Fault:
        """It stops at an error over `limit`, by default the tolerance."""
        if not calibration.chosen:
            return Trial(calibration)
        cache = self._spec.cache if keep else None
        spec = dataclasses.replace(self._spec, mix=calibration.mix, cache=cache)
        if isinstance(found := self._bench.measure(spec, limit=limit or self._tolerance), Fault):
            return found
        if limit is None and max(found.errors) < math.inf:
            self._history.append((calibration.chosen, found.errors))
        return Trial(calibration, found.engine, found.errors, found.envelope, found.on_tokens)


def _ends_in_rows(port: Port) -> bool:
    return port.order[-1] == len(port.order) - 1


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
