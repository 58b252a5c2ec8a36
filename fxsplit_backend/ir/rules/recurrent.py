"""The rule for `LSTM`, `GRU` and `RNN`: one operation for each layer and direction."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from fxsplit_backend._torch.recurrent import RECURRENT
from fxsplit_backend.graph.values import is_read_beyond
from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.table import RULES, unavailable
from fxsplit_backend.ir.value import (
    FLOAT,
    Unsupported,
    Value,
    array_of,
    constant,
    elementwise,
    only_if,
)

_LOSES_NANS = "a recurrent layer meets a NaN or an infinity, which the engine's kernel may lose"


def _layers(
    cell: str, node: Node, x: Value, state: Any, weights: Sequence[Value], *settings: Any
) -> list[Value]:
    has_biases, count, _dropout, _train, bidirectional, batch_first = settings
    states = [state] if isinstance(state, Value) else list(state)
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    if len(weights) != count * directions * each:
        raise Unsupported("the engine's LSTM has no proj_size")
    if not all(shapes.is_fixed(weight.shape) for weight in weights):
        raise Unsupported("its widths change from call to call")
    for given in (x, *states, *weights):
        x = _if_finite(x, given)
    x = shapes.transpose(x, 0, 1) if batch_first else x
    finals, gives_cells = [], cell == "lstm" and is_read_beyond(node, 2)
    for layer in range(count):
        outputs = []
        for place in range(layer * directions, (layer + 1) * directions):
            own = weights[place * each : (place + 1) * each]
            first = [shapes.narrow(whole, 0, place, place + 1) for whole in states]
            reverse = place % directions == 1
            output, *last = _direction(x, first, own, cell=cell, reverse=reverse, last=gives_cells)
            outputs.append(output)
            finals.append(last)
        x = shapes.concat(outputs, 2)
    joined = [shapes.concat(parts, 0) for parts in zip(*finals, strict=True)]
    joined += [unavailable("nothing reads it")] * (len(states) - len(joined))
    return [shapes.transpose(x, 0, 1) if batch_first else x, *joined]


def _if_finite(x: Value, given: Value) -> Value:
    """A sum is finite only if its terms are. The rare one that overflows goes to the host too."""
    given = shapes.before_reshaping(given)
    if (array := array_of(given)) is not None and np.isfinite(array).all():
        return x
    axes = tuple(range(given.rank))
    total = Value("sum", [given], FLOAT, (), axes=axes, keep=False, rough=True) if axes else given
    return only_if(x, elementwise("abs", total) < math.inf, _LOSES_NANS)


def _direction(
    x: Value, first: Sequence[Value], weights: Sequence[Value], **attrs: Any
) -> list[Value]:
    """Each step's output, and the last states with a leading axis of 1."""
    has_cell, reverse = attrs["last"], attrs["reverse"]
    (steps, batch, _), (rows, width) = x.shape, weights[1].shape
    x = shapes.reshape(x, [steps, batch, weights[0].shape[1]])
    biases = weights[2:] or [constant(np.zeros(rows), FLOAT)] * 2
    states = [shapes.reshape(state, [1, batch, width]) for state in first]
    shape = [steps + 1 if has_cell else steps, batch, width]
    inputs = [x, *weights[:2], *biases, *states]
    whole = Value("recurrent", inputs, FLOAT, shape, **attrs)

    def row(source: Value, index: int) -> Value:
        picked = shapes.narrow(source, 0, index, index + 1 or shapes.END)
        picked.shape = 1, batch, width
        return picked

    output = shapes.narrow(whole, 0, 0, -1) if has_cell else whole
    output.shape = steps, batch, width
    return [output, row(output, 0 if reverse else -1), *[row(whole, -1)] * has_cell]


RULES.update({operator: functools.partial(_layers, cell) for cell, operator in RECURRENT.items()})
