"""Spells out the operations in which an engine would lose a NaN or an infinity."""

import math
from collections.abc import Callable, Collection

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import EntryCheck, Program
from fxsplit_backend.ir.value import FLOAT, Value, array_of, elementwise, in_order, where

#: From inputs and weights up to this, the `_TAME` operations make no NaN short of overflow.
TAME_LIMIT = 1e8
_TAME = shapes.MOVING | {"conv", "conv_transpose", "matmul", "add", "sub", "mul", "mean", "cast"}
_TAME |= {"relu", "clamp", "max_pool", "avg_pool", "sigmoid", "tanh", "silu", "hardswish", "gelu"}
_TAME |= {"leaky_relu", "quantize"}
#: Spelling these out would stop their fusion into a convolution, or double their cost.
_FUSED = ("relu", "clamp", "max_pool")


def keep_nans(program: Program, losing: Collection[str]) -> None:
    """`losing` names the operations in which the engine loses them."""
    spared = _spared(program, losing)
    users = program.users()

    def replacement(value: Value) -> Value | None:
        if value.op not in losing or value.kind is not FLOAT or value in spared:
            return None
        if value.op == "softmax" and _row_is_summed(value, users):
            return None
        return _SPELLINGS[value.op](value, *value.inputs)

    program.rewrite(replacement)


def _spared(program: Program, losing: Collection[str]) -> set[Value]:
    """The activations of convolutions that no NaN can reach, once their inputs are checked."""
    values = program.values()
    if not any(value.op == "conv" for value in values):
        return set()
    tame: set[Value] = set()
    convolved: set[Value] = set()
    for value in values:
        if _is_tame(value, tame):
            tame.add(value)
            if value.op == "conv" or not convolved.isdisjoint(value.inputs):
                convolved.add(value)
    spared = {value for value in convolved if value.op in _FUSED and value.op in losing}
    reason = f"an input of a convolution is NaN or beyond {TAME_LIMIT:.0e}"
    for value in in_order(v for v in values if v in spared):
        if value.op == "input" and value.kind is FLOAT:
            check = EntryCheck(value.attrs["position"], -TAME_LIMIT, TAME_LIMIT, reason)
            program.entry_checks.append(check)
    return spared


def _is_tame(value: Value, tame: set[Value]) -> bool:
    if value.kind is not FLOAT or value.op in ("input", "dequantize"):
        return True
    if (array := array_of(value)) is not None:
        return bool(array.size and array.min() >= -TAME_LIMIT and array.max() <= TAME_LIMIT)
    if value.op == "div":
        divisor = array_of(value.inputs[1])
        return value.inputs[0] in tame and divisor is not None and abs(divisor).min() >= 1e-3
    return value.op in _TAME and tame.issuperset(value.inputs)


def _row_is_summed(softmax: Value, users: dict[Value, list[Value | None]]) -> bool:
    """In a product, one NaN in a row has the effect of a whole row of them."""
    return softmax.attrs["axis"] == softmax.rank - 1 and all(
        user is not None and user.op == "matmul" and user.inputs[1] is not softmax
        for user in users[softmax]
    )


def _isnan(x: Value) -> Value:
    return elementwise("isnan", x)


def _extreme(value: Value, x: Value) -> Value:
    """The same window or axes over a code for each element says where the engine went wrong."""
    worst = math.inf if value.op == "amin" else -math.inf
    codes = where(_isnan(x), 2.0, where(elementwise("eq", x, worst), 0.0, 1.0))
    op = "amax" if value.op == "amin" else value.op
    code = Value(op, [codes], FLOAT, value.shape, **value.attrs)
    return where(code > 1.5, math.nan, where(code < 0.5, worst, value))


def _whole_row(value: Value, x: Value) -> Value:
    broken = shapes.reduce("amax", ~(x < math.inf), [value.attrs["axis"]], keep=True)
    return where(broken, math.nan, value)


def _clamp(value: Value, x: Value) -> Value:
    low, high = value.attrs["low"], value.attrs["high"]
    return where(x < low, low, where(x > high, high, x))


def _passed_on(value: Value, x: Value) -> Value:
    return where(_isnan(x), x, value)


_SPELLINGS: dict[str, Callable[..., Value]] = {
    "relu": lambda value, x: where(x < 0, 0.0, x),
    "clamp": _clamp,
    "maximum": lambda value, a, b: where((a > b) | _isnan(a), a, b),
    "minimum": lambda value, a, b: where((a < b) | _isnan(a), a, b),
    "exp": _passed_on,
    "amax": _extreme,
    "amin": _extreme,
    "max_pool": _extreme,
    "softmax": _whole_row,
    "log_softmax": _whole_row,
}
