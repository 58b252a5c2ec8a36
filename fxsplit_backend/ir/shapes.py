"""Operations that move, pick or reduce elements."""

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from fxsplit_backend.ir.value import (
    BOOL,
    INT,
    Operand,
    Size,
    Value,
    array_of,
    as_value,
    cast,
    constant,
)

#: Each element of the result is an element of an input. These take a shape after the first input.
RESHAPING = frozenset({"reshape", "permute", "expand", "slice"})
MOVING = RESHAPING | {"concat", "take", "gather", "pad"}

#: The end of a slice that runs to the end, in a range that every engine can hold.
END = 2**31 - 1


def is_fixed(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Value) for size in sizes)


def product(sizes: Iterable[Size]) -> Size:
    factors = [size for size in sizes if size != 1]
    return functools.reduce(operator.mul, factors) if factors else 1


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def vector(sizes: Sequence[Size]) -> Value:
    if is_fixed(sizes):
        return constant(sizes, INT)
    return concat([reshape(as_value(size), [1]) for size in sizes], 0)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """In the engines' pattern 0 keeps a size and -1 is the rest; a constant one fuses best."""
    if x.op == "reshape":
        x = x.inputs[0]
    if tuple(shape) == x.shape:
        return x
    if x.op == "constant" and is_fixed(shape):
        array = x.attrs["array"].reshape(shape)
        return Value("constant", (), x.kind, shape, **{**x.attrs, "array": array})
    pattern = [
        0 if isinstance(size, Value) and x.shape[axis : axis + 1] == (size,) else size
        for axis, size in enumerate(shape)
    ]
    changing = [axis for axis, size in enumerate(pattern) if isinstance(size, Value)]
    if len(changing) == 1:
        pattern[changing[0]] = -1
    return Value("reshape", [x, vector(pattern)], x.kind, shape)


def unsqueeze(x: Value, axis: int) -> Value:
    axis %= x.rank + 1
    return reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


def permute(x: Value, order: Sequence[int]) -> Value:
    shape = [x.shape[axis] for axis in order]
    if x.op == "permute":
        x, order = x.inputs[0], [x.attrs["order"][axis] for axis in order]
    if list(order) == sorted(order):
        return x
    if x.op == "constant":
        array = x.attrs["array"].transpose(order)
        return Value("constant", (), x.kind, shape, **{**x.attrs, "array": array})
    return Value("permute", [x], x.kind, shape, order=tuple(order))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def transpose(x: Value, a: int = -2, b: int = -1) -> Value:
    order = list(range(x.rank))
    if x.rank:
        order[a], order[b] = order[b], order[a]
    return permute(x, order)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    if x.op == "expand":
        x = x.inputs[0]
    padded = (1,) * (len(shape) - x.rank) + x.shape
    if padded == tuple(shape):
        return reshape(x, shape)
    growth = [size if own == 1 else 1 for own, size in zip(padded, shape, strict=True)]
    return Value("expand", [x, vector(growth)], x.kind, shape)


def narrow(x: Value, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
    """A slice along one axis, with Python's rules for ends that are negative or too large."""
    size = x.shape[axis]
    start, stop = (s if isinstance(s, Value) else max(-END, min(s, END)) for s in (start, stop))
    if start == 0 and step == 1 and stop in (END, size):
        return x
    length = None
    if isinstance(size, int) and isinstance(start, int) and isinstance(stop, int):
        length = len(range(size)[start:stop:step])
    shape = [*x.shape[:axis], length, *x.shape[axis + 1 :]]
    ends = [vector([start]), vector([stop])]
    return Value("slice", [x, *ends], x.kind, shape, axis=axis, step=step)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    first, sizes = parts[0], [part.shape[axis] for part in parts]
    shape = [*first.shape[:axis], sum(sizes) if is_fixed(sizes) else None, *first.shape[axis + 1 :]]
    return Value("concat", parts, first.kind, shape, axis=axis)


def pad(x: Value, sides: Sequence[tuple[Size, Size]], fill: Operand = 0) -> Value:
    """`sides` has the number of elements to add before and after each axis."""
    pairs = zip(x.shape, sides, strict=True)
    shape = [size if a == b == 0 else a + size + b for size, (a, b) in pairs]
    if tuple(shape) == x.shape:
        return x
    widths = [vector(side) for side in zip(*sides, strict=True)]
    return Value("pad", [x, *widths, cast(fill, x.kind)], x.kind, shape)


def before_reshaping(x: Value) -> Value:
    """The value that `x` has all its elements from."""
    while x.op in RESHAPING:
        x = x.inputs[0]
    return x


def take(x: Value, index: Value, axis: int) -> Value:
    """`x[:, index]`, with `axis` colons. The index must be in range."""
    shape = [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]]
    return Value("take", [x, index], x.kind, shape, axis=axis)


def count_to(size: Size) -> Value:
    """0, 1, ..., size - 1."""
    if isinstance(size, int):
        return constant(np.arange(size))
    return Value("range", [size], INT, [size])


def along(row: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return reshape(row, [row.shape[0] if i == axis else 1 for i in range(rank)])


def full(shape: Sequence[Size], fill: Operand) -> Value:
    return expand(as_value(fill), shape)


def reduce(op: str, x: Value, axes: Iterable[int] | None = None, keep: bool = False) -> Value:
    """`op` is sum, mean, prod, amax or amin. No `axes` means all."""
    if x.kind is BOOL and op in ("amax", "amin"):
        if (array := array_of(x)) is not None:
            fold = np.any if op == "amax" else np.all
            return constant(fold(array, None if axes is None else tuple(axes), keepdims=keep))
        return cast(reduce(op, cast(x, INT), axes, keep), BOOL)
    chosen = tuple(sorted({axis_of(x, axis) for axis in (range(x.rank) if axes is None else axes)}))
    if x.rank == 0 or not chosen:
        return x
    shape = [1 if i in chosen else s for i, s in enumerate(x.shape) if keep or i not in chosen]
    return Value(op, [x], x.kind, shape, axes=chosen, keep=keep)
