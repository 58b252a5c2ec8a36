"""A wide 3x3 convolution by Winograd's method, which needs a quarter of the products.

The image is cut into overlapping 6x6 tiles. Each tile and each filter, taken as polynomials, are
evaluated at a grid of points; the values are multiplied; and a 4x4 tile of the result is
interpolated from them. Each of the three steps is one matrix product over all tiles.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import EntryCheck, Program
from fxsplit_backend.ir.rules.layers import matmul
from fxsplit_backend.ir.value import (
    FLOAT,
    INT,
    Size,
    Value,
    array_of,
    cast,
    constant,
    credit,
    elementwise,
)
from fxsplit_backend.targets.openvino import shared
from fxsplit_backend.targets.openvino.panels import WIDTH
from fxsplit_backend.targets.threads import engine_threads

_SIDE, _SPAN = 4, 6
_GRID = _SPAN**2
#: The sixth is infinity. Points near 1 round least.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
#: With fewer channels, moving the tiles costs more than the products that are saved.
_LEAST_CHANNELS = 128
#: With fewer tiles than this for each thread, the time goes in reading the larger filters.
_TILES_A_THREAD = 15
#: The tiles are held three times over, so a larger convolution keeps to the plain method.
_MOST_ELEMENTS = 1 << 24
#: The method is used where its estimated cost is below this share of the convolution's.
_WORTHWHILE = 0.8
#: A value rounds away what is far smaller in its tile, by about 1e-6 of itself.
_MOST_CONTRAST = 16
_UNEVEN = (
    f"an input of a convolution has a value over {_MOST_CONTRAST} times those near it, which "
    "Winograd's method would round away"
)
#: OpenVINO computes an index exactly below this.
_MOST_ROWS = 1 << 24
#: An index past every image, for which OpenVINO gives zeros: the padding.
_OUTSIDE = 1 << 30
_NEEDED = {"stride": (1, 1), "dilation": (1, 1), "groups": 1}
_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_TAILS = ("add", "mul", "relu", "leaky_relu", "clamp", "silu", "hardswish")


def use_where_it_pays(program: Program, examples: Sequence[Any]) -> None:
    flags: list[tuple[Value, str]] = []

    def replacement(conv: Value) -> Value | None:
        if not _is_wide_3x3(conv):
            return None
        checks = []
        if isinstance(batch := conv.shape[0], Value):
            if batch.op != "dim" or batch.inputs[0].op != "input":
                return None
            position, axis = batch.inputs[0].attrs["position"], batch.attrs["axis"]
            most = _MOST_ROWS // _rows_an_image(conv)
            checks.append(EntryCheck(position, 0, most, f"a batch is larger than {most}", axis))
            port: Any = program.arguments[position]
            batch = examples[position].shape[port.order[axis]]
        if _relative_cost(conv, batch) >= _WORTHWHILE:
            return None
        program.entry_checks += checks
        weight = conv.inputs[1].attrs["array"]
        flags.append((_is_even(conv.inputs[0], weight), _UNEVEN))
        credit(flags[-1][0], conv.origins)
        return _convolve(conv, weight)

    program.rewrite(replacement)
    program.add_flags(flags)
    program.avoidable |= {_UNEVEN}


def _is_even(x: Value, weight: np.ndarray) -> Value:
    """1 if each 3x3 window has a pixel that comes near the strongest of any tile that it is in.

    A NaN or an infinity, which would spread over its tile, gives 0.
    """
    pixels = shapes.permute(x, _CHANNELS_LAST)
    reach = constant(abs(weight).max((0, 2, 3))[:, None])
    strength = matmul(pixels if x.op == "relu" else elementwise("abs", pixels), reach)
    strength = shapes.reshape(strength, [x.shape[0], 1, *x.shape[2:]])

    def strongest(radius: int) -> Value:
        window = {"kernel": 2 * radius + 1, "padding": radius, "after": radius}
        attrs = {key: (n, n) for key, n in (window | {"stride": 1, "dilation": 1}).items()}
        return Value("max_pool", [strength], FLOAT, strength.shape, **attrs)

    excess = strongest(_SIDE) + strength - strongest(1) * (_MOST_CONTRAST + 1)
    return shapes.reduce("amin", cast(excess <= 0, INT))


def _is_wide_3x3(value: Value) -> bool:
    if value.op != "conv" or "precision" in value.attrs:
        return False
    x, weight = value.inputs[0], array_of(value.inputs[1])
    if weight is None or weight.shape[2:] != (3, 3) or not _NEEDED.items() <= value.attrs.items():
        return False
    wide = min(weight.shape[:2]) >= _LEAST_CHANNELS and len(weight) % WIDTH == 0
    return wide and shapes.is_fixed(x.shape[1:])


def channels_last_longer(value: Value) -> Value | None:
    """The norm and activation that follow are done before the change of layout. OpenVINO's next
    convolution wants channels last too, and the two changes then cancel."""
    if value.op not in _TAILS or value.inputs[0].attrs.get("order") != _CHANNELS_FIRST:
        return None
    x, *others = value.inputs
    if value.shape != x.shape or any(o.op != "constant" or o.rank not in (0, 4) for o in others):
        return None
    inputs = [shapes.permute(v, _CHANNELS_LAST) if v.rank else v for v in value.inputs]
    moved = Value(value.op, inputs, value.kind, inputs[0].shape, **value.attrs)
    return shapes.permute(moved, _CHANNELS_FIRST)


def _rows_an_image(conv: Value) -> int:
    """A bound on the rows that either of `_convolve`'s indices counts."""
    sizes: Any = conv.shape[1:]
    filters, height, width = sizes
    return int((height + _SIDE) * (width + _SIDE) * filters // WIDTH)


def _relative_cost(conv: Value, batch: int) -> float:
    sizes: Any = *conv.shape[1:], conv.inputs[0].shape[1]
    filters, height, width, channels = sizes
    tiles = batch * -(-height // _SIDE) * -(-width // _SIDE)
    if _GRID * tiles * max(channels, filters) > _MOST_ELEMENTS:
        return math.inf
    least_tiles = _TILES_A_THREAD * max(engine_threads(), 2)
    products = _GRID * max(tiles, least_tiles) * channels * filters
    # Such narrow products, with the moves around them, run at about half the rate.
    transforms = 2 * _GRID * tiles * (_GRID * channels + _SIDE**2 * filters)
    return float(products + transforms) / (9 * batch * height * width * channels * filters)


def _convolve(conv: Value, weight: np.ndarray) -> Value:
    x, (filters, channels) = conv.inputs[0], weight.shape[:2]
    sizes: Any = *conv.shape, *x.shape[2:]
    batch, _, height, width, x_height, x_width = sizes
    down, across, panels = -(-height // _SIDE), -(-width // _SIDE), filters // WIDTH
    images, all_tiles = shapes.count_to(batch), batch * (down * across)

    # Where each pixel of each tile is in the input, as [place in its tile, image, tile].
    offset, (top, left) = np.arange(_SPAN), conv.attrs["padding"]
    row = offset[:, None, None, None] + _SIDE * np.arange(down)[:, None] - top
    column = offset[:, None, None] + _SIDE * np.arange(across) - left
    inside = (row >= 0) & (row < x_height) & (column >= 0) & (column < x_width)
    places = np.where(inside, row * x_width + column, _OUTSIDE).reshape(_GRID, 1, -1)
    index = constant(places) + shapes.along(images, 1, 3) * (x_height * x_width)
    tiles = _rows(shapes.permute(x, _CHANNELS_LAST), index)

    evaluated = _mix(np.linalg.inv(_powers(_SPAN)).T, tiles, all_tiles)
    transformed = shared.packed(weight, _pack, [_GRID, panels, channels, WIDTH])
    products = matmul(shapes.unsqueeze(evaluated, 1), transformed)
    interpolated = _mix(_powers(_SIDE).T, products, all_tiles * panels)

    # Where each panel of each pixel is among [place in its tile, panel, image, tile].
    y, z = np.arange(height)[:, None, None], np.arange(width)[:, None]
    place = constant((y % _SIDE * _SIDE + z % _SIDE) * panels + np.arange(panels))
    tile = constant(y // _SIDE * across + z // _SIDE)
    index = place * all_tiles + tile + shapes.along(images, 0, 4) * (down * across)
    result = shapes.reshape(_rows(interpolated, index), [batch, height, width, filters])
    return shapes.permute(result, _CHANNELS_FIRST)


def _rows(x: Value, index: Value) -> Value:
    """The rows of `x`, counted over all its axes but the last."""
    rows = shapes.reshape(x, [shapes.product(x.shape[:-1]), x.shape[-1]])
    return shapes.take(rows, index, 0)


def _mix(matrix: np.ndarray, x: Value, tiles: Size) -> Value:
    """Apply `matrix` down and across each tile. A tile's points are along the first axis of `x`."""
    both_ways, depth = constant(np.kron(matrix, matrix), FLOAT), x.shape[-1]
    mixed = matmul(both_ways, shapes.reshape(x, [x.shape[0], tiles * depth]))
    return shapes.reshape(mixed, [mixed.shape[0], tiles, depth])


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _pack(weight: np.ndarray, panels: np.ndarray) -> None:
    evaluate = np.kron(_powers(3), _powers(3))
    for channel in range(weight.shape[1]):
        values = evaluate @ weight[:, channel].reshape(-1, 9).T
        # Unused filters decay to subnormal numbers, on which some CPUs are very slow.
        values *= abs(values) >= np.finfo(np.float32).tiny
        panels[:, :, channel] = values.reshape(_GRID, -1, WIDTH)
