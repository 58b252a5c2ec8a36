"""Rewrites a layer by its recipe, and a program by its mix.

A layer's input becomes `x * factor + shift`, channel by channel, before it is rounded. The weights
are divided by the factor, and the bias takes back the shift together with the mean error of the
rounded weights. A few channels may be left out of all that, and multiplied in floating point.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.evaluate import compute, rounded_by_groups
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.quantization import rounding
from fxsplit_backend.ir.quantization.gauges import Gauge, place_gauges, some_rows, watched
from fxsplit_backend.ir.quantization.layers import Layer, layers_of, weight_of
from fxsplit_backend.ir.quantization.recipes import GROUP, Kernels, Mix, Ranges, Recipe
from fxsplit_backend.ir.value import (
    FLOAT,
    Value,
    array_of,
    constant,
    credit,
    elementwise,
    number_of,
)

_TOP, _EDGE = 255, 16
_TINY = 1e-20
#: No result of these is lower, so a row of them needs no sign, and gains a bit.
_FLOORS = {"relu": 0.0, "gelu": -0.171, "gelu_tanh": -0.171}
#: A channel that was quiet in calibration may not stay so. It gets this share of the median range.
_LEAST_RANGE = 0.5


def quantize(x: Value, step: float = 1.0, zero: int = 0, affine: Sequence[Value] = ()) -> Value:
    """`affine` has a factor and perhaps a shift, which an engine may fuse into the layer before."""
    return Value("quantize", [x, *affine], FLOAT, x.shape, step=step, zero=zero)


def apply_mix(program: Program, mix: Mix, kernels: Kernels) -> None:
    layers = {name: layer for name, layer in layers_of(program).items() if name in mix.recipes}
    gauged = watched(program, layers)
    readers: dict[Value, list[tuple[str, int]]] = {}
    for name, layer in layers.items():
        for reader in layer.readers:
            readers.setdefault(reader, []).append((name, reader.inputs.index(layer.input)))
    users = program.users()
    rewriters: dict[str, Rewriter] = {}
    #: Results that end in a correction, which the layer's own bias can take in.
    corrected: set[Value] = set()

    def replacement(value: Value) -> Value | None:
        new = value
        for name, position in readers.get(value, ()):
            if name not in rewriters:
                settings = mix.recipes[name], mix.ranges.get(name), kernels
                rewriters[name] = Rewriter(layers[name], value.inputs[position], *settings)
            new = rewriters[name].rewritten(new)
        if new.op == "add" != value.op and len(users[value]) == 1:
            corrected.add(new)
        if value.op == "add" and value.inputs[0] in corrected:
            (product, correction), bias = value.inputs[0].inputs, value.inputs[1]
            if array_of(bias) is not None:
                return product + (correction + bias)
        return new

    program.rewrite(replacement)
    place_gauges(
        program, {name: rewriters[name].gauge(is_first) for name, is_first in gauged.items()}
    )


class Rewriter:
    """Of one layer, whose input is now `x`."""

    def __init__(
        self, layer: Layer, x: Value, recipe: Recipe, ranges: Ranges | None, kernels: Kernels
    ) -> None:
        self._layer, self._x, self._recipe, self._ranges = layer, x, recipe, ranges
        self._saturates, self._fuses = kernels.saturates_on(recipe), kernels.fuses_rounding
        self._factor: Any = None
        self._shift: Any = None
        self._row_scale: Value | None = None
        #: A linear layer's input after the factor and the shift, if it has those.
        self._smoothed: Value | None = None
        widest = np.argsort(ranges.low - ranges.high, kind="stable") if ranges else np.arange(0)
        self._outliers = np.sort(widest[: recipe.outliers])
        self._input = self._rounded_input()
        if self._input is not x:
            credit(self._input, layer.products[0].origins)

    def rewritten(self, reader: Value) -> Value:
        """What takes the place of one of the layer's products or residuals."""
        if reader.op == "add":
            plain = self._factor is None
            inputs = [self._input if x is self._x and plain else x for x in reader.inputs]
            return Value("add", inputs, FLOAT, reader.shape)
        weight = compute(weight_of(reader))
        if reader.op == "take":
            table = rounding.in_bytes(weight, 0)
            return Value("take", [table, self._x], FLOAT, reader.shape, **reader.attrs)
        return (self._linear if reader.op == "matmul" else self._convolution)(reader, weight)

    def gauge(self, is_first: bool) -> Gauge:
        """One on a hidden linear layer reads a few rows, of the form that is in memory anyway."""
        layer, ranges, zeros = self._layer, self._ranges, np.zeros(self._layer.channels)
        low, high, mean = (ranges.low, ranges.high, ranges.mean) if ranges else [zeros] * 3
        factor = zeros + (1 if self._factor is None else self._factor)
        shift = 0 if self._shift is None else self._shift
        is_sampled = layer.kind == "linear" and not is_first
        reads_smoothed = is_sampled and self._fuses and self._smoothed is not None
        if clips := self._recipe.scales == "fixed":
            step, zero = self._input.attrs["step"], self._input.attrs["zero"]
            # Bytes cannot show how far they were clipped, so their outer codes stand for that.
            codes = (_EDGE, _TOP - _EDGE) if reads_smoothed else (0, _TOP)
            least, most = (((code - zero) * step - shift) / factor for code in codes)
            low, high = np.minimum(low, least), np.maximum(high, most)
            low[self._outliers], high[self._outliers] = -1 / _TINY, 1 / _TINY
        factor[self._outliers] = 0
        x, energy = self._x, zeros + sum(map(_energy_by_channel, layer.products))
        if reads_smoothed and self._smoothed is not None:
            low, high, mean = (row * factor + shift for row in (low, high, mean))
            x, energy, factor = self._smoothed, energy * self._inverse().numpy() ** 2, factor > 0
        x = some_rows(x) if is_sampled else x
        return Gauge(x, layer.channel_axis, clips, low, high, mean, factor, energy)

    def input_error(self, x: Tensor) -> Tensor:
        """What rows of a linear layer's input are off by, once they are rounded."""
        known = {self._x: x.view(-1, *[1] * (self._x.rank - 2), x.shape[1])}
        given = compute(self._input, known)
        if self._row_scale is not None:
            given = given * known[self._row_scale]
        given = given.view_as(x)
        if self._recipe.scales == "groups":
            given = rounded_by_groups(given, GROUP)
        if self._factor is None:
            return given - x
        exact = torch.addcmul(_tensor(self._shift), x, _tensor(self._factor))
        return (given - exact) * self._inverse()

    def weight_error(self, weight: Tensor) -> Tensor:
        """The same for any columns of its weights."""
        error = compute(self._codes(weight)) - self._scaled(weight)
        return error if self._factor is None else error * _tensor(self._factor)[:, None]

    def _rounded_input(self) -> Value:
        x, recipe, ranges = self._x, self._recipe, self._ranges
        if ranges is not None and self._layer.kind == "convolution":
            return self._rounded_image(ranges)
        if ranges is None or not (recipe.smoothing or recipe.scales == "fixed"):
            return self._rounded_rows(x, is_signed=True) if recipe.scales == "rows" else x
        if recipe.scales == "fixed":
            widths = self._smoothed_inliers(ranges.high - ranges.low) * recipe.reach
            # What follows an activation has a floor, and needs all its room above.
            floor = min(ranges.low.min(), 0) * recipe.reach
            self._factor = _TOP / widths
            low = np.maximum((ranges.low + ranges.high - widths) / 2, floor)
            self._shift = np.round(-low * self._factor)  # So that 0 stays exact.
            self._shift[self._outliers] = 0
            self._smoothed = quantize(x, affine=[constant(self._factor), constant(self._shift)])
            return self._smoothed
        by_row = recipe.scales == "rows"
        spread = np.sqrt(np.maximum(ranges.square - ranges.mean**2, 0))
        self._factor = 1 / self._smoothed_inliers(ranges.high - ranges.low if by_row else spread)
        self._factor[self._outliers] = 0
        floor = _floor_of(x) if by_row else None
        self._shift = -(ranges.mean if floor is None else floor) * self._factor
        x = self._smoothed = x * constant(self._factor) + constant(self._shift)
        return self._rounded_rows(x, is_signed=floor is None) if by_row else x

    def _rounded_rows(self, x: Value, *, is_signed: bool) -> Value:
        peak = shapes.reduce("amax", elementwise("abs", x), [x.rank - 1], keep=True)
        self._row_scale = peak * (1 / (127 if is_signed else _TOP)) + _TINY
        return quantize(x * (1 / self._row_scale), zero=128 if is_signed else 0)

    def _smoothed_inliers(self, sizes: np.ndarray) -> np.ndarray:
        inliers = sizes.copy()
        inliers[self._outliers] = np.median(sizes)
        return _smoothed(inliers, self._recipe.smoothing)

    def _rounded_image(self, ranges: Ranges) -> Value:
        """No channel is shifted, since the padding has to stay 0."""
        x, low, high = self._x, np.minimum(ranges.low, 0), np.maximum(ranges.high, 0)
        affine = []
        if self._recipe.smoothing:
            self._factor = 1 / _smoothed(np.maximum(high, -low), self._recipe.smoothing)
            low, high = low * self._factor, high * self._factor
            affine.append(shapes.along(constant(self._factor), 1, x.rank))
        reach = self._recipe.reach
        if low.min() == 0:
            return quantize(x, max(float(high.max()) * reach / _TOP, _TINY), 0, affine)
        return quantize(x, float(max(high.max(), -low.min())) * reach / 127, 128, affine)

    def _inverse(self) -> Tensor:
        """Of the factor. It is 0 for an outlier, whose rounded value thus counts for nothing."""
        inverse = _tensor(self._factor).reciprocal()
        inverse[self._outliers] = 0
        return inverse

    def _scaled(self, weight: Tensor) -> Tensor:
        return weight if self._factor is None else weight * self._inverse()[:, None]

    def _codes(self, weight: Tensor) -> Value:
        recipe, ranges = self._recipe, self._ranges
        if recipe.bits == 8:
            return rounding.in_bytes(self._scaled(weight), 1, saturates=self._saturates)
        factor, matters = 1 if self._factor is None else self._factor, None
        if ranges is not None:
            matters = _tensor(abs(ranges.square - ranges.mean**2) * factor**2)
        return rounding.in_nibbles(self._scaled(weight), recipe.group, matters)

    def _linear(self, product: Value, weight: Tensor) -> Value:
        codes, outliers = self._codes(weight), self._outliers
        attrs: dict[str, Any] = {"group": GROUP} if self._recipe.scales == "groups" else {}
        result = Value("matmul", [self._input, codes], FLOAT, product.shape, **attrs)
        if self._row_scale is not None:
            result = result * self._row_scale
        if self._ranges is None:
            return result
        mean = self._ranges.mean
        given = _tensor(mean if self._factor is None else mean * self._factor + self._shift)
        lost = _tensor(mean) @ weight - given @ compute(codes)
        if len(outliers):
            apart = shapes.take(self._x, constant(outliers), self._x.rank - 1)
            rows = weight[outliers].numpy()
            result += Value("matmul", [apart, constant(rows)], FLOAT, product.shape)
            lost -= _tensor(mean[outliers] @ rows)
        return result + constant(lost.numpy())

    def _convolution(self, conv: Value, weight: Tensor) -> Value:
        assert self._ranges is not None
        groups = conv.attrs["groups"]

        def for_each_weight(row: np.ndarray) -> Tensor:
            by_output = _tensor(row).view(groups, -1).repeat_interleave(len(weight) // groups, 0)
            return by_output.view(*weight.shape[:2], *[1] * (weight.dim() - 2))

        factor = 1 if self._factor is None else for_each_weight(self._factor)
        codes = rounding.in_bytes(weight / factor, 0, saturates=self._saturates)
        lost = (weight - compute(codes) * factor) * for_each_weight(self._ranges.mean)
        result = Value("conv", [self._input, codes], FLOAT, conv.shape, **conv.attrs)
        return result + shapes.along(constant(lost.flatten(1).sum(1).numpy()), 1, conv.rank)


def _energy_by_channel(product: Value) -> np.ndarray:
    weight = compute(weight_of(product))
    if product.op == "conv":
        weight = weight.unflatten(0, (product.attrs["groups"], -1)).transpose(1, 2).flatten(0, 1)
    return torch.linalg.vector_norm(weight.flatten(1), dim=1).double().square().numpy()


def _floor_of(x: Value) -> float | None:
    x = shapes.before_reshaping(x)
    if x.op == "where" and (test := x.inputs[0]).op == "lt" and test.inputs[0] is x.inputs[2]:
        return 0.0 if number_of(test.inputs[1]) == number_of(x.inputs[1]) == 0 else None  # A ReLU.
    return _FLOORS.get(x.op)


def _tensor(row: np.ndarray) -> Tensor:
    return torch.tensor(row, dtype=torch.float32)


def _smoothed(sizes: np.ndarray, smoothing: float) -> np.ndarray:
    """From the largest for all channels, with 0, to each one's own, with 1."""
    largest = max(float(sizes.max()), _TINY)
    least = max(_LEAST_RANGE * float(np.median(sizes)), 1e-3 * largest)
    smoothed: np.ndarray = largest * (np.maximum(sizes, least) / largest) ** smoothing
    return smoothed
