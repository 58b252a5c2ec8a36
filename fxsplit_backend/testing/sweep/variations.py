"""Further calls of a compiled sample, with values and shapes that its first call never saw."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor


def _planted(*values: float) -> Callable[[Tensor], Tensor]:
    def plant(x: Tensor) -> Tensor:
        flat = x.flatten().clone()
        places = torch.randperm(len(flat))[: len(values)]
        flat[places] = torch.tensor(values[: len(places)], dtype=x.dtype)
        return flat.view(x.shape)

    return plant


INFINITIES = "infinities"
_NOT_FINITE = {"a NaN": _planted(math.nan), INFINITIES: _planted(-math.inf, math.inf)}
_FOR_FLOATS = {"whole numbers": lambda x: (x / 3).round()}
_FOR_INTEGERS = {
    "a zero and a negative number": _planted(-1, 0),
    "an integer past 2^24": _planted(2**24 + 1),
    "an integer past 2^32": _planted(2**32 + 1),
}


def other_values(
    tensors: Sequence[Tensor], weights: int, *, finite: bool
) -> Iterator[tuple[str, list[Tensor]]]:
    """The last `weights` tensors stay as they are, and so do all strides."""
    for_floats = _FOR_FLOATS if finite else _FOR_FLOATS | _NOT_FINITE
    for dtype, changes in ((torch.float32, for_floats), (torch.int64, _FOR_INTEGERS)):
        chosen = [i for i, t in enumerate(tensors[: len(tensors) - weights]) if t.dtype is dtype]
        for label, change in changes.items() if chosen else ():
            changed = list(tensors)
            for i in chosen:
                changed[i] = like(tensors[i], change(tensors[i]))
            yield label, changed


def like(x: Tensor, values: Tensor) -> Tensor:
    """A new tensor with the strides and the offset of `x`, unless its elements share memory."""
    if x.layout != torch.strided or 0 in x.stride() or not x.numel():
        return x
    memory = x.new_zeros(x.untyped_storage().nbytes() // x.element_size())
    return memory.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(values)


def grown(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The elements of `x`, repeated along each axis until it has `shape`."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x
