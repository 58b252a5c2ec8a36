"""Gives an engine's result the strides that were traced, which later views of it depend on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import memory_order

#: From a result and the arguments of the call, the result as eager would have laid it out.
Restorer = Callable[[Any, Sequence[Any]], Any]


def layout_restorer(traced: Any, traced_args: Sequence[Any]) -> Restorer:
    """The restorer copies only if it has to."""
    if not isinstance(traced, torch.Tensor) or traced.layout != torch.strided:
        return lambda result, args: result
    strides = tuple(map(_torch.expression, traced.stride()))
    offset = _torch.expression(traced.storage_offset())
    order = memory_order(traced)[::-1]

    def fixed(result: torch.Tensor, args: Sequence[Any]) -> torch.Tensor:
        return result if result.stride() == strides else _with_layout(result, strides)

    def dense(result: torch.Tensor, args: Sequence[Any]) -> torch.Tensor:
        wanted = _dense_strides(result.shape, order)
        return result if result.stride() == wanted else _with_layout(result, wanted)

    def gapped(result: torch.Tensor, args: Sequence[Any]) -> torch.Tensor:
        """The scatter operators keep the strides and offset of the slice that they are given."""
        known = dict(zip(terms, _numbers([result, *args]), strict=True))
        *wanted, start = (_torch.evaluate(term, known) for term in (*strides, offset))
        if start is None or None in wanted:  # The slice came from a base that is not an argument.
            return dense(result, args)
        return _with_layout(result, wanted, start)

    if offset == 0 and all(isinstance(stride, int) for stride in strides):
        return fixed
    if offset == 0 and _is_dense(traced, order):
        return dense
    terms = list(map(_torch.expression, _numbers([traced, *traced_args])))
    return gapped


def _numbers(values: Sequence[Any]) -> list[Any]:
    """The shape of the first value, and the sizes, strides and offsets of the rest."""
    numbers = list(values[0].shape)
    for value in values[1:]:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            numbers += [*value.shape, *value.stride(), value.storage_offset()]
        elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            numbers.append(value)
    return numbers


def _is_dense(traced: torch.Tensor, order: Sequence[int]) -> bool:
    shape, strides = (
        list(map(_torch.hint, numbers)) for numbers in (traced.shape, traced.stride())
    )
    return _same_layout(shape, strides, _dense_strides(shape, order))


def _same_layout(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    return all(size <= 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def _dense_strides(shape: Sequence[int], innermost_first: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def _with_layout(result: torch.Tensor, strides: Sequence[Any], offset: int = 0) -> torch.Tensor:
    shape = result.shape
    if offset in (0, result.storage_offset()) and _same_layout(shape, result.stride(), strides):
        return result.as_strided(shape, strides).detach()
    if any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)):
        return result  # Elements that share memory cannot be written one by one.
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    if offset + span == result.numel() or not result.numel():
        return result.new_empty_strided(shape, strides).copy_(result)
    # Saving a tensor writes its gaps too.
    return result.new_zeros(offset + span).as_strided(shape, strides, offset).detach().copy_(result)
