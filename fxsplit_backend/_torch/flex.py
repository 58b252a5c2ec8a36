"""FlexAttention on the host, some queries at a time. Uncompiled, torch builds all the scores."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward

#: How many scores are made at once, unless the keys have more elements.
_MOST_SCORES = 1 << 21


def _forward(query: Tensor, key: Tensor, value: Tensor, score: Any, mask: Any, *rest: Any) -> Any:
    results: list[Tensor] = []
    for rows in _some_rows(query, key):
        mods = _from_row(rows, score, 3), _mask_from_row(rows, mask)
        parts = flex_attention(query[:, :, rows], key, value, *mods, *rest)
        results = results or [_with_all_rows(query, part) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[:, :, rows] = part
    return tuple(results)


def _backward(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Any:
    *by_row, score, joint, mask = args[:7]
    of_query = torch.empty_like(query)
    sums: list[Any] = []
    dense: Any = flex_attention_backward
    for rows in _some_rows(query, key):
        sliced = [None if tensor is None else tensor[:, :, rows] for tensor in by_row]
        mods = _from_row(rows, score, 3), _from_row(rows, joint, 3), _mask_from_row(rows, mask)
        of_query[:, :, rows], of_key, of_value, of_buffers = dense(
            query[:, :, rows], key, value, *sliced, *mods, *args[7:]
        )
        parts = [of_key, of_value, *of_buffers]
        sums = sums or [None if part is None else _wide_zeros(part) for part in parts]
        for total, part in zip(sums, parts, strict=True):
            if part is not None:
                total.add_(part)
    sums = [None if p is None else total.to(p.dtype) for total, p in zip(sums, parts, strict=True)]
    return of_query, sums[0], sums[1], tuple(sums[2:])


def _wide_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def _some_rows(query: Tensor, key: Tensor) -> Iterator[slice]:
    batch, heads, length, width = query.shape
    step = max(1, width, _MOST_SCORES // max(1, batch * heads * key.shape[2]))
    return (slice(start, start + step) for start in range(0, max(1, length), step))


def _from_row(rows: slice, mod: Callable[..., Any], position: int) -> Callable[..., Any]:
    """`position` is that of the query's index among the arguments."""
    return lambda *args: mod(*args[:position], args[position] + rows.start, *args[position + 1 :])


def _mask_from_row(rows: slice, mask: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of a block mask, the uncompiled operator reads only the function at its end."""
    return *mask[:-1], _from_row(rows, mask[-1], 2)


def _with_all_rows(query: Tensor, part: Tensor) -> Tensor:
    """The attention itself has its axes in the query's order. Its statistics are contiguous."""
    shape = *query.shape[:3], *part.shape[3:]
    order = sorted(range(4), key=query.stride, reverse=True) if part.dim() == 4 else [0, 1, 2]
    return torch.empty_permuted(shape, order, dtype=part.dtype, device=part.device)


WITHIN_MEMORY = {flex_attention: _forward, flex_attention_backward: _backward}
