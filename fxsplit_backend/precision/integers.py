"""Chooses a piece's `Spec` for int8 or int4, from what is known already, and describes it."""

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from fxsplit_backend.files.cache import key_of
from fxsplit_backend.graph.origin import module_path
from fxsplit_backend.ir.quantization.layers import Layer, layers_of
from fxsplit_backend.ir.quantization.recipes import bytes_of
from fxsplit_backend.ir.value import Value
from fxsplit_backend.precision import calibration as calibrations
from fxsplit_backend.precision.calibration import Calibration
from fxsplit_backend.precision.halves import Choice, stays, unchanged
from fxsplit_backend.precision.mixes import Search, Trial
from fxsplit_backend.target import LowPrecision, Spec
from fxsplit_backend.targets.build import Example, Fault, build
from fxsplit_backend.targets.ir_target.cache_entry import code_version
from fxsplit_backend.verify.envelope import Envelope

_NO_VNNI = (
    "This CPU has no VNNI instructions, so int8 gains less here. Weights that meet int8 "
    "activations are rounded more coarsely, since their sums would overflow."
)
_UNCALIBRATED = "convolutions need two or more unlike inputs inside warm_up() to calibrate"


def choose_mix(
    spec: Spec,
    calls: Sequence[Example],
    tolerance: float,
    earlier: Calibration | None,
    contents: Hashable,
) -> tuple[Choice, Calibration | None]:
    """`contents` stands for the weights' values and those of a warm-up's calls, in the cache."""
    target, precision, cache = spec.target, spec.precision, spec.cache
    ability = target.abilities.low_precision
    assert precision is not None and ability is not None
    search = Search(spec, calls, tolerance)
    if search.has_exact_layers:
        return stays("an integer or a boolean result depends on each of its layers"), None
    if not search.layers:
        return unchanged("it has no layer with frozen float weights that is large enough"), None
    settings = precision, tolerance, target.describe(), code_version()
    key = key_of(["calibration", calls[0].module.code, contents, settings])
    earlier = earlier and _for_layers(earlier, search.layers)
    if earlier and not _is_worth_keeping(earlier, precision, len(calls), search.layers):
        earlier = None
    if earlier is None and cache is not None:
        earlier = calibrations.load(cache, key)
    trial = search.again(earlier) if earlier else search.afresh()
    if isinstance(trial, Fault):
        return stays(f"in {precision} it {trial}"), None
    if cache is not None and trial.calibration is not earlier:
        calibrations.store(cache, key, trial.calibration)
    return _described(trial, search.layers, calls[0], ability), trial.calibration


def with_saved_mix(spec: Spec, call: Example, saved: Calibration) -> Choice | None:
    """Only the shapes of `call` count. None if the mix gives no engine."""
    ability = spec.target.abilities.low_precision
    if ability is None or ability.precision_obstacle(spec.precision or "int8"):
        return None
    layers = layers_of(ability.program_for(call.region())[0])
    if not (saved := _for_layers(saved, layers)).chosen:
        return None
    engine = build(call.region(), dataclasses.replace(spec, mix=saved.mix))
    if isinstance(engine, Fault):
        return None
    return _described(Trial(saved, engine, [0.0], Envelope(call.module)), layers, call, ability)


def _for_layers(earlier: Calibration, layers: Mapping[str, Layer]) -> Calibration:
    """A layer is named after the first of its products, which in another trace may be another."""
    if earlier.options.keys() == layers.keys():
        return earlier
    names = {}
    for name, layer in layers.items():
        others = [f"{node} 1" for product in layer.products for node in product.origins]
        if then := next((each for each in (name, *others) if each in earlier.options), None):
            names[name] = then
    # Queries for a few picked rows are a layer apart from the keys, or else one with them.
    by_input = {_unpicked(layers[name]): then for name, then in names.items()}
    for name, layer in layers.items():
        if name not in names and layer.kind == "linear" and _unpicked(layer) in by_input:
            names[name] = by_input[_unpicked(layer)]

    def renamed(by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {name: by_name[then] for name, then in names.items() if then in by_name}

    parts = map(renamed, (earlier.ranges, earlier.options, earlier.chosen))
    return Calibration(earlier.precision, earlier.tolerance, earlier.calls, *parts)


def _unpicked(layer: Layer) -> Value:
    """What its input has some rows of."""
    x = layer.input
    while x.op in ("reshape", "slice", "take") and x.inputs[0].shape[-1:] == x.shape[-1:]:
        x = x.inputs[0]
    return x


def _is_worth_keeping(
    earlier: Calibration, precision: str, calls: int, layers: Mapping[str, Layer]
) -> bool:
    """More calls calibrate better, and where no layer fitted, several new ones may be easier."""
    is_whole = len(earlier.options) == len(layers)
    knows_as_much = calls == 1 or (earlier.calls >= calls and bool(earlier.chosen) and is_whole)
    return earlier.precision == precision and bool(earlier.options) and knows_as_much


def _described(
    trial: Trial, layers: Mapping[str, Layer], call: Example, ability: LowPrecision
) -> Choice:
    found = trial.calibration
    saturates = ability.integer_kernels().saturates and found.precision == "int8"
    waiting = not found.calls and any(layer.kind == "convolution" for layer in layers.values())
    if trial.engine is None:
        too_tight = f"no layer gains in {found.precision} within an error of {found.tolerance:.2e}"
        return stays(_UNCALIBRATED if waiting else too_tight)
    paths = {node.name: module_path(node) for node in call.module.graph.nodes}

    uses = Counter(_memory_of(layer) for layer in layers.values())

    def row(name: str, layer: Layer) -> dict[str, Any]:
        nodes = (node for product in layer.products for node in product.origins)
        modules = dict.fromkeys(filter(None, map(paths.get, nodes)))
        option, in_float = found.chosen.get(name), bytes_of(layer, None) // uses[_memory_of(layer)]
        return {
            "layer": ", ".join(modules) or name.rpartition(" ")[0],
            "kind": layer.kind,
            "precision": str(option.recipe) if option else "float",
            "error": math.sqrt(option.noise) if option else 0.0,
            "bytes_saved": in_float - bytes_of(layer, option.recipe) if option else 0,
        }

    rows = [row(name, layer) for name, layer in layers.items()]
    note = {
        "used": found.precision,
        "share_of_layers": len(found.chosen.keys() & layers) / len(layers),
        "error": max(trial.errors),
        "tolerance": found.tolerance,
        **trial.on_tokens,
        "calls_calibrated": found.calls,
        "bytes_saved": sum(row["bytes_saved"] for row in rows),
    }
    warnings = [f"In {found.precision}, {_UNCALIBRATED}. They stay in float32."] * waiting
    if unknown := [row(name, layers[name])["layer"] for name in layers.keys() - found.options]:
        warnings.append(
            f"The saved {found.precision} calibration has nothing for {len(unknown)} layer(s), "
            f"such as {min(unknown)}. They stay in float32 until a warm_up() with typical calls."
        )
    return Choice(trial.engine, note, warnings + [_NO_VNNI] * saturates, rows, trial.envelope)


def _memory_of(layer: Layer) -> Hashable:
    """Layers that share their floats each get integers of their own."""
    return tuple(weight.attrs["array"].ctypes.data for weight in layer.weights)
