"""Arithmetic that has to be exact: quotients, remainders, powers of integers, and bits."""

import math

import numpy as np

from fxsplit_backend.ir.value import (
    BOOL,
    FLOAT,
    INT,
    Operand,
    Unsupported,
    Value,
    array_of,
    as_value,
    cast,
    elementwise,
    trunc,
    where,
    within,
)

#: A larger exponent, or shift, takes every integer but 0, 1 and -1 out of any engine's range.
_MOST_BITS = 31


def sign(operand: Operand) -> Value:
    x = as_value(operand)
    return cast(x > 0, INT) - cast(x < 0, INT)


def _is_float(*operands: Operand) -> bool:
    return any(as_value(operand).kind is FLOAT for operand in operands)


def _divisor(operand: Operand) -> Value:
    b = as_value(operand)
    if (array := array_of(b)) is not None and array.all():
        return cast(b, INT)
    size = within(elementwise("abs", b), 1, 2**62, "an integer is divided by zero")
    return where(b < 0, -size, size)


def _binary_quotient(a: Operand, b: Operand) -> Value:
    """PyTorch starts from an exact remainder, which engines have for a power of two alone."""
    array = array_of(as_value(b))
    if array is None or not (abs(np.frexp(array)[0]) == 0.5).all():
        raise Unsupported(
            "engines round a floating-point quotient or remainder differently, "
            "unless the divisor is a power of two"
        )
    quotient = as_value(a) / b
    return where(elementwise("abs", a) < math.inf, quotient, math.nan)


def floor_divide(a: Operand, b: Operand) -> Value:
    return elementwise("floor", _binary_quotient(a, b)) if _is_float(a, b) else a // _divisor(b)


def remainder(a: Operand, b: Operand) -> Value:
    return a - floor_divide(a, b) * b if _is_float(a, b) else a % _divisor(b)


def trunc_divide(a: Operand, b: Operand) -> Value:
    if _is_float(a, b):
        return trunc(as_value(a) / b)
    return elementwise("abs", a) // elementwise("abs", _divisor(b)) * sign(a) * sign(b)


def fmod(a: Operand, b: Operand) -> Value:
    if _is_float(a, b):
        return a - trunc(_binary_quotient(a, b)) * b
    return elementwise("abs", a) % elementwise("abs", _divisor(b)) * sign(a)


def integer_power(base: Operand, exponent: Operand) -> Value:
    """By repeated squaring, which stops for each element where its exponent is used up."""
    x = cast(base, INT)
    if not isinstance(exponent, Value):
        if not 0 <= exponent <= _MOST_BITS:
            raise Unsupported(f"its exponent is not between 0 and {_MOST_BITS}")
        return math.prod([x] * (int(exponent) - 1), start=x) if exponent else x * 0 + 1
    reason = f"an integer's exponent is not between 0 and {_MOST_BITS}"
    rest, result = within(cast(exponent, INT), 0, _MOST_BITS, reason), as_value(1)
    for _ in range(_MOST_BITS.bit_length()):
        result, rest = result * where(rest % 2, x, 1), rest // 2
        x = where(rest, x, 1)
        x = x * x
    return result


def shift_left(a: Operand, count: Operand) -> Value:
    return a * _power_of_two(count)


def shift_right(a: Operand, count: Operand) -> Value:
    return a // _power_of_two(count)


def _power_of_two(count: Operand) -> Value:
    if isinstance(count, Value) or not 0 <= count <= _MOST_BITS:
        return integer_power(2, count)
    return as_value(1 << int(count))


def bitwise(op: str, a: Operand, b: Operand) -> Value:
    """`op` is "and", "or" or "xor"."""
    if as_value(a).kind is as_value(b).kind is BOOL:
        return xor(a, b) if op == "xor" else elementwise(op, a, b)
    return elementwise(f"bit_{op}", a, b)


def invert(x: Value) -> Value:
    return ~x if x.kind is BOOL else -1 - x


def xor(a: Operand, b: Operand) -> Value:
    return ~elementwise("eq", cast(a, BOOL), cast(b, BOOL))
