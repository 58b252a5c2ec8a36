"""Spells out the operations in which an engine would be less accurate than PyTorch."""

import math
from collections.abc import Callable, Collection

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.shapes import product, reduce, reshape
from fxsplit_backend.ir.value import FLOAT, Size, Value, cast, elementwise, where

#: Engines add one term after another, so on a flat image the error grows with their number. PyTorch
#: adds in a tree. Over this many terms it stays below 4e-6.
_MOST_TERMS = 256
#: A length with no divisor from here to `_MOST_TERMS` is padded, which costs a copy.
_FEWEST_TERMS = 8
#: A length that changes is split so often. That is enough for all that the guard on sizes admits.
_SPLITS = 2


def spell_long_log_softmax(program: Program) -> None:
    """So that its sum is one that `sum_in_stages` sees. A kernel may add it up in one go."""

    def replacement(value: Value) -> Value | None:
        if value.op != "log_softmax":
            return None
        (x,), axis = value.inputs, value.attrs["axis"]
        if _is_short(x.shape[axis]):
            return None
        shifted = x - reduce("amax", x, [axis], keep=True)
        total = reduce("sum", elementwise("exp", shifted), [axis], keep=True)
        return shifted - elementwise("log", total)

    program.rewrite(replacement)


def sum_in_stages(program: Program) -> None:
    program.rewrite(_staged)


def _staged(value: Value) -> Value | None:
    if value.op not in ("sum", "mean") or value.kind is not FLOAT or "rough" in value.attrs:
        return None
    x, axes = value.inputs[0], value.attrs["axes"]
    count = product(x.shape[axis] for axis in axes)
    if _is_short(count):
        return None
    stage: list[int] = []
    for axis in reversed(axes):
        if not _is_short(product(x.shape[a] for a in (*stage, axis))):
            x, stage = reduce("sum", x, stage, keep=True), []
        if _is_short(x.shape[axis]):
            stage.append(axis)
        else:
            x = _long_sum(x, axis)
    x = reshape(reduce("sum", x, stage, keep=True), value.shape)
    if value.op == "sum":
        return x
    # As floats, since the number of elements may be more than an engine's integers hold.
    return x / math.prod(cast(value.inputs[0].shape[axis], FLOAT) for axis in axes)


def _is_short(count: Size) -> bool:
    return isinstance(count, int) and count <= _MOST_TERMS


def _long_sum(x: Value, axis: int) -> Value:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    outer, inner = product(before), [product(after)] * any(size != 1 for size in after)
    rows, splits = reshape(x, [outer, length, *inner]), 0
    while not _is_short(length) and (isinstance(length, int) or splits < _SPLITS):
        terms = _divisor(length)
        count = length // terms if terms else (length + (_MOST_TERMS - 1)) // _MOST_TERMS
        if not terms:
            block = (length + count - 1) // count
            rows = shapes.pad(rows, [(0, 0), (0, count * block - length), *[(0, 0)] * len(inner)])
        blocks = reshape(rows, [outer, count, terms or block, *inner])
        rows, length, splits = reduce("sum", blocks, [2]), count, splits + 1
    return reshape(reduce("sum", rows, [1]), [*before, 1, *after])


def _divisor(length: Size) -> int | None:
    candidates = range(_MOST_TERMS, _FEWEST_TERMS - 1, -1) if isinstance(length, int) else ()
    return next((terms for terms in candidates if length % terms == 0), None)


def keep_tails(program: Program, losing: Collection[str]) -> None:
    """`losing` names the functions whose small results the engine gets only to about 1e-7."""
    program.rewrite(lambda v: _SPELLINGS[v.op](v, *v.inputs) if v.op in losing else None)


def _erf(value: Value, x: Value) -> Value:
    """Below 1/2, six terms of its series are exact in float32."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    square = x * x
    series = square * terms.pop()
    while len(terms) > 1:
        series = (series + terms.pop()) * square
    return where(square < 1 / 4, x * (series + terms.pop()), value)


_SPELLINGS: dict[str, Callable[[Value, Value], Value]] = {
    "erf": _erf,
    "sigmoid": lambda value, x: 1 / (elementwise("exp", -x) + 1),
    "silu": lambda value, x: x / (elementwise("exp", x * -value.attrs.get("slope", 1)) + 1),
}
