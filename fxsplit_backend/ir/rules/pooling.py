"""Rules for pooling, and for sampling an image at given points."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.layers import each_axis, require_float, traced_sizes
from fxsplit_backend.ir.rules.table import aten, rule, unavailable
from fxsplit_backend.ir.shapes import reduce, reshape, unsqueeze
from fxsplit_backend.ir.value import (
    FLOAT,
    INT,
    Operand,
    Size,
    Unsupported,
    Value,
    as_value,
    cast,
    elementwise,
    only_if,
    where,
)

_TIES = "engines pick among equal maxima differently"


def _pool(node: Node, op: str, x: Value, count: int, window: Sequence[Any], **attrs: Any) -> Value:
    require_float(x)
    kernel, padding, dilation = (each_axis(window[i], count) for i in (0, 2, 3))
    stride, sizes, after = each_axis(window[1] or kernel, count), traced_sizes(node, count), padding
    if window[4]:  # ceil_mode, which engines read differently: say how far the last window reaches.
        if None not in sizes and shapes.is_fixed(x.shape[-count:]):
            rows: Any = zip(sizes, stride, kernel, dilation, x.shape[-count:], padding, strict=True)
            after = tuple(
                max((n - 1) * s + (k - 1) * d + 1 - size - p, p) for n, s, k, d, size, p in rows
            )
        elif any(p + s > k for p, s, k in zip(padding, stride, kernel, strict=True)):
            raise Unsupported("whether its last window counts changes from call to call")
        else:
            after = tuple(p + s - 1 for p, s in zip(padding, stride, strict=True))
        if after != padding and attrs.get("count_padding"):
            if any(padding):
                raise Unsupported("engines count the padding of a last, partial window differently")
            attrs["count_padding"] = False
    if any(a >= k for a, k in zip(after, kernel, strict=True)):
        raise Unsupported("its last window reaches too far past the edge")
    for size, step, margin in zip(x.shape[-count:], dilation, padding, strict=True):
        if margin and step > 1:  # The maximum of nothing is -inf, and finite in an engine.
            x = only_if(x, as_value(size) >= step, "a dilated window may hold padding alone")
    batch = x if x.rank == count + 2 else unsqueeze(x, 0)
    attrs.update(kernel=kernel, stride=stride, padding=padding, after=after, dilation=dilation)
    result = Value(op, [batch], FLOAT, [*batch.shape[:2], *sizes], **attrs)
    return result if batch is x else reshape(result, result.shape[1:])


def _dimensions(node: Node) -> int:
    return 3 if "3d" in str(node.target) else 2


@rule(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def _max_pool(node: Node, x: Value, *window: Any) -> tuple[Value, Value]:
    return _pool(node, "max_pool", x, _dimensions(node), window), unavailable(_TIES)


@rule(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _avg_pool(node: Node, x: Value, *settings: Any) -> Value:
    kernel, stride, padding, ceil_mode, count_padding, divisor = settings
    if divisor is not None:
        raise Unsupported("the engine has no divisor_override")
    window = kernel, stride, padding, 1, ceil_mode
    return _pool(node, "avg_pool", x, _dimensions(node), window, count_padding=count_padding)


def _adaptive(x: Value, wanted: list[Size], *, average: bool) -> Value:
    """One axis at a time. Windows differ in length, so each is filled up to the longest."""
    require_float(x)
    for axis, count in enumerate(wanted, x.rank - len(wanted)):
        size = x.shape[axis]
        starts = unsqueeze(shapes.count_to(count), 1) * size
        starts, ends = starts // count, (starts + size + count - 1) // count
        places = starts + shapes.count_to((size + count - 1) // count + 1)
        windows = shapes.take(x, elementwise("minimum", places, ends - 1), axis)
        if average:
            inner = [1] * (x.rank - axis - 1)
            weights = where(places < ends, 1 / cast(ends - starts, FLOAT), 0)
            weights = reshape(weights, [*weights.shape, *inner])
            windows = where(weights > 0, windows * weights, 0)
        x = reduce("sum" if average else "amax", windows, [axis + 1])
    return x


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_avg_pool(node: Node, x: Value, wanted: list[Size]) -> Value:
    count = len(wanted)
    sizes: Any = list(zip(x.shape[-count:], wanted, strict=True))
    if not shapes.is_fixed([*x.shape[-count:], *wanted]) or any(a % b for a, b in sizes):
        return _adaptive(x, wanted, average=True)
    kernel = [a // b for a, b in sizes]
    return _pool(node, "avg_pool", x, count, (kernel, kernel, 0, 1, False), count_padding=False)


@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(node: Node, x: Value, wanted: list[Size]) -> tuple[Value, Value]:
    return _adaptive(x, wanted, average=False), unavailable(_TIES)


_BILINEAR, _ZEROS, _BORDER = 0, 0, 1


@rule(aten.grid_sampler_2d.default)
def _grid_sample(node: Node, x: Value, grid: Value, mode: int, edge: int, corners: bool) -> Value:
    if mode != _BILINEAR or edge not in (_ZEROS, _BORDER):
        raise Unsupported("the engine samples bilinearly, with zeros or the border outside")
    batch, channels, height, width = x.shape
    count = shapes.product(grid.shape[1:3])
    grid = only_if(grid, elementwise("abs", grid) < 1e30, "a point to sample at is not finite")
    points = reshape(grid, [batch, 1, count, 2])
    columns, rows = (
        _neighbours(shapes.take(points, as_value(i), 3), size, edge, corners)
        for i, size in enumerate((width, height))
    )
    pixels, shape = reshape(x, [batch, channels, height * width]), [batch, channels, count]
    terms = []
    for row, row_weight, row_inside in rows:
        for column, column_weight, column_inside in columns:
            index = shapes.expand(row * width + column, shape)
            picked = Value("gather", [pixels, index], FLOAT, shape, axis=2)
            inside = where(row_inside & column_inside, picked, 0)
            terms.append(inside * (row_weight * column_weight))
    return reshape(sum(terms[1:], terms[0]), [batch, channels, *grid.shape[1:3]])


def _neighbours(point: Value, size: Size, edge: int, corners: bool) -> list[tuple[Value, ...]]:
    """Of the pixels on either side: a position in the image, a weight, and whether it is in it."""
    last = cast(size - 1, FLOAT)
    place = (point + 1) * (last / 2) if corners else (point + 1) * ((last + 1) / 2) - 0.5
    place = _clamped(place, 0, last) if edge == _BORDER else place
    before = elementwise("floor", place)
    return [
        (_clamped(cast(_clamped(at, 0, last), INT), 0, size - 1), weight, (at >= 0) & (at <= last))
        for at, weight in ((before, 1 - (place - before)), (before + 1, place - before))
    ]


def _clamped(x: Value, low: Operand, high: Operand) -> Value:
    return elementwise("minimum", elementwise("maximum", x, low), high)
