"""Finds attention, as one operation or written out, and reads its mask."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rows import layouts
from fxsplit_backend.ir.rules.layers import matmul
from fxsplit_backend.ir.value import Value, constant, credit, elementwise, number_of, where

Users = Mapping[Value, Sequence[Value | None]]

#: Between the product of queries and keys, and the softmax.
_MOST_STEPS = 6


@dataclass(frozen=True, eq=False)
class Attention:
    """All are [batch, head, position, feature], and `mask` is what is added to the scores.

    If it is written out, `steps` lead from the first product to the softmax, and `k` is transposed.
    """

    result: Value
    q: Value
    k: Value
    v: Value
    scale: float
    mask: Value | None
    steps: tuple[Value, ...] = ()

    @property
    def key_axis(self) -> int:
        return 3 if self.steps else 2

    def on(self, q: Value, k: Value, v: Value, of_scores: Callable[[Value], Value]) -> Value:
        """The same on other rows. `of_scores` gives those of a mask or a bias."""
        shape = [*q.shape[:3], v.shape[3]]
        if not self.steps:
            scale, *masks = self.result.inputs[3:]
            return layouts.rebuilt(self.result, [q, k, v, scale, *map(of_scores, masks)], shape)
        credit(scores := matmul(q, k), self.steps[0].origins)
        for last, step in itertools.pairwise(self.steps):
            inputs = [scores if x is last else of_scores(x) for x in step.inputs]
            scores = layouts.rebuilt(step, inputs, scores.shape)
        return layouts.rebuilt(self.result, [scores, v], shape)


def attentions_in(users: Users) -> Iterator[Attention]:
    #: Layers that build the same mask get one value for it.
    make = functools.cache(lambda op, *xs: where(*xs) if op == "where" else elementwise(op, *xs))
    zero = constant(0.0)
    for value in users:
        if value.op == "attention" and (scale := number_of(value.inputs[3])) is not None:
            q, k, v, _, *mask = value.inputs
            if q.shape[0] == k.shape[0] == v.shape[0]:
                yield Attention(value, q, k, v, scale, mask[0] if mask else None)
        elif value.op == "matmul" and value.rank == 4 and (steps := _steps(value, users)):
            (q, k), v, scale, added = steps[0].inputs, value.inputs[1], 1.0, zero
            for last, step in itertools.pairwise(steps[:-1]):
                if step.op in ("mul", "div"):
                    scale *= _factor(step, last) or 0
                inputs = [added if x is last else x for x in step.inputs]
                if added is not zero or step.op == "where":
                    added = make(step.op, *inputs)
                elif step.op == "add":
                    added = inputs[inputs[0] is zero]
            if all(x.rank == 4 and x.shape[:2] == value.shape[:2] for x in (q, k, v)):
                yield Attention(value, q, k, v, scale, None if added is zero else added, steps)


def _steps(product: Value, users: Users) -> tuple[Value, ...] | None:
    softmax = product.inputs[0]
    if softmax.op != "softmax" or softmax.attrs["axis"] != 3 or len(users[softmax]) > 1:
        return None

    def back(x: Value, left: int) -> tuple[Value, ...] | None:
        if not left or x.shape != softmax.shape or len(users[x]) > 1:
            return None
        if x.op == "matmul":
            return (x,)
        found = (back(source, left - 1) for source in x.inputs if _carries(x, source))
        return next(((*steps, x) for steps in found if steps), None)

    steps = back(softmax.inputs[0], _MOST_STEPS)
    return steps and (*steps, softmax)


def _carries(step: Value, scores: Value) -> bool:
    """Whether it scales the scores, adds to them, or puts a number in the place of some."""
    if step.op == "where":
        others = [x for x in step.inputs[1:] if x is not scores]
        return len(others) == 1 and number_of(others[0]) is not None
    return step.op == "add" or (step.op in ("mul", "div") and _factor(step, scores) is not None)


def _factor(step: Value, scores: Value) -> float | None:
    a, b = step.inputs
    number = number_of(b if a is scores else a) if a is scores or step.op == "mul" else None
    if number is None or not 0 < number < math.inf:
        return None
    return number if step.op == "mul" else 1 / number


def appended(x: Value, users: Users) -> tuple[Value, list[Value]]:
    """The new rows of keys or values, and the steps that join them to a KV cache and repeat their
    heads. Without a cache, `x` itself and no steps."""
    texts, positions = layouts.Index(x.shape[0]), layouts.Index(x.shape[2])
    layout: layouts.Layout | None = batch_of(x, texts, positions)
    steps = [x]
    while layout and sum(user is None or user.op != "dim" for user in users[steps[-1]]) == 1:
        last = steps[-1]
        if last.op == "concat" and last.rank == 4 and last.attrs["axis"] == 2:
            return (
                (last.inputs[-1], steps) if layout == batch_of(last, texts, positions) else (x, [])
            )
        if last.op not in ("reshape", "expand", "permute"):
            break
        layout = (layouts.operand_layouts(last, layout) or [None])[0]
        steps.append(last.inputs[0])
    return x, []


def batch_of(
    x: Value, texts: layouts.Index, positions: layouts.Index, axis: int = 2
) -> layouts.Layout:
    """The layout of one of attention's operands. A batch that is fixed at one has no index."""
    return layouts.layout_of(x.shape, {0: [texts] * (texts.size != 1), axis: [positions]})


def with_four_axes(x: Value) -> Value:
    return shapes.reshape(x, (1,) * (4 - x.rank) + x.shape)
