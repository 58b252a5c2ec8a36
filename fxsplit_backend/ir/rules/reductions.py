"""Rules for operators that combine the elements along some axes."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.table import RULES, aten, prims, result_kind, rule
from fxsplit_backend.ir.shapes import axis_of, reduce, reshape
from fxsplit_backend.ir.value import (
    BOOL,
    FLOAT,
    INT,
    Unsupported,
    Value,
    cast,
    elementwise,
    only_if,
    where,
)


def _axes(dims: Any) -> list[int] | None:
    """No dimensions means all of them. In an overload that takes none, `dims` is a dtype."""
    if isinstance(dims, int):
        return [dims]
    return list(dims) if isinstance(dims, list | tuple) and dims else None


def _reduction(op: str) -> Any:
    def translate(node: Node, x: Value, dims: Any = None, keep: Any = False, *_dtype: Any) -> Value:
        kind = result_kind(node)
        if kind is not FLOAT and op == "prod":
            raise Unsupported("the engine has no exact product of integers")
        x = cast(x, kind)
        return reduce(
            op, cast(x, INT) if kind is BOOL and op == "sum" else x, _axes(dims), keep is True
        )

    return translate


for _op in ("sum", "prod", "amax", "amin"):
    RULES[getattr(aten, _op)] = RULES[getattr(prims, _op)] = _reduction(_op)
RULES[aten.mean] = _reduction("mean")
RULES[aten.max.default], RULES[aten.min.default] = _reduction("amax"), _reduction("amin")


@rule(aten.any, aten.all)
def _any(node: Node, x: Value, dims: Any = None, keep: bool = False) -> Value:
    op = "amax" if node.target.overloadpacket is aten.any else "amin"  # type: ignore[union-attr]
    return reduce(op, cast(x, BOOL), [dims] if isinstance(dims, int) else dims, keep)


@rule(aten.max.dim, aten.min.dim)
def _max(node: Node, x: Value, dim: int, keep: bool) -> tuple[Value, Value]:
    op = "amax" if node.target in (aten.max.dim, aten.argmax.default) else "amin"
    best = reduce(op, x, [dim], keep=True)
    if x.rank == 0:
        return best, cast(0, INT)
    # The first of equals, and the first NaN: engines break ties in their own ways.
    hits = elementwise("eq", x, best)
    hits = hits | elementwise("isnan", x) if x.kind is FLOAT else hits
    positions = shapes.along(shapes.count_to(x.shape[dim]), axis_of(x, dim), x.rank)
    first = reduce("amin", where(hits, positions, x.shape[dim]), [dim], keep)
    return reshape(best, first.shape), first


@rule(aten.argmax.default, aten.argmin.default)
def _argmax(node: Node, x: Value, dim: int | None, keep: bool) -> Value:
    if dim is not None:
        return _max(node, x, dim, keep)[1]
    first = _max(node, reshape(x, [shapes.product(x.shape)]), 0, False)[1]
    return reshape(first, [1] * (x.rank * keep))


def centred(x: Value, axes: Sequence[int] | None) -> tuple[Value, Value]:
    """`x` less its mean, and the mean. That is taken twice, so a flat `x` leaves exact zeros."""
    rough = reduce("mean", x, axes, keep=True)
    deviation = x - rough
    rest = reduce("mean", deviation, axes, keep=True)
    return deviation - rest, rough + rest


@rule(aten.var_mean.correction)
def _var_mean(node: Node, x: Value, dims: Any, correction: Any, keep: bool = False) -> Any:
    axes = _axes(dims)
    deviation, mean = centred(x, axes)
    squares = reduce("sum", deviation * deviation, axes, keep)
    count = shapes.product(x.shape if axes is None or not x.rank else [x.shape[i] for i in axes])
    freedom = elementwise(
        "maximum", cast(count, FLOAT) - (1 if correction is None else correction), 0
    )
    return squares / freedom, reshape(mean, squares.shape)


@rule(aten.var.correction)
def _var(node: Node, *args: Any) -> Any:
    return _var_mean(node, *args)[0]


@rule(prims.var)
def _prims_var(node: Node, x: Value, dims: Any, correction: Any, *_dtype: Any) -> Any:
    return _var_mean(node, x, dims, correction)[0]


@rule(aten.cumsum.default)
def _cumsum(node: Node, x: Value, dim: int, *_dtype: Any) -> Value:
    x = cast(cast(x, result_kind(node)), max(result_kind(node), INT))
    if x.rank == 0:
        return x
    axis, length = axis_of(x, dim), x.shape[dim]
    sums = Value("cumsum", [x], x.kind, x.shape, axis=axis)
    if x.kind is not FLOAT:
        return sums
    too_long = f"a running sum has more than {_LONGEST_RUN} terms, so the engine's would drift"
    if isinstance(length, Value):
        sums = only_if(sums, length <= _LONGEST_RUN, too_long)
    elif length > _LONGEST_RUN:
        raise Unsupported(too_long)
    for most in _RUNS:
        if isinstance(length, Value) or length > most:
            sums = _refined(sums, x, axis)
    return sums


#: A running sum is refined once for each of these lengths that it exceeds.
_RUNS, _LONGEST_RUN = (4, 1 << 13), 1 << 21


def _refined(sums: Value, x: Value, axis: int) -> Value:
    """PyTorch keeps a running sum in float64. This adds back what each step rounded off."""
    shifted = shapes.pad(sums, [(int(i == axis), 0) for i in range(x.rank)])
    earlier = shapes.narrow(shifted, axis, 0, -1)
    earlier.shape = x.shape
    lost = Value("cumsum", [x - (sums - earlier)], FLOAT, x.shape, axis=axis)
    return where(elementwise("abs", lost) < math.inf, sums + lost, sums)


@rule(aten._softmax, aten._log_softmax)
def _softmax(node: Node, x: Value, dim: int, *_half_to_float: bool) -> Value:
    op = "log_softmax" if node.target is aten._log_softmax.default else "softmax"
    row = cast(x if x.rank else reshape(x, [1]), FLOAT)
    return reshape(Value(op, [row], FLOAT, row.shape, axis=axis_of(x, dim)), x.shape)


@rule(aten._safe_softmax)
def _safe_softmax(node: Node, x: Value, dim: int, *_dtype: Any) -> Value:
    masked = reduce("amin", elementwise("eq", x, float("-inf")), [dim], keep=True)
    return where(masked, 0.0, _softmax(node, x, dim))
