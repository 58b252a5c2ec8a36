"""Turns a piece's float32 engine into one of an integer precision, and says what it has done."""

import dataclasses
import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend.cache import key_of
from fxsplit_backend.engines import calibration as calibrations
from fxsplit_backend.engines.build import Engine, Example, Fault, Results
from fxsplit_backend.engines.calibration import Calibration
from fxsplit_backend.engines.mixes import Search, Trial
from fxsplit_backend.engines.precision import Choice, stays, unused
from fxsplit_backend.engines.samples import Samples
from fxsplit_backend.graph.origin import module_path
from fxsplit_backend.ir.quantization.layers import Layer
from fxsplit_backend.ir.quantization.recipes import bytes_of
from fxsplit_backend.options import Options
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.ir_target import IrTarget
from fxsplit_backend.targets.ir_target.cache_entry import code_version
from fxsplit_backend.verify.measures import precision_error
from fxsplit_backend.verify.occasions import fingerprint
from fxsplit_backend.weights.binding import WeightBinding

_NO_VNNI = (
    "This CPU has no VNNI instructions, so int8 gains less here. Weights that meet int8 "
    "activations get 7 bits, since sums of 8-bit ones would overflow."
)


class Quantizer:
    """Of one piece, which has `share` of the tolerance. `notes` are the piece's.

    `latest` is where new weights start from, since they are mostly the old ones, changed a little.
    """

    def __init__(
        self, options: Options, share: float, notes: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        assert options.precision is not None
        self._precision, self._cache = options.precision, options.cache
        self.tolerance = options.tolerance * share
        self._notes, self._warn = notes, warn
        self.latest: Calibration | None = None
        self._own = weakref.WeakKeyDictionary[WeightBinding, Calibration]()
        #: Of a warm-up that is under way.
        self.samples: dict[WeightBinding, Samples] = {}

    def keep(self, binding: WeightBinding, call: Example) -> None:
        samples = self.samples.setdefault(binding, Samples())
        if (values := fingerprint(call.module, call.args)) is not None:
            samples.add(call, values)

    def take_samples(self) -> dict[WeightBinding, Samples]:
        samples, self.samples = self.samples, {}
        return samples

    def error_of(self, call: Example, results: Results) -> float:
        error = max(map(precision_error, results, call.module.forward(*call.args)), default=0)
        if error <= self.tolerance and (note := self._notes.get("precision")):
            self._notes["precision"] = {**note, "error": max(note.get("error", 0), error)}
        return error

    def engine(self, spec: Spec, binding: WeightBinding, calls: Sequence[Example]) -> Engine | None:
        """None if the piece stays in float32."""
        spec = dataclasses.replace(spec, precision=self._precision, mix=None, cache=self._cache)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                choice = self._choose(spec, binding, calls)
        except Exception as error:  # The float32 engine is there to serve.
            choice = stays(f"quantizing it {Fault.raised('lower', error)}")
        self._notes["precision"] = choice.note
        if choice.warning is not None:
            self._warn(choice.warning)
        return choice.engine

    def _choose(self, spec: Spec, binding: WeightBinding, calls: Sequence[Example]) -> Choice:
        if not isinstance(target := spec.target, IrTarget):
            return unused(self._precision, f"the {target.name} target cannot lower its precision")
        if obstacle := target.precision_obstacle(self._precision):
            return unused(self._precision, obstacle)
        search = Search(spec, calls, self.tolerance, precision_error)
        self._notes.pop("layers", None)
        if not search.layers:
            because = "it has no layer with frozen weights on which only floats depend"
            return Choice(None, {"used": "unchanged", "because": because})
        values = [fingerprint(call.module, call.args) for call in calls if len(calls) > 1]
        settings = self._precision, self.tolerance, target.describe(), code_version()
        key = key_of(["calibration", calls[0].module.code, binding.contents, values, settings])
        earlier = self._own.get(binding, self.latest)
        if earlier and (earlier.precision != self._precision or earlier.calls < len(values)):
            earlier = None
        if earlier is None and self._cache is not None:
            earlier = calibrations.load(self._cache, key)
        trial = search.again(earlier) if earlier else search.afresh()
        if isinstance(trial, Fault):
            return stays(f"in {self._precision} it {trial}")
        self._own[binding] = self.latest = trial.calibration
        if self._cache is not None and trial.calibration is not earlier:
            calibrations.store(self._cache, key, trial.calibration)
        if trial.engine is not None and target.integer_kernels().saturates:
            self._warn(_NO_VNNI)
        return self._choice(trial, search.layers, calls[0])

    def _choice(self, trial: Trial, layers: dict[str, Layer], call: Example) -> Choice:
        calibration, recipes = trial.calibration, trial.calibration.mix.recipes
        waiting = not calibration.calls and any(x.kind == "convolution" for x in layers.values())
        advice = "convolutions need two or more unlike inputs inside warm_up() to calibrate"
        if trial.engine is None:
            too_tight = (
                f"no layer gains in {self._precision} within an error of {self.tolerance:.2e}"
            )
            return stays(advice if waiting else too_tight)
        paths = {node.name: module_path(node) for node in call.module.graph.nodes}
        self._notes["layers"] = [
            {
                "layer": _label(name, layer, paths),
                "kind": layer.kind,
                "precision": str(recipes.get(name, "float")),
                "error": math.sqrt(calibration.chosen[name].noise) if name in recipes else 0.0,
                "bytes_saved": bytes_of(layer, None) - bytes_of(layer, recipes.get(name)),
            }
            for name, layer in layers.items()
        ]
        note = {
            "used": self._precision,
            "share_of_layers": len(recipes.keys() & layers) / len(layers),
            "error": max(trial.errors),
            "tolerance": self.tolerance,
            "calls_calibrated": calibration.calls,
            "bytes_saved": sum(row["bytes_saved"] for row in self._notes["layers"]),
        }
        warning = f"With precision={self._precision!r}, {advice}. They stay in float32."
        return Choice(trial.engine, note, warning if waiting else None)


def _label(name: str, layer: Layer, paths: dict[str, str | None]) -> str:
    nodes = (node for product in layer.products for node in product.origins)
    return ", ".join(Counter(filter(None, map(paths.get, nodes)))) or name.rpartition(" ")[0]
