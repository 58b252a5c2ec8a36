"""Turns a piece's float32 engine into one of an integer precision, and measures its error."""

import dataclasses
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined
from fxsplit_backend.options import Options
from fxsplit_backend.precision.calibration import Calibration
from fxsplit_backend.precision.halves import Choice, stays
from fxsplit_backend.precision.integers import choose_mix, with_saved_mix
from fxsplit_backend.precision.samples import Samples
from fxsplit_backend.runtime.table import EngineTable, Slot
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Example, Fault, Results
from fxsplit_backend.verify.measures import precision_error
from fxsplit_backend.verify.schedule import fingerprint
from fxsplit_backend.weights.binding import WeightBinding


class Quantizer:
    """Of one piece, which has `share` of the tolerance. `table` and `notes` are the piece's.

    `latest` is where new weights start from, since they are mostly the old ones, changed a little.
    """

    def __init__(
        self,
        module: GraphModule,
        table: EngineTable,
        options: Options,
        share: float,
        notes: dict[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        self._module, self._table, self._options = module, table, options
        self._notes, self._warn = notes, warn
        self.tolerance = options.tolerance * share
        self.latest: Calibration | None = None
        #: The one that came from a file, if any did.
        self.saved: Calibration | None = None
        #: What the host took in the latest `error_of`.
        self.host_seconds = 0.0
        self._own = weakref.WeakKeyDictionary[WeightBinding, Calibration]()
        #: Of a warm-up that is under way.
        self.samples: dict[WeightBinding, Samples] = {}

    def keep(self, binding: WeightBinding, inputs: Sequence[Any]) -> None:
        samples = self.samples.setdefault(binding, Samples())
        if (values := fingerprint(self._module, inputs)) is not None:
            samples.add(Example(self._module, inputs, binding.frozen), values)

    @without_modes()
    def calibrate(self) -> None:
        """At the end of a warm-up, by the calls that were kept."""
        samples, self.samples = self.samples, {}
        for binding, kept in samples.items():
            slot, _held = self._table.serving(binding), binding.hold()
            if slot is not None and not binding.stale:
                with slot.lock():
                    self._quantize(slot, binding, [call.args for call in kept.calls()])

    @without_modes()
    def quantize_by(self, slot: Slot, binding: WeightBinding, inputs: Sequence[Any]) -> None:
        """Outside a warm-up, by the first call whose inputs are not flat."""
        if binding not in self.samples and fingerprint(self._module, inputs) is not None:
            with slot.lock():
                if slot.is_provisional:
                    self._quantize(slot, binding, [inputs])

    def resume(self, slot: Slot, made_up: Example) -> bool:
        """Give the slot the mix of `latest`, if that is for this tolerance. Nothing is measured."""
        assert slot.engine is not None
        if self.latest is None or self.latest.tolerance != self.tolerance:
            return False
        spec = dataclasses.replace(slot.engine.spec, precision=self._options.precision)
        if (choice := with_saved_mix(spec, made_up, self.latest)) is None:
            return False
        slot.engine, slot.is_provisional = choice.engine, False
        self._tell(choice)
        return True

    def error_of(self, call: Example, results: Results) -> float:
        start = time.perf_counter()
        wanted = call.on_host()
        self.host_seconds = time.perf_counter() - start
        error = max(map(precision_error, results, wanted), default=0)
        if error <= self.tolerance and "error" in (note := self._notes.get("precision", {})):
            self._notes["precision"] = {**note, "error": max(note["error"], error)}
        return error

    def _quantize(self, slot: Slot, binding: WeightBinding, calls: list[Sequence[Any]]) -> None:
        """Calls that the engine declines, or whose results have a NaN, show no error."""
        now = slot.engine
        assert now is not None
        calls = [args for args in calls if _has_numbers(now.run(binding.inputs(args)))]
        if not calls:
            return
        stamps = binding.stamps(calls[0])
        choice = self._choose(now.spec, binding, calls)
        if binding.was_touched(calls[0], stamps):
            return
        if choice.engine is not None:
            if slot.occasions is not None:
                slot.occasions.watch_magnitudes(calls)
            slot.engine, slot.fixed = choice.engine, {}
        elif now.spec.mix is not None:
            self._table.discard(binding)
        slot.is_provisional = False
        self._tell(choice)

    def _tell(self, choice: Choice) -> None:
        self._notes.update(precision=choice.note, layers=list(choice.layers))
        if choice.warning is not None:
            self._warn(choice.warning)

    def _choose(self, spec: Spec, binding: WeightBinding, calls: list[Sequence[Any]]) -> Choice:
        options, earlier = self._options, self._own.get(binding, self.latest)
        spec = dataclasses.replace(spec, precision=options.precision, mix=None, cache=options.cache)
        examples = [
            Example(self._module, binding.with_own_weights(a), binding.frozen) for a in calls
        ]
        values = tuple(fingerprint(self._module, args) for args in calls if len(calls) > 1)
        settings = self.tolerance, precision_error, earlier, (binding.contents, values)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                choice, calibration = choose_mix(spec, examples, *settings)
        except Exception as error:  # The float32 engine is there to serve.
            return stays(f"quantizing it {Fault.raised('lower', error)}")
        if calibration is not None:
            is_saved = earlier and earlier is self.saved and earlier.tolerance == self.tolerance
            if (
                earlier
                and is_saved
                and len(calls) == 1
                and _recipes(calibration) != _recipes(earlier)
            ):
                self._warn(
                    f"The saved {options.precision} mix of a piece does not fit its layers or its "
                    "tolerance on this call, so it has another one now, from the saved ranges."
                )
            self._own[binding] = self.latest = calibration
        return choice


def _recipes(calibration: Calibration) -> Counter[Any]:
    """Without the layers' names, which may have changed."""
    return Counter(option.recipe for option in calibration.chosen.values())


def _has_numbers(results: Results | Declined | Fault) -> bool:
    if isinstance(results, Declined | Fault):
        return False
    return not any(torch.is_tensor(result) and result.isnan().any() for result in results)
