"""Proves that rows which are not computed would have been finite.

A mask multiplies by zero, and zero times a NaN is a NaN. So eager's results can depend on padding
after all, unless that is finite in every layer. Norms keep the bounds from growing with depth.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import torch

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.evaluate import compute
from fxsplit_backend.ir.rows.attention import Attention
from fxsplit_backend.ir.value import BOOL, FLOAT, Value, in_order, number_of

#: What a call has to keep the inputs of the packed layers within.
ENTRY_LIMIT = 1e6
#: A norm sums squares, and a score is added to the lowest float. Neither may overflow.
_MOST, _MOST_IN_A_NORM, _MOST_SCORE = 1e37, 1e16, 1e29
#: The elements of a weight whose magnitudes are held at once.
_BLOCK = 1 << 18


class Unbounded(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class Magnitudes:
    """Bounds values among `later`, which has the packed ones and all that is computed from them.

    The bounds hold in a call where `entries` are within the limit, and each of `nowhere` is false.
    `score` is the one for the scores of the `attentions` on the way, whose masks must be sound.
    """

    def __init__(self, later: Collection[Value], attentions: Mapping[Value, Attention]) -> None:
        self.entries, self.nowhere, self.score = list[Value](), list[Value](), 0.0
        self.attentions: list[Attention] = []
        self._later, self._attentions, self._bounds = later, attentions, dict[Value, float]()
        self._inner = {step for attention in attentions.values() for step in attention.steps}

    def bound(self, values: Iterable[Value]) -> None:
        """Raises Unbounded."""
        floats = (value for value in values if value.kind is FLOAT)
        for value in in_order(floats, lambda x: x in self._later and x.kind is FLOAT):
            if value not in self._inner:
                attention = self._attentions.get(value)
                bound = self._attend(attention) if attention else self._result_of(value)
                if not bound <= _MOST:
                    raise Unbounded(value)
                self._bounds[value] = bound

    def _attend(self, attention: Attention) -> float:
        q, k = attention.q, attention.k
        score = (q.fixed_sizes[3] or math.inf) * self.of(q) * self.of(k)
        self.score = max(self.score, score * abs(attention.scale))
        self.attentions.append(attention)
        is_safe = score * max(abs(attention.scale), 1) <= _MOST_SCORE
        return self.of(attention.v) if is_safe else math.inf

    def of(self, x: Value) -> float:
        if x.kind is not FLOAT:
            return 1 if x.kind is BOOL else 2.0**63
        if x not in self._bounds and x.op == "constant":
            self._bounds[x] = float(compute(x).abs().max())
        elif x not in self._bounds:
            self._bounds[x] = ENTRY_LIMIT
            self.entries.append(x)
        return self._bounds[x]

    def _result_of(self, value: Value) -> float:
        if value.op == "where":
            condition, chosen, otherwise = value.inputs
            if condition not in self._later and not math.isfinite(number_of(chosen) or 0):
                self.nowhere.append(condition)
                return self.of(otherwise)
        if value.op == "matmul":
            return self.of(value.inputs[0]) * _widest_column(value.inputs[1])
        if value.op not in _RULES:
            return math.inf
        bounds = (self.of(x) for x in value.inputs if x.kind is FLOAT or value.op == "cast")
        return _RULES[value.op](value, *map(_number, bounds))


def _number(bound: float) -> float:
    """`max` would lose a NaN."""
    return math.inf if math.isnan(bound) else bound


def _widest_column(weight: Value) -> float:
    """The largest sum of a column's magnitudes."""
    if weight.op != "constant" or weight.rank != 2:
        return math.inf
    array = weight.attrs["array"]
    if "stored" in weight.attrs:
        return float(torch.linalg.vector_norm(compute(weight), 1, 0).max())
    blocks = np.array_split(array, min(array.size // _BLOCK + 1, array.shape[1]), axis=1)
    with np.errstate(all="ignore"):
        return float(np.max([abs(block).sum(0).max() for block in blocks]))


def _count(value: Value) -> float:
    sizes = value.inputs[0].fixed_sizes
    return math.prod(sizes[axis] or math.inf for axis in value.attrs["axes"])


def _norm(value: Value, x: float, weight: float = 1, bias: float = 0) -> float:
    """Twice the exact bound, for rounding."""
    is_safe = x <= _MOST_IN_A_NORM and value.attrs["eps"] >= 1e-30
    return 2 * math.sqrt(_count(value)) * weight + bias if is_safe else math.inf


def _quotient(value: Value, a: float, b: float) -> float:
    divisor = value.inputs[1]
    least = float(compute(divisor).abs().min()) if divisor.op == "constant" else 0
    return a / least if least > 0 else math.inf


def _each(names: str, rule: Callable[..., float]) -> dict[str, Callable[..., float]]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[..., float]] = {
    **dict.fromkeys(shapes.MOVING, lambda value, *bounds: max(bounds)),
    **_each("where maximum minimum amax amin abs cast", lambda value, *bounds: max(bounds)),
    **_each("relu leaky_relu gelu gelu_tanh silu hardswish", lambda value, x: x),
    "clamp": lambda value, x: max(x, value.attrs["low"], -value.attrs["high"]),
    **_each("tanh sigmoid erf sin cos softmax", lambda value, x: 1 if x <= _MOST else x),
    **_each("add sub", lambda value, a, b: a + b),
    **_each("normalize rms_norm", _norm),
    "mul": lambda value, a, b: a * b,
    "div": _quotient,
    "sum": lambda value, x: x * _count(value),
    "mean": lambda value, x: x if x * _count(value) <= _MOST else math.inf,
}
