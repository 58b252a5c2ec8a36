"""The range that an integer value lies in, from the ranges of its inputs."""

import math
from collections.abc import Callable, Mapping

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.value import BOOL, FLOAT, Size, Value

Bounds = tuple[float, float]
ANY: Bounds = (-math.inf, math.inf)
_AS_FIRST_INPUT = shapes.RESHAPING | {"take", "gather", "cast", "amax", "amin", "only_if"}


def bounds_of(value: Value, known: Mapping[Value, Bounds]) -> Bounds:
    if value.kind is FLOAT:
        return ANY
    if value.kind is BOOL:
        return 0, 1
    if value.op == "constant":
        array = value.attrs["array"]
        return (int(array.min()), int(array.max())) if array.size else (0, 0)
    inputs = [known[source] for source in value.inputs]
    if value.op in ("sum", "cumsum"):
        axes = value.attrs.get("axes") or [value.attrs["axis"]]
        count = math.prod(_most(value.inputs[0].shape[axis], known) for axis in axes)
        return _product(inputs[0], (0, count))
    if value.op == "largest":
        return 0, _most(value.inputs[0].shape[value.attrs["axis"]], known) - 1
    if value.op in _AS_FIRST_INPUT:
        return inputs[0]
    return _RULES[value.op](*inputs) if value.op in _RULES else ANY


def _most(size: Size, known: Mapping[Value, Bounds]) -> float:
    return size if isinstance(size, int) else known.get(size, ANY)[1]


def _union(*ranges: Bounds) -> Bounds:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _no_larger(a: Bounds) -> Bounds:
    largest = max(-a[0], a[1])
    return -largest, largest


def _same_width(a: Bounds, b: Bounds) -> Bounds:
    low, high = _union(a, b)
    if math.isinf(high - low):
        return ANY
    width = max(int(high), -int(low) - 1).bit_length()
    return (0 if low >= 0 else -(2**width)), 2**width - 1


def _masked(a: Bounds, b: Bounds) -> Bounds:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else _same_width(a, b)


_RULES: dict[str, Callable[..., Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": _product,
    "floordiv": lambda a, b: _union(a, (0, 0)) if b[0] > 0 else _no_larger(a),
    "mod": lambda a, b: (0, b[1] - 1) if b[0] > 0 else _no_larger(b),
    "bit_and": _masked,
    "bit_or": _same_width,
    "bit_xor": _same_width,
    "abs": lambda a: (max(a[0], 0), _no_larger(a)[1]),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "where": lambda condition, a, b: _union(a, b),
    "concat": _union,
    "pad": lambda x, before, after, fill: _union(x, fill),
    "scatter": lambda x, index, updates: _union(x, updates),
    "range": lambda size: (0, max(size[1] - 1, 0)),
    "dim": lambda x: (0, math.inf),
    "empty": lambda: (0, 0),
    "within": lambda x, low, high: (max(x[0], low[0]), min(x[1], high[1])),
}
