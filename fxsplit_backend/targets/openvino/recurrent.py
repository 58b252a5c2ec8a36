"""A recurrent layer as OpenVINO's own operation, which has the batch first."""

from typing import Any

import numpy as np

from fxsplit_backend.ir.value import Value
from fxsplit_backend.targets.openvino.engine import ov

ops = ov.opset15
#: Where PyTorch has each of OpenVINO's gates.
_GATES = {"lstm": (1, 0, 2, 3), "gru": (1, 0, 2)}


def emit(value: Value, x: Any, *others: Any) -> Any:
    """Its kernel needs constant weights. For others, OpenVINO makes a loop."""
    cell, width = value.attrs["cell"], value.fixed_sizes[2] or 0
    rows = (np.array(_GATES.get(cell, [0]))[:, None] * width + np.arange(width)).reshape(1, -1)
    w, r, w_bias, r_bias = (_taken(weight, rows) for weight in others[:4])
    bias = ops.add(w_bias, r_bias)
    if cell == "gru":  # The reset gate also scales the new gate's second bias, so that stays apart.
        gates, new = np.arange(2 * width), np.arange(2 * width, 3 * width)
        parts = _taken(bias, gates, 1), _taken(w_bias, new, 1), _taken(r_bias, new, 1)
        bias = ops.concat(list(parts), 1)
    sizes = ops.shape_of(x)
    lengths = ops.broadcast(_taken(sizes, 0), _taken(sizes, [1]))
    given = *map(_swapped, (x, *others[4:])), lengths, w, r, bias, width
    direction = "reverse" if value.attrs["reverse"] else "forward"
    if cell == "lstm":
        node = ops.lstm_sequence(*given, direction)
    elif cell == "gru":
        node = ops.gru_sequence(*given, direction, linear_before_reset=True)
    else:
        node = ops.rnn_sequence(*given, direction, [cell.removeprefix("rnn_")])
    output = _swapped(ops.squeeze(node.output(0), np.int64(1)))
    return ops.concat([output, _swapped(node.output(2))], 0) if value.attrs["last"] else output


def _taken(x: Any, index: Any, axis: int = 0) -> Any:
    return ops.gather(x, np.array(index, np.int64), np.int64(axis))


def _swapped(x: Any) -> Any:
    return ops.transpose(x, np.array([1, 0, 2], np.int64))
