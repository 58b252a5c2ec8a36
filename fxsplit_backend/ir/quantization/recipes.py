"""The ways to quantize a layer, and what each costs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from fxsplit_backend.ir.quantization.layers import Layer, LayerKind

#: How a layer's input becomes bytes: by scales from the calibration, by one that each call finds
#: for each row or for each `GROUP` elements, or not at all.
Scales = Literal["fixed", "rows", "groups", "float"]
GROUP = 32
#: Outliers are set apart by whole registers: one for about so many channels of the input.
_REGISTER, _CHANNELS = 16, 384


@dataclass(frozen=True)
class Kernels:
    """What an engine can compute in integers on this CPU.

    Without VNNI, a pair of products is summed in 16 bits, which `saturates` on two large weights.
    """

    kinds: frozenset[LayerKind]
    has_groups: bool
    has_weights_only: bool
    saturates: bool
    #: Whether the layer before smooths and rounds an input, so that it never exists as it was.
    fuses_rounding: bool = False

    def saturates_on(self, recipe: "Recipe") -> bool:
        return self.saturates and recipe.scales in ("fixed", "rows")


@dataclass(frozen=True)
class Recipe:
    """One weight scale serves `group` weights, or with 0 all those of one output.

    Each channel of the input is divided by its range to the power of `smoothing`, and its weights
    are multiplied by that. Fixed scales cover `reach` times the range that calibration has seen.
    The `outliers` channels with the widest ranges go through a small product in floating point.
    """

    scales: Scales
    bits: int = 8
    group: int = 0
    smoothing: float = 0.0
    reach: float = 1.0
    outliers: int = 0

    def __str__(self) -> str:
        weights = f"int{self.bits}" + (f" in groups of {self.group}" if self.group else "")
        apart = f", {self.outliers} channels in float" if self.outliers else ""
        return f"{weights}, {_SCALES_IN_WORDS[self.scales]}{apart}"


_SCALES_IN_WORDS = {
    "fixed": "fixed scales",
    "rows": "on-the-fly scales by row",
    "groups": "on-the-fly scales by group",
    "float": "weights only",
}


@dataclass(frozen=True, eq=False)
class Ranges:
    """What the calibrating calls gave a layer, for each channel of its input."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    square: np.ndarray


@dataclass(frozen=True, eq=False)
class Mix:
    """By layers' names. A layer with no recipe stays in floating point."""

    recipes: Mapping[str, Recipe]
    ranges: Mapping[str, Ranges]


def recipes_for(layer: Layer, kernels: Kernels, bits: int, *, is_calibrated: bool) -> list[Recipe]:
    if layer.kind not in kernels.kinds:
        return []
    if layer.kind == "table":
        return [Recipe("float")]
    if layer.kind == "convolution":
        settings = ((0, 1), (0, 1.5), (0.5, 1.5), (1, 2)) if is_calibrated else ()
        return [Recipe("fixed", smoothing=s, reach=r) for s, r in settings]
    depth: Any = layer.weights[0].shape[0]
    smoothings = (0, 0.5) if is_calibrated else (0,)
    finest: Scales = "groups" if kernels.has_groups and depth % GROUP == 0 else "float"
    usable = finest == "groups" or kernels.has_weights_only
    found = [Recipe(finest, smoothing=smoothing) for smoothing in smoothings if usable]
    if bits == 4:
        groups = [group for group in (128, 64, 32) if depth % group == 0]
        sizes = dict.fromkeys(groups[:1] + groups[-1:])
        return found + [Recipe(finest, 4, group, s) for group in sizes for s in smoothings]
    found += [Recipe("rows", smoothing=smoothing) for smoothing in smoothings]
    found += [Recipe("fixed", smoothing=s, reach=1.25) for s in (0.25, 0.6) if is_calibrated]
    if outliers := _REGISTER * round(depth / _CHANNELS):
        found += [replace(r, outliers=outliers) for r in found if r.smoothing >= 0.5]
    return [*found, Recipe("float")] if finest == "groups" and kernels.has_weights_only else found


def boldest(recipes: Sequence[Recipe]) -> Recipe:
    """Among the fastest, whatever the layer's sizes."""
    order = get_args(Scales)
    plain = (recipe for recipe in recipes if not recipe.outliers)
    return min(plain, key=lambda r: (r.bits, order.index(r.scales), abs(r.smoothing - 0.5)))


#: The unit is the time of one multiply-add in float32.
_MULTIPLY_ADD = {"fixed": 0.27, "rows": 0.27, "groups": 0.55, "float": 1.05}
_SATURATING_MULTIPLY_ADD = 0.6
_WEIGHT_BYTE = 2.5
#: For an element of the input or of the result, in one pass over it; and for starting a pass.
_ELEMENT, _PASS = 8, 100_000
#: A table's bytes take no time, so it is the first to go back to floating point.
_TABLE_BYTE = 1e-3


def bytes_of(layer: Layer, recipe: Recipe | None) -> int:
    arrays = [weight.attrs["array"] for weight in layer.weights]
    if recipe is None:
        return sum(array.nbytes for array in arrays)
    scales = sum(
        a.size // recipe.group if recipe.group else a.shape[layer.kind == "linear"] for a in arrays
    )
    floats = scales + recipe.outliers * sum(array.shape[1] for array in arrays)
    return sum(array.size for array in arrays) * recipe.bits // 8 + 4 * floats


def cost_of(
    layer: Layer, recipe: Recipe | None, kernels: Kernels, inputs: float, results: float
) -> float:
    """An estimate of its time in a call with so many elements in its `inputs` and `results`."""
    if layer.kind == "table":
        return _TABLE_BYTE * bytes_of(layer, recipe)
    shape = layer.weights[0].attrs["array"].shape
    work = results * (shape[0] if layer.kind == "linear" else math.prod(shape[1:]))
    cost = _WEIGHT_BYTE * bytes_of(layer, recipe)
    if recipe is None:
        return cost + work
    slow = kernels.saturates_on(recipe)
    cost += work * (_SATURATING_MULTIPLY_ADD if slow else _MULTIPLY_ADD[recipe.scales])
    passes = [inputs] * (recipe.scales != "float" or recipe.smoothing > 0)
    if recipe.scales == "rows":
        passes += [inputs, inputs, results]
    if recipe.smoothing and (recipe.scales != "fixed" or layer.kind == "convolution"):
        passes += [inputs]
    if recipe.outliers:
        cost, passes = cost + results * recipe.outliers, [*passes, 0, results, results]
    if layer.kind == "convolution":  # The layer before it does the rounding.
        passes = passes[1:]
    return cost + sum(_ELEMENT * elements + _PASS for elements in passes)
