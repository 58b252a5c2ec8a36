"""Rules for matrix products, convolutions, pooling, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.plan.values import tensors_of
from fxsplit_backend.targets.ir import shapes
from fxsplit_backend.targets.ir.rules.table import aten, rule, unavailable
from fxsplit_backend.targets.ir.shapes import reduce, reshape, unsqueeze
from fxsplit_backend.targets.ir.value import (
    FLOAT,
    Size,
    Unsupported,
    Value,
    array_of,
    broadcast,
    cast,
    elementwise,
    where,
)


def _require_float(x: Value) -> None:
    if x.kind is not FLOAT:
        raise Unsupported("the engine would compute it in floating point, not in integers")


def matmul(a: Value, b: Value) -> Value:
    _require_float(a)
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]
    return Value("matmul", [a, b], FLOAT, shape)


@rule(aten.mm.default, aten.bmm.default)
def _mm(node: Node, a: Value, b: Value) -> Value:
    return matmul(a, b)


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(node: Node, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _each(values: Sequence[Any], count: int) -> tuple[int, ...]:
    """One setting for each spatial axis."""
    values = [values] if isinstance(values, int) else values
    if not shapes.is_fixed(values):
        raise Unsupported("its window changes from call to call")
    return tuple(values) * (count // len(values))


def _traced_sizes(node: Node, count: int) -> list[int | None]:
    sizes = map(_torch.expression, tensors_of(node)[0].shape[-count:])
    return [size if isinstance(size, int) else None for size in sizes]


def _per_channel(row: Value, x: Value) -> Value:
    return shapes.along(row, 1, x.rank)


@rule(aten.convolution.default)
def _convolution(node: Node, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    _require_float(x)
    stride, padding, dilation, transposed, extra, groups = settings
    if not shapes.is_fixed([*weight.shape, x.shape[1], groups]):
        raise Unsupported("its channels or its window change from call to call")
    count = x.rank - 2
    window = {"stride": stride, "padding": padding, "dilation": dilation, "extra": extra}
    attrs = {name: _each(values, count) for name, values in window.items()}
    shape = [x.shape[0], *_traced_sizes(node, count + 1)]
    op = "conv_transpose" if transposed else "conv"
    if transposed and any(e >= s for e, s in zip(attrs["extra"], attrs["stride"], strict=True)):
        raise Unsupported("its output padding is not smaller than its stride")
    result = Value(op, [x, weight], FLOAT, shape, groups=groups, **attrs)
    return result if bias is None else result + _per_channel(bias, result)


def _pool(node: Node, op: str, x: Value, count: int, window: Sequence[Any], **attrs: Any) -> Value:
    _require_float(x)
    kernel, padding, dilation = (_each(window[i], count) for i in (0, 2, 3))
    stride, sizes, after = _each(window[1] or kernel, count), _traced_sizes(node, count), padding
    if window[4]:  # ceil_mode, which engines read differently: say how far the last window reaches.
        if None in sizes or not shapes.is_fixed(x.shape[-count:]):
            raise Unsupported("it has ceil_mode, and sizes that change from call to call")
        rows: Any = zip(sizes, stride, kernel, dilation, x.shape[-count:], padding, strict=True)
        after = tuple(
            max((n - 1) * s + (k - 1) * d + 1 - size - p, p) for n, s, k, d, size, p in rows
        )
        if any(a >= k for a, k in zip(after, kernel, strict=True)):
            raise Unsupported("its last window reaches too far past the edge")
        if after != padding and attrs.get("count_padding"):
            if any(padding):
                raise Unsupported("engines count the padding of a last, partial window differently")
            attrs["count_padding"] = False
    batch = x if x.rank == count + 2 else unsqueeze(x, 0)
    attrs.update(kernel=kernel, stride=stride, padding=padding, after=after, dilation=dilation)
    result = Value(op, [batch], FLOAT, [*batch.shape[:2], *sizes], **attrs)
    return result if batch is x else reshape(result, result.shape[1:])


def _dimensions(node: Node) -> int:
    return 3 if "3d" in str(node.target) else 2


@rule(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def _max_pool(node: Node, x: Value, *window: Any) -> tuple[Value, Value]:
    pooled = _pool(node, "max_pool", x, _dimensions(node), window)
    return pooled, unavailable("engines pick among equal maxima differently")


@rule(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _avg_pool(node: Node, x: Value, *settings: Any) -> Value:
    kernel, stride, padding, ceil_mode, count_padding, divisor = settings
    if divisor is not None:
        raise Unsupported("the engine has no divisor_override")
    window = kernel, stride, padding, 1, ceil_mode
    return _pool(node, "avg_pool", x, _dimensions(node), window, count_padding=count_padding)


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_avg_pool(node: Node, x: Value, wanted: list[Size]) -> Value:
    count = len(wanted)
    sizes: Any = list(zip(x.shape[-count:], wanted, strict=True))
    if not shapes.is_fixed([*x.shape[-count:], *wanted]) or any(a % b for a, b in sizes):
        raise Unsupported("its windows differ in size")
    kernel = [a // b for a, b in sizes]
    return _pool(node, "avg_pool", x, count, (kernel, kernel, 0, 1, False), count_padding=False)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule(aten.native_layer_norm.default)
def _layer_norm(node: Node, x: Value, shape: list[Size], *settings: Any) -> tuple[Value, ...]:
    weight, bias, eps = settings
    if not shapes.is_fixed([eps]):
        raise Unsupported("its epsilon changes from call to call")
    axes = tuple(range(x.rank - len(shape), x.rank))
    mean = reduce("mean", x, axes, keep=True)
    rstd = 1 / elementwise("sqrt", reduce("mean", (x - mean) * (x - mean), axes, keep=True) + eps)
    if weight is None:
        return (
            _affine(Value("normalize", [x], FLOAT, x.shape, axes=axes, eps=eps), None, bias),
            mean,
            rstd,
        )
    inputs = [x, weight] if bias is None else [x, weight, bias]
    return Value("normalize", inputs, FLOAT, x.shape, axes=axes, eps=eps), mean, rstd


@rule(aten.native_group_norm.default)
def _group_norm(node: Node, x: Value, weight: Any, bias: Any, *settings: Any) -> tuple[Value, ...]:
    groups, eps = settings[-2:]
    rows = reshape(x, [x.shape[0], groups, shapes.product([x.shape[1] // groups, *x.shape[2:]])])
    normal, mean, rstd = _layer_norm(node, rows, [rows.shape[2]], None, None, eps)
    weight, bias = (None if row is None else _per_channel(row, x) for row in (weight, bias))
    result = _affine(reshape(normal, x.shape), weight, bias)
    return result, reshape(mean, rows.shape[:2]), reshape(rstd, rows.shape[:2])


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(node: Node, x: Value, weight: Any, bias: Any, *settings: Any) -> tuple[Value, ...]:
    mean, variance, _momentum, eps = settings
    scale = _affine(1 / elementwise("sqrt", variance + eps), weight, None)
    shift = _affine(-mean, scale, bias)
    unused = unavailable("PyTorch leaves it empty outside training")
    return _affine(x, _per_channel(scale, x), _per_channel(shift, x)), unused, unused


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(node: Node, q: Value, k: Value, v: Value, *settings: Any) -> tuple[Value, Value]:
    _dropout, causal, mask, scale = settings
    scale = 1 / elementwise("sqrt", q.shape[-1]) if scale is None else cast(scale, FLOAT)
    given, shape = mask, [*q.shape[:-1], v.shape[-1]]
    if causal:
        rows, columns = unsqueeze(shapes.count_to(q.shape[2]), 1), shapes.count_to(k.shape[2])
        mask = where(columns <= rows, 0.0 if mask is None else mask, -math.inf)
    if mask is not None:
        mask = reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    if k.shape[1] != q.shape[1]:
        group = q.shape[1] // k.shape[1]
        if q.shape[2] == 1 and (mask is None or mask.shape[1] == 1):
            # The heads that share a key are as rows of one query, which saves copying the keys.
            q = reshape(q, [q.shape[0], k.shape[1], group, q.shape[3]])
        else:
            k, v = (_repeat_heads(x, group, q.shape[1]) for x in (k, v))
    inputs = [q, k, v, scale] if mask is None else [q, k, v, scale, mask]
    result = reshape(Value("attention", inputs, FLOAT, [*q.shape[:-1], v.shape[-1]]), shape)
    if (
        given is not None
    ):  # A row that may attend to nothing is zero in PyTorch, and NaN in engines.
        blind = reduce("amin", elementwise("eq", mask, -math.inf), [-1], keep=True)
        if (known := array_of(blind)) is None or known.any():
            result = where(blind, 0.0, result)
    return result, unavailable("the engine does not give attention's log-sum-exp")


def _repeat_heads(x: Value, group: Size, heads: Size) -> Value:
    copies = shapes.expand(unsqueeze(x, 2), [*x.shape[:2], group, *x.shape[2:]])
    return reshape(copies, [x.shape[0], heads, *x.shape[2:]])
