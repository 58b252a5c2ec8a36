"""Makes dense copies of a call's sliced, transposed or expanded arguments, for a trace to fit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxsplit_backend import _torch
from fxsplit_backend._torch.strides import memory_format_of
from fxsplit_backend.frontend.copyable import Copy, Place

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class OddArguments:
    """`needs` has the place of each, with the kind of copy that makes it dense."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        self._copies: dict[int, Tensor] = {}
        self.needs = {place: need for place, x in self._given.items() if (need := _need_of(x))}
        if self.needs:  # One that is inside a list too has to stay the same object.
            others = [x for x in self._given.values() if not isinstance(x, Tensor)]
            inside = set(map(id, _torch.tree_leaves(others)))
            self.needs = {p: n for p, n in self.needs.items() if id(self._given[p]) not in inside}

    def dense(self, allowed: Mapping[Place, int]) -> _Call | None:
        """The call with the copies that are `allowed`, if there are any."""
        given = self._given
        refused = {id(given[p]) for p, need in self.needs.items() if allowed.get(p, 0) < need}
        copies = {p: self._copy(given[p]) for p in self.needs if id(given[p]) not in refused}
        if not copies:
            return None
        args = tuple(copies.get(index, x) for index, x in enumerate(self._args))
        return args, {name: copies.get(name, x) for name, x in self._kwargs.items()}

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            is_dense = tensor.stride() == _dense_strides(tensor) and not tensor.storage_offset()
            form = memory_format_of(tensor)
            copy = tensor.detach() if is_dense else tensor.clone(memory_format=form)
            vars(copy).update(vars(tensor))  # Such as Dynamo's marks.
            self._copies[id(tensor)] = copy
        return self._copies[id(tensor)]


def _need_of(x: Any) -> Copy:
    """A dense view counts, since its trace would have guards on its base and its offset."""
    if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested or x.is_quantized:
        return Copy.NONE
    if x.requires_grad or x.is_conj() or x.is_neg() or not x.numel():
        return Copy.NONE
    if x.stride() == (dense := _dense_strides(x)):
        return Copy.IN_ORDER if x._is_view() or x.storage_offset() else Copy.NONE
    reach = 1
    for _, size, stride in sorted(zip(dense, x.shape, x.stride(), strict=True)):
        if size > 1:
            if stride < reach:
                return Copy.REORDERED
            reach = size * stride
    return Copy.IN_ORDER


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    shape, axes = tensor.shape, list(reversed(range(tensor.dim())))
    if memory_format_of(tensor) is not torch.contiguous_format:
        axes.insert(0, axes.pop(-2))
    strides, step = [0] * len(axes), 1
    for axis in axes:
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
