"""From a pattern's actions and its operands' layouts to a cuDNN graph. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxsplit_backend.targets.cudnn.graph import (
    Dtypes,
    Ints,
    Layout,
    Operation,
    OpGraph,
    Tensor,
    dense,
    same_memory,
)
from fxsplit_backend.targets.cudnn.pattern import Action, Slot, Unfit


@dataclass(frozen=True)
class Source:
    """An input of the graph is this operand, broadcast to `shape` and then reshaped."""

    position: int
    shape: Ints


@dataclass(frozen=True)
class Translation:
    """`result` is the traced layout. `direct`: the graph can write its output there as it is."""

    graph: OpGraph
    sources: tuple[Source, ...]
    result: Layout
    direct: bool


def translate(
    actions: Sequence[Action],
    operands: Sequence[Layout | int],
    order: Sequence[int],
    dtype: torch.dtype,
    dtypes: Dtypes,
) -> Translation:
    """`order` and `dtype` are the result's traced memory order and dtype. Raises `Unfit`."""
    if any(isinstance(operand, Layout) and 0 in operand.shape for operand in operands):
        raise Unfit("cuDNN takes no empty tensor")
    io = dtypes.io or dtype
    builder = _Builder(operands, io, dtypes.intermediate, order)
    head, *tail = actions
    _HEADS[head.kind](builder, *head.operands, **dict(head.attributes))
    for action in tail:
        builder.follow(action)
    last = builder.operations[-1]
    output = replace(last.output, dtype=io)
    operations = (*builder.operations[:-1], replace(last, output=output))
    graph = OpGraph(
        tuple(builder.inputs), tuple(builder.numbers), operations, replace(dtypes, io=io)
    )
    shape = builder.shape
    result = Layout(shape, dense(shape, order), dtype)
    written = output.stride if output.dim == shape else dense(shape)
    direct = io == dtype and same_memory(shape, written, result.stride)
    return Translation(graph, tuple(builder.sources), result, direct)


class _Builder:
    """`current` is the last result as cuDNN sees it, and `shape` is its shape in PyTorch.

    They differ only where both are packed in rows, so that a reshape moves nothing.
    """

    current: Tensor
    shape: Ints
    #: The dimension of `current` along which cuDNN can take a vector, and the order in memory.
    channel: int
    order: Sequence[int]

    def __init__(
        self,
        operands: Sequence[Any],
        io: torch.dtype,
        intermediate: torch.dtype,
        traced_order: Sequence[int],
    ) -> None:
        self._operands, self._io, self._intermediate = operands, io, intermediate
        self.traced_order = traced_order
        self.inputs: list[Tensor] = []
        self.numbers: list[Tensor] = []
        self.sources: list[Source] = []
        self.operations: list[Operation] = []

    def __getitem__(self, slot: Slot) -> Any:
        return self._operands[slot.position]

    def _uid(self) -> int:
        return len(self.inputs) + len(self.numbers) + len(self.operations) + 1

    def input(
        self, slot: Slot, dim: Ints, stride: Ints, shape: Ints | None = None, dtype: Any = None
    ) -> Tensor:
        self.sources.append(Source(slot.position, self[slot].shape if shape is None else shape))
        self.inputs.append(Tensor(self._uid(), dim, stride, dtype or self._io))
        return self.inputs[-1]

    def number(self, value: float, rank: int) -> Tensor:
        ones = (1,) * rank
        self.numbers.append(Tensor(self._uid(), ones, ones, torch.float32, float(value)))
        return self.numbers[-1]

    def frame(self, shape: Ints, order: Sequence[int], channel: int) -> None:
        self.shape, self.order, self.channel = shape, order, channel

    def emit(self, kind: str, dim: Ints, inputs: dict[str, Tensor], **attributes: Any) -> None:
        self.current = Tensor(self._uid(), dim, dense(dim, self.order), self._intermediate)
        self.operations.append(
            Operation(kind, tuple(inputs.items()), tuple(attributes.items()), self.current)
        )

    def follow(self, action: Action) -> None:
        if action.kind == "reshape":
            shape = [self[n] if isinstance(n, Slot) else n for n in action.operands]
            rest = math.prod(self.shape) // abs(math.prod(shape))
            self.shape = tuple(rest if size == -1 else size for size in shape)
            return
        inputs = {"input": self.current}
        if action.operands:  # cuDNN broadcasts the second operand only.
            inputs = {"a": self.current, "b": self._beside(action.operands[0])}
        self.emit(action.kind, self.current.dim, inputs, **dict(action.attributes))

    def _beside(self, operand: Slot | float) -> Tensor:
        """The other operand of a pointwise action, expanded if cuDNN cannot broadcast it."""
        full = self.current.dim
        if not isinstance(operand, Slot):
            return self.number(operand, len(full))
        shape = _distinct(self[operand], len(self.shape))
        channel = self.channel if self.shape == full else -1
        if math.prod(shape) == 1:
            dim = (1,) * len(full)
        elif len(full) == 3 and _padded(self.shape, 3) == full:
            dim = _padded(shape, 3)
        elif math.prod(shape) == shape[channel] == full[self.channel]:
            dim = tuple(size if d == self.channel else 1 for d, size in enumerate(full))
        else:
            dim, shape = full, self.shape
        return self.input(operand, dim, dense(dim, self.order), shape, self[operand].dtype)


def _padded(shape: Ints, rank: int) -> Ints:
    return (1,) * (rank - len(shape)) + shape


def _distinct(layout: Layout, rank: int) -> Ints:
    """The shape of what an expanded tensor repeats."""
    pairs = zip(layout.shape, layout.stride, strict=True)
    return _padded(tuple(size if stride else 1 for size, stride in pairs), rank)


def _channels_last(rank: int) -> Ints:
    return (0, *range(2, rank), 1)


def _convolution(
    builder: _Builder, image: Slot, weight: Slot, *, padding: Ints, stride: Ints, dilation: Ints
) -> None:
    x, w = builder[image].shape, builder[weight].shape
    order = _channels_last(len(x))
    windows = zip(x[2:], w[2:], padding, stride, dilation, strict=True)
    dim = (x[0], w[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, s, d in windows))
    inputs = {
        "image": builder.input(image, x, dense(x, order)),
        "weight": builder.input(weight, w, dense(w, order)),
    }
    builder.frame(dim, order, channel=1)
    builder.emit("conv_fprop", dim, inputs, padding=padding, stride=stride, dilation=dilation)


def _matmul(builder: _Builder, left: Slot, right: Slot) -> None:
    def matrix(slot: Slot) -> Tensor:
        dim, given = _padded(builder[slot].shape, 3), _padded(builder[slot].stride, 3)
        rows, columns = dense(dim), dense(dim, (0, 2, 1))
        by_columns = same_memory(dim, given, columns) and not same_memory(dim, given, rows)
        return builder.input(slot, dim, columns if by_columns else rows)

    a, b = matrix(left), matrix(right)
    builder.frame((*builder[left].shape[:-1], b.dim[2]), (0, 1, 2), channel=2)
    builder.emit("matmul", (*a.dim[:2], b.dim[2]), {"A": a, "B": b})


def _norm(kind: str) -> Callable[..., None]:
    def head(builder: _Builder, x: Slot, *weights: Slot, epsilon: float) -> None:
        shape, width = builder[x].shape, math.prod(builder[weights[0]].shape)
        dim, vector = (math.prod(shape) // width, width, 1, 1), (1, width, 1, 1)
        inputs = {"input": builder.input(x, dim, dense(dim))}
        for name, slot in zip(("scale", "bias"), weights, strict=False):
            inputs[name] = builder.input(slot, vector, dense(vector))
        inputs["epsilon"] = builder.number(epsilon, 4)
        builder.frame(shape, (0, 1, 2, 3), channel=1)
        builder.emit(kind, dim, inputs)

    return head


def _attention(
    builder: _Builder, *slots: Slot, attn_scale: float | None, use_causal_mask: bool
) -> None:
    def strided(slot: Slot, dim: Ints) -> Tensor:
        """In place, if each row is packed and starts on a 16-byte boundary."""
        pairs = zip(_distinct(builder[slot], 4), _padded(builder[slot].stride, 4), strict=True)
        given = [stride if size > 1 else 0 for size, stride in pairs]
        *outer, inner = zip(dim, given, dense(dim), strict=True)
        fits = inner[1] == 1 and all(n == 1 or (s > 0 and s % 8 == 0) for n, s, _ in outer)
        kept = (*(packed if n == 1 else s for n, s, packed in outer), 1)
        return builder.input(slot, dim, kept if fits else dense(dim), dim)

    inputs = {name: strided(s, builder[s].shape) for name, s in zip("qkv", slots, strict=False)}
    query, key, value = (tensor.dim for tensor in inputs.values())
    if len(slots) > 3:
        dim = (*_distinct(builder[slots[3]], 4)[:2], query[2], key[2])
        inputs["bias"] = strided(slots[3], dim)
    dim, order = (*query[:3], value[3]), builder.traced_order
    builder.frame(dim, order if order[-1] == 3 else (0, 1, 2, 3), channel=3)
    scale = query[3] ** -0.5 if attn_scale is None else float(attn_scale)
    builder.emit("sdpa", dim, inputs, attn_scale=scale, use_causal_mask=use_causal_mask)


def _start(builder: _Builder, x: Slot, *, channels_last: bool) -> None:
    """A graph of pointwise actions alone."""
    dim = shape = builder[x].shape
    if channels_last:
        builder.frame(shape, _channels_last(len(shape)), channel=1)
    else:
        dim = (1, math.prod(shape[:-1]), math.prod(shape[-1:]))
        builder.frame(shape, (0, 1, 2), channel=2)
    builder.current = builder.input(x, dim, dense(dim, builder.order))


_HEADS: dict[str, Callable[..., None]] = {
    "conv_fprop": _convolution,
    "matmul": _matmul,
    "layernorm": _norm("layernorm"),
    "rmsnorm": _norm("rmsnorm"),
    "sdpa": _attention,
    "start": _start,
}
