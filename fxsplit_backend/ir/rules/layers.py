"""Rules for matrix products, convolutions and norms."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.reductions import centred
from fxsplit_backend.ir.rules.table import aten, rule, unavailable
from fxsplit_backend.ir.shapes import reduce, reshape
from fxsplit_backend.ir.value import (
    FLOAT,
    Size,
    Unsupported,
    Value,
    broadcast,
    cast,
    elementwise,
)

#: An engine's kernel for a norm adds a row up in one go, so a longer one is spelled out. The
#: error of a mean counts for more than that of a mean square, since the mean is subtracted.
LONGEST_ROW, _LONGEST_CENTRED_ROW = 8192, 2048


def require_float(x: Value) -> None:
    if x.kind is not FLOAT:
        raise Unsupported("the engine would compute it in floating point, not in integers")


def matmul(a: Value, b: Value) -> Value:
    require_float(a)
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]
    return Value("matmul", [a, b], FLOAT, shape)


@rule(aten.mm.default, aten.bmm.default)
def _mm(node: Node, a: Value, b: Value) -> Value:
    """For a sliced input, torch repeats a linear layer's weight for each item of the batch."""
    if b.op == "expand" and b.inputs[0].op == "constant" and b.inputs[0].shape == b.shape[-2:]:
        b = b.inputs[0]
    elif (
        b.op == "constant"
        and b.rank == 3
        and (len(array := b.attrs["array"]) == 1 or not array.strides[0])
    ):
        b = Value("constant", (), b.kind, b.shape[1:], **{**b.attrs, "array": array[0]})
    return matmul(a, b)


@rule(aten._int_mm.default)
def _int_mm(node: Node, a: Value, b: Value) -> Value:
    """In floats, which are exact for the sums that the guard on large integers lets through."""
    return matmul(cast(a, FLOAT), cast(b, FLOAT))


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(node: Node, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def each_axis(values: Sequence[Any], count: int) -> tuple[int, ...]:
    """One setting for each spatial axis."""
    values = [values] if isinstance(values, int) else values
    if not shapes.is_fixed(values):
        raise Unsupported("its window changes from call to call")
    return tuple(values) * (count // len(values))


def traced_sizes(node: Node, count: int) -> list[int | None]:
    sizes = map(_torch.expression, tensors_of(node)[0].shape[-count:])
    return [size if isinstance(size, int) else None for size in sizes]


def _per_channel(row: Value, x: Value) -> Value:
    return shapes.along(row, 1, x.rank)


@rule(aten.convolution.default)
def _convolution(node: Node, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    require_float(x)
    stride, padding, dilation, transposed, extra, groups = settings
    if not shapes.is_fixed([*weight.shape, groups]):
        raise Unsupported("its channels or its window change from call to call")
    if not shapes.is_fixed([x.shape[1]]):  # The weight settles them, whatever they are made from.
        channels = weight.shape[0] if transposed else weight.shape[1] * groups
        x = reshape(x, [x.shape[0], channels, *x.shape[2:]])
    count = x.rank - 2
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    window |= {"extra": extra} if transposed else {"after": padding}
    attrs = {name: each_axis(values, count) for name, values in window.items()}
    shape = [x.shape[0], *traced_sizes(node, count + 1)]
    op = "conv_transpose" if transposed else "conv"
    if transposed and any(e >= s for e, s in zip(attrs["extra"], attrs["stride"], strict=True)):
        raise Unsupported("its output padding is not smaller than its stride")
    result = Value(op, [x, weight], FLOAT, shape, groups=groups, **attrs)
    return result if bias is None else result + _per_channel(bias, result)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule(aten.native_layer_norm.default)
def layer_norm(node: Node, x: Value, shape: Sequence[Size], *settings: Any) -> tuple[Value, ...]:
    weight, bias, eps = settings
    if not shapes.is_fixed([eps]):
        raise Unsupported("its epsilon changes from call to call")
    axes, width = tuple(range(x.rank - len(shape), x.rank)), shapes.product(shape)
    normal, mean, rstd = _normalized(x, axes, eps)
    if isinstance(width, Value) or width > _LONGEST_CENTRED_ROW or len(axes) > 1:
        return _affine(normal, weight, bias), mean, rstd
    affine = [] if weight is None else [weight] if bias is None else [weight, bias]
    normal = Value("normalize", [x, *affine], FLOAT, x.shape, axes=axes, eps=eps)
    return (_affine(normal, None, bias) if weight is None else normal), mean, rstd


def _normalized(x: Value, axes: Sequence[int], eps: Any) -> tuple[Value, Value, Value]:
    deviation, mean = centred(x, axes)
    variance = reduce("mean", deviation * deviation, axes, keep=True)
    rstd = 1 / elementwise("sqrt", variance + eps)
    return deviation * rstd, mean, rstd


@rule(aten.native_group_norm.default)
def _group_norm(node: Node, x: Value, weight: Any, bias: Any, *settings: Any) -> tuple[Value, ...]:
    """Never by the engine's kernel: a white image and a silence are flat."""
    groups, eps = settings[-2:]
    if x.rank > 3 and shapes.is_fixed(x.shape[1:]):
        return _group_norm_by_channel(x, weight, bias, groups, eps)
    rows = reshape(x, [x.shape[0], groups, shapes.product([x.shape[1] // groups, *x.shape[2:]])])
    normal, mean, rstd = _normalized(rows, [2], eps)
    weight, bias = (None if row is None else _per_channel(row, x) for row in (weight, bias))
    result = _affine(reshape(normal, x.shape), weight, bias)
    return result, reshape(mean, rows.shape[:2]), reshape(rstd, rows.shape[:2])


def _group_norm_by_channel(
    x: Value, weight: Any, bias: Any, groups: Any, eps: Any
) -> tuple[Value, ...]:
    """The image is never reshaped, so it keeps the layout of the convolutions around it."""
    batch, channels, *image = x.shape
    grouped, axes = [batch, groups, channels // groups], range(2, x.rank)
    rough = _rough_mean(x, axes)
    deviation = x - rough
    rest = reshape(_rough_mean(deviation, axes), grouped)
    squares = reshape(reduce("mean", deviation * deviation, axes), grouped)
    variance, mean, shift = (
        elementwise("abs", squares - rest * rest),
        reshape(rough, grouped),
        -rest,
    )
    if channels == groups:
        mean = mean + rest
    else:  # Each channel's mean differs from its group's, by `offset`.
        base = reduce("mean", mean, [2], keep=True)
        offset = mean - base + rest
        more = reduce("mean", offset, [2], keep=True)
        offset, mean = offset - more, base + more
        variance, shift = reduce("mean", variance + offset * offset, [2], keep=True), offset - rest
    rstd = 1 / elementwise("sqrt", variance + eps)
    weight, bias = (None if row is None else reshape(row, grouped[1:]) for row in (weight, bias))
    scale = shapes.expand(_affine(rstd, weight, None), grouped)
    rows = scale, _affine(shift, scale, bias)
    result = _affine(
        deviation, *(reshape(row, [batch, channels, *[1] * len(image)]) for row in rows)
    )
    return result, reshape(mean, [batch, groups]), reshape(rstd, [batch, groups])


def _rough_mean(x: Value, axes: Sequence[int]) -> Value:
    """For a mean that is taken twice, so that only the square of its error is left."""
    mean, count = reduce("mean", x, axes, keep=True), shapes.product(x.shape[i] for i in axes)
    if count <= LONGEST_ROW:
        mean.attrs["rough"] = True
    return mean


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(node: Node, x: Value, weight: Any, bias: Any, *settings: Any) -> tuple[Value, ...]:
    mean, variance, _momentum, eps = settings
    scale = _affine(1 / elementwise("sqrt", variance + eps), weight, None)
    shift = _affine(-mean, scale, bias)
    unused = unavailable("PyTorch leaves it empty outside training")
    return _affine(x, _per_channel(scale, x), _per_channel(shift, x)), unused, unused
