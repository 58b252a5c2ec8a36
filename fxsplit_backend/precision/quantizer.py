"""Proposes a piece's engine in the precision that the user has asked for."""

import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fxsplit_backend.errors import Declined
from fxsplit_backend.options import Options
from fxsplit_backend.precision.calibration import Calibration
from fxsplit_backend.precision.halves import Choice, choose_parts, stays, unchanged
from fxsplit_backend.precision.integers import choose_mix, with_saved_mix
from fxsplit_backend.precision.samples import Samples
from fxsplit_backend.target import INTEGER_BITS, Spec, Target
from fxsplit_backend.targets.build import Engine, Example, Fault, Results
from fxsplit_backend.verify.schedule import fingerprint
from fxsplit_backend.weights.binding import WeightBinding


class Quantizer:
    """Chooses the precision of one piece, which has `share` of the tolerance.

    `latest` is where new weights start from, since they are mostly the old ones, changed a little.
    """

    def __init__(self, target: Target, options: Options, share: float) -> None:
        self._target, self._options, self.share = target, options, share
        self.tolerance = options.tolerance * share
        self.latest: Calibration | None = None
        #: The calibration that came from a file, if any did.
        self.saved: Calibration | None = None
        #: The parts that were in half precision when a call was last past the tolerance.
        self.too_bold: frozenset[int] = frozenset()
        #: The calls of a warm-up that is under way.
        self.samples: dict[WeightBinding, Samples] = {}
        self._own = weakref.WeakKeyDictionary[WeightBinding, Calibration]()

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the target cannot use the precision here, whatever the calls are."""
        if (ability := self._target.abilities.low_precision) is None:
            return f"the {self._target.name} target cannot lower its precision"
        assert self._options.precision is not None
        return ability.precision_obstacle(self._options.precision)

    def resume(self, spec: Spec, made_up: Example) -> Choice | None:
        """Builds the mix of `latest` without measuring it, if that is for this tolerance."""
        if self.latest is None or self.latest.tolerance != self.tolerance:
            return None
        spec = dataclasses.replace(spec, precision=self._options.precision)
        return with_saved_mix(spec, made_up, self.latest)

    def choose(
        self, now: Engine, binding: WeightBinding, calls: Sequence[Example]
    ) -> Choice | None:
        """Searches for the fastest engine that keeps the tolerance on these calls.

        None if they show no error, since the engine declines them or their results have a NaN.
        """
        precision = self._options.precision
        if because := self.obstacle:
            warning = f"precision={precision!r} is not used, and float32 stays float32: {because}."
            return unchanged(because, warning)
        if not (calls := [call for call in calls if _has_numbers(now.run(call.inputs))]):
            return None
        blank: dict[str, Any] = {"mix": None, "reduced": frozenset(), "cache": self._options.cache}
        spec = dataclasses.replace(now.spec, precision=precision, **blank)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                if precision in INTEGER_BITS:
                    return self._integers(spec, binding, calls)
                too_bold = self.too_bold if len(calls) == 1 else frozenset()
                return choose_parts(spec, calls, self.tolerance, self.share, too_bold)
        except Exception as error:  # The float32 engine is there to serve.
            return stays(f"in {precision} it {Fault.raised('lower', error)}")

    def _integers(self, spec: Spec, binding: WeightBinding, calls: Sequence[Example]) -> Choice:
        earlier = self._own.get(binding, self.latest)
        values = tuple(fingerprint(call.module, call.args) for call in calls if len(calls) > 1)
        choice, found = choose_mix(spec, calls, self.tolerance, earlier, (binding.contents, values))
        if found is None:
            return choice
        self._own[binding] = self.latest = found
        is_saved = earlier is self.saved and len(calls) == 1
        if is_saved and earlier and earlier.tolerance == self.tolerance and _differ(earlier, found):
            warning = (
                f"The saved {spec.precision} mix of a piece does not fit its layers or its "
                "tolerance on this call, so it has another one now, from the saved ranges."
            )
            return dataclasses.replace(choice, warnings=[warning, *choice.warnings])
        return choice


def _differ(a: Calibration, b: Calibration) -> bool:
    """Compares their recipes without the layers' names, which may have changed."""
    first, second = (Counter[Any](option.recipe for option in c.chosen.values()) for c in (a, b))
    return first != second


def _has_numbers(results: Results | Declined | Fault) -> bool:
    if isinstance(results, Declined | Fault):
        return False
    return not any(torch.is_tensor(result) and result.isnan().any() for result in results)
