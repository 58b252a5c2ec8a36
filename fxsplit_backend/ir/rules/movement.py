"""Rules for operators that make tensors, or rearrange them by their shapes alone."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import tensors_of, value_of
from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.table import RULES, aten, prims, result_kind, rule
from fxsplit_backend.ir.shapes import END, axis_of, narrow, reshape
from fxsplit_backend.ir.value import (
    FLOAT,
    Operand,
    Size,
    Unsupported,
    Value,
    as_value,
    cast,
    constant,
    elementwise,
)


@rule(aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy, aten._to_copy, aten.alias_copy)
@rule(prims.convert_element_type, prims.clone, prims.view_of)
def _same(node: Node, x: Value, *_options: Any) -> Value:
    return x


@rule(aten.copy.default)
def _copy(node: Node, destination: Value, source: Value, *_options: Any) -> Value:
    if source.rank > destination.rank:
        source = reshape(source, source.shape[source.rank - destination.rank :])
    return shapes.expand(source, destination.shape)


@rule(aten.view.default, aten._unsafe_view, aten.view_copy.default)
@rule(prims.reshape)
def _view(node: Node, x: Value, shape: list[Size]) -> Value:
    traced = map(_torch.expression, value_of(node).shape)
    shape = [
        fixed if type(fixed) is int else size for size, fixed in zip(shape, traced, strict=True)
    ]
    if -1 in shape:
        above, below = list(x.shape), [size for size in shape if size != -1]
        for size in list(below):
            if size in above:
                above.remove(size)
                below.remove(size)
        fixed = [math.prod(n for n in sizes if isinstance(n, int)) for sizes in (above, below)]
        top, bottom = (
            shapes.product([whole // math.gcd(*fixed), *(n for n in sizes if isinstance(n, Value))])
            for whole, sizes in zip(fixed, (above, below), strict=True)
        )
        shape[shape.index(-1)] = top if bottom == 1 else top // bottom
    return reshape(x, shape)


@rule(aten.as_strided.default)
def _as_strided(node: Node, x: Value, _sizes: Any, _strides: Any, offset: Any) -> Value:
    """Pooling to one element gives its result new strides, on axes where they mean nothing."""

    def layout(tensor: Any) -> list[Any]:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        terms = ((_torch.expression(size), _torch.expression(step)) for size, step in pairs)
        return [1 if size == 1 else (size, step) for size, step in terms]

    if offset is not None or layout(value_of(node)) != layout(value_of(node.all_input_nodes[0])):
        raise Unsupported("it depends on how memory is laid out, which the engine chooses")
    return x


@rule(aten.unsqueeze, aten.unsqueeze_copy)
def _unsqueeze(node: Node, x: Value, dim: int) -> Value:
    return shapes.unsqueeze(x, dim)


@rule(aten.squeeze, aten.squeeze_copy, prims.squeeze)
def _squeeze(node: Node, x: Value, dims: int | list[int] | None = None) -> Value:
    named = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(x, dim) for dim in named}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


@rule(aten.permute, aten.permute_copy, prims.transpose)
def _permute(node: Node, x: Value, dims: list[int]) -> Value:
    return shapes.permute(x, [axis_of(x, dim) for dim in dims])


@rule(aten.transpose.int, aten.transpose_copy.int, aten.t, aten.t_copy)
def _transpose(node: Node, x: Value, a: int = 0, b: int = -1) -> Value:
    return shapes.transpose(x, a, b)


@rule(aten.expand, aten.expand_copy)
def _expand(node: Node, x: Value, shape: list[Size], *_implicit: bool) -> Value:
    own = (1,) * (len(shape) - x.rank) + x.shape
    return shapes.expand(x, [a if b == -1 else b for a, b in zip(own, shape, strict=True)])


@rule(prims.broadcast_in_dim)
def _broadcast_in_dim(node: Node, x: Value, shape: list[Size], dims: list[int]) -> Value:
    own = dict(zip(dims, x.shape, strict=True))
    return shapes.expand(reshape(x, [own.get(axis, 1) for axis in range(len(shape))]), shape)


@rule(aten.repeat)
def _repeat(node: Node, x: Value, counts: list[Size]) -> Value:
    x = reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    for axis, count in enumerate(counts):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1:
            copies = shapes.expand(shapes.unsqueeze(x, axis), [*before, count, size, *after])
            x = reshape(copies, [*before, shapes.product([count, size]), *after])
    return x


@rule(aten.slice.Tensor, aten.slice_copy.Tensor)
def _slice(node: Node, x: Value, dim: int, start: Any, stop: Any, step: Size) -> Value:
    if isinstance(step, Value):
        raise Unsupported("its step changes from call to call")
    ends = (0 if start is None else start), (END if stop is None else stop)
    return narrow(x, axis_of(x, dim), *ends, step)


@rule(aten.split_with_sizes, aten.split_with_sizes_copy)
def _split_with_sizes(node: Node, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    if 0 in sizes:
        raise Unsupported("one of its results has no elements")
    ends = itertools.pairwise([0, *itertools.accumulate(sizes[:-1]), END])
    return [narrow(x, axis_of(x, dim), start, stop) for start, stop in ends]


@rule(aten.split.Tensor, aten.split_copy.Tensor, aten.unsafe_split.Tensor)
def _split(node: Node, x: Value, size: Size, dim: int) -> list[Value]:
    return _split_with_sizes(node, x, [size] * len(value_of(node)), dim)


@rule(aten.unbind.int, aten.unbind_copy.int)
def _unbind(node: Node, x: Value, dim: int) -> list[Value]:
    return [shapes.take(x, constant(i), axis_of(x, dim)) for i in range(len(value_of(node)))]


@rule(aten.cat.default, prims.cat)
def _cat(node: Node, parts: list[Value], dim: int) -> Value:
    kept = [cast(part, result_kind(node)) for part in parts if 0 not in part.shape]
    return shapes.concat(kept, axis_of(kept[0], dim))


@rule(aten.stack.default)
def _stack(node: Node, parts: list[Value], dim: int) -> Value:
    return _cat(node, [shapes.unsqueeze(part, dim) for part in parts], dim)


@rule(aten.flip, prims.rev)
def _flip(node: Node, x: Value, dims: list[int]) -> Value:
    for dim in dims if x.rank else ():
        x = shapes.take(x, x.shape[dim] - 1 - shapes.count_to(x.shape[dim]), axis_of(x, dim))
    return x


@rule(aten.unfold, aten.unfold_copy)
def _unfold(node: Node, x: Value, dim: int, size: int, step: int) -> Value:
    if x.rank == 0:
        return reshape(x, [1])
    axis = axis_of(x, dim)
    starts = shapes.count_to((x.shape[axis] - size) // step + 1) * step
    windows = shapes.take(x, shapes.unsqueeze(starts, 1) + shapes.count_to(size), axis)
    return shapes.permute(windows, [*(i for i in range(x.rank + 1) if i != axis + 1), axis + 1])


@rule(aten.constant_pad_nd)
def _pad(node: Node, x: Value, amounts: list[Size], fill: Operand) -> Value:
    pairs = [*zip(amounts[::2], amounts[1::2], strict=True), *[(0, 0)] * x.rank][: x.rank][::-1]
    sides = [(_positive_part(left), _positive_part(right)) for left, right in pairs]
    x = shapes.pad(x, sides, fill)
    for axis, ((left, right), (before, after)) in enumerate(zip(pairs, sides, strict=True)):
        if left != before or right != after:
            x = narrow(x, axis, before - left, x.shape[axis] - (after - right))
    return x


def _positive_part(amount: Size) -> Size:
    return elementwise("maximum", amount, 0) if isinstance(amount, Value) else max(amount, 0)


def _filled(node: Node, shape: Sequence[Size], fill: Operand) -> Value:
    return shapes.full(shape, cast(fill, result_kind(node)))


for _name, _fill in (("zeros", 0), ("ones", 1), ("empty", 0)):
    RULES[getattr(aten, _name)] = lambda node, shape, *_, n=_fill: _filled(node, shape, n)
    RULES[getattr(aten, f"new_{_name}")] = lambda node, x, shape, *_, n=_fill: _filled(
        node, shape, n
    )
    RULES[getattr(aten, f"{_name}_like")] = lambda node, x, *_, n=_fill: _filled(node, x.shape, n)
RULES[aten.full] = lambda node, shape, fill, *_: _filled(node, shape, fill)
RULES[aten.new_full] = lambda node, x, shape, fill, *_: _filled(node, shape, fill)
RULES[aten.scalar_tensor] = lambda node, fill, *_: _filled(node, (), fill)
RULES[aten.zero] = RULES[aten.zeros_like]


@rule(aten.full_like, aten.fill, prims.fill)
def _full_like(node: Node, x: Value, fill: Operand, *_options: Any) -> Value:
    return _filled(node, x.shape, fill)


@rule(aten.arange)
def _arange(node: Node, *args: Any) -> Value:
    numbers = args[:-4]  # Then come dtype, layout, device and pin_memory.
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    length = _torch.expression(tensors_of(node)[0].shape[0])
    if shapes.is_fixed([start, step]) and isinstance(length, int):
        if result_kind(node) is not FLOAT:
            start, step = int(start), int(step)
        return constant(start + step * np.arange(length), result_kind(node))
    if FLOAT in {as_value(number).kind for number in numbers} or isinstance(step, Value):
        raise Unsupported(
            "its length changes from call to call, and its step is not a whole number"
        )
    span = stop if start == 0 else stop - start
    return _progression(start, step, span if step == 1 else -(-span // step))


@rule(prims.iota)
def _iota(node: Node, length: Size, start: Size, step: Size, *_options: Any) -> Value:
    return _progression(start, step, length)


def _progression(start: Size, step: Size, length: Size) -> Value:
    steps = shapes.count_to(length) if step == 1 else shapes.count_to(length) * step
    return steps if start == 0 else steps + start
