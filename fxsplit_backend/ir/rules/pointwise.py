"""Rules for operators that work element by element, and for arithmetic on sizes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend._torch import tree_leaves
from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.ir.eligibility import HALVES
from fxsplit_backend.ir.rules import exact
from fxsplit_backend.ir.rules.table import (
    RULES,
    aten,
    prims,
    result_kind,
    rule,
    unavailable,
)
from fxsplit_backend.ir.value import (
    BOOL,
    FLOAT,
    INT,
    Operand,
    Unsupported,
    Value,
    as_value,
    cast,
    elementwise,
    trunc,
    where,
    within,
)

_NATIVE = "abs sqrt exp log sin cos tan asin acos atan sinh cosh tanh erf sigmoid silu hardswish"


def _op(name: str) -> Callable[..., Value]:
    return functools.partial(elementwise, name)


abs_, exp, log, sqrt, isnan, eq = map(_op, ("abs", "exp", "log", "sqrt", "isnan", "eq"))
maximum, minimum = _op("maximum"), _op("minimum")


def _scaled(x: Operand, factor: Operand) -> Operand:
    return x if factor == 1 else as_value(x) * factor


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.kind is FLOAT else x


def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    numbers = [float(end) for end in (low, high) if isinstance(end, int | float)]
    if len(numbers) == 2 and x.kind is FLOAT and -1e30 < numbers[0] <= numbers[1] < 1e30:
        return Value("clamp", [x], FLOAT, x.shape, low=numbers[0], high=numbers[1])
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _log1p(x: Value) -> Value:
    return where(abs_(x) < 0.04, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), log(x + 1))


def _expm1(x: Value) -> Value:
    return where(abs_(x) < 0.08, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), exp(x) - 1)


def _pow(x: Operand, exponent: Operand) -> Value:
    x = as_value(x)
    if max(x.kind, as_value(exponent).kind) is not FLOAT:
        return exact.integer_power(x, exponent)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent == 0.5 else 1 / sqrt(x)
    if exponent in (1, 2, 3, -1, -2):  # PyTorch multiplies these out too.
        x = cast(x, FLOAT)
        power = math.prod([x] * (abs(int(exponent)) - 1), start=x)
        return power if exponent in (1, 2, 3) else 1 / power
    return elementwise("pow", x, exponent)


def _div(a: Operand, b: Operand, mode: str | None = None) -> Value:
    if mode is None:
        return as_value(a) / b
    return exact.floor_divide(a, b) if mode == "floor" else exact.trunc_divide(a, b)


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    return where(x * beta > threshold, x, _log1p(exp(x * beta)) / beta)


def _leaky_relu(x: Value, slope: Operand) -> Value:
    if isinstance(slope, float) and 1e-6 < slope < 1:  # With 0, a kernel would lose NaNs.
        return Value("leaky_relu", [x], FLOAT, x.shape, slope=slope)
    return where(x > 0, x, x * slope)


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return where(x > 0, _scaled(x, scale), _expm1(x * input_scale) * (alpha * scale))


#: Tensors arrive in the kind of the result.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _op(name) for name in _NATIVE.split()},
    "add": lambda a, b, alpha=1: elementwise("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: elementwise("sub", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: elementwise("sub", b, _scaled(a, alpha)),
    "mul": _op("mul"),
    "div": _div,
    "true_divide": _div,
    "floor_divide": exact.floor_divide,
    "remainder": exact.remainder,
    "fmod": exact.fmod,
    "neg": operator.neg,
    "sign": exact.sign,
    "sgn": exact.sign,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _pow,
    "exp2": lambda x: elementwise("pow", 2.0, x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "floor": _rounding(_op("floor")),
    "ceil": _rounding(_op("ceil")),
    "trunc": _rounding(trunc),
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: where((a > b) | isnan(b), a, b),
    "fmin": lambda a, b: where((a < b) | isnan(b), a, b),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _clamp,
    "relu": lambda x: elementwise("relu", x) if x.kind is FLOAT else maximum(x, 0),
    "leaky_relu": _leaky_relu,
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "gelu": lambda x, approximate: elementwise("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "softplus": _softplus,
    "elu": _elu,
    **{f"bitwise_{op}": functools.partial(exact.bitwise, op) for op in ("and", "or", "xor")},
    "bitwise_not": exact.invert,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), exact.shift_left),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), exact.shift_right),
}

#: Operands arrive as they are.
_PREDICATES: dict[str, Callable[..., Any]] = {
    "eq": eq,
    "ne": lambda a, b: ~eq(a, b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "isnan": isnan,
    "isinf": lambda x: eq(abs_(x), math.inf),
    "isfinite": lambda x: abs_(x) < math.inf,
    "logical_and": _op("and"),
    "logical_or": _op("or"),
    "logical_xor": exact.xor,
    "logical_not": _op("not"),
}


def _arithmetic(function: Callable[..., Any], node: Node, *args: Any) -> Any:
    kind = result_kind(node)
    if function is exact.invert and tensors_of(node)[0].dtype is torch.uint8:
        return 255 - args[0]
    return function(*(cast(arg, kind) if isinstance(arg, Value) else arg for arg in args))


def _predicate(function: Callable[..., Any], node: Node, *args: Any) -> Any:
    """PyTorch brings a number to the tensor's dtype before it compares."""
    dtypes = {tensor.dtype for source in node.all_input_nodes for tensor in tensors_of(source)}
    dtype, number = next(iter(dtypes)), args[-1]
    if dtype in HALVES and isinstance(number, int | float):
        args = (*args[:-1], _rounded(number, dtype))
    for narrow in dtypes & {torch.uint8, torch.int8, torch.int16, torch.int32}:
        low, high = torch.iinfo(narrow).min, torch.iinfo(narrow).max
        if isinstance(number, int) and not low <= number <= high:
            raise Unsupported(f"it compares {narrow} with a number outside its range")
    return function(*args)


def _rounded(number: float, dtype: torch.dtype) -> float:
    if not math.isfinite(number):
        return number
    info = torch.finfo(dtype)
    step = info.eps * 2.0 ** (math.frexp(max(abs(number), info.tiny))[1] - 1)
    rounded = round(number / step) * step
    return rounded if abs(rounded) <= info.max else math.copysign(math.inf, number)


for _table, _wrapper in ((_ARITHMETIC, _arithmetic), (_PREDICATES, _predicate)):
    for _name, _function in _table.items():
        RULES[getattr(aten, _name)] = functools.partial(_wrapper, _function)
        if hasattr(prims, _name) and _name not in ("div", "remainder"):
            RULES[getattr(prims, _name)] = RULES[getattr(aten, _name)]


@rule(prims.div)
def _prims_div(node: Node, a: Operand, b: Operand) -> Value:
    return _div(a, b, None if result_kind(node) is FLOAT else "trunc")


@rule(aten.round.default, prims.round)
def _round(node: Node, x: Value) -> Value:
    return _rounding(_op("round"))(x)


@rule(aten.log_sigmoid_forward.default)
def _log_sigmoid(node: Node, x: Value) -> tuple[Value, Value]:
    result = where(x < 0, x, 0) - _log1p(exp(-abs_(x)))
    return result, unavailable("the engine does not fill the buffer for the backward pass")


@rule(aten.where.self, prims.where)
def _where(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return where(condition, a, b)


@rule(aten.masked_fill)
def _masked_fill(node: Node, x: Value, mask: Value, fill: Operand) -> Value:
    return where(mask, cast(fill, x.kind), x)


@rule(aten._assert_async)
def _assert(node: Node, condition: Value, *_message: str) -> Value:
    return within(cast(cast(condition, BOOL), INT), 1, 1, "an assertion in the model fails")


_ON_SIZES: dict[Any, Callable[..., Any]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.neg: operator.neg,
    operator.floordiv: exact.floor_divide,
    operator.mod: exact.remainder,
    torch.sym_sum: lambda *terms: functools.reduce(operator.add, tree_leaves(terms)),
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_numel.default: lambda x: math.prod(x.shape),
}


def _on_sizes(function: Callable[..., Any], node: Node, *args: Any) -> Any:
    return function(*args)


RULES.update({op: functools.partial(_on_sizes, function) for op, function in _ON_SIZES.items()})
