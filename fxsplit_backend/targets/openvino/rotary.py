"""The rotary embedding of a single position, in two kernels where it is written as four.

With one position, starting a kernel takes longer than its work.
"""

from typing import Any

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.value import FLOAT, Value, array_of, constant, number_of


def with_swapped_halves(value: Value) -> Value | None:
    """For `cat([-second half, first half]) * sines`. The sign goes to the shared sines."""
    if value.op != "mul" or value.kind is not FLOAT or (joined := value.inputs[0]).op != "concat":
        return None
    if joined.rank != 4 or joined.shape[2] != 1 or joined.attrs["axis"] != 3 or joined.inputs[2:]:
        return None
    negated, first = joined.inputs
    if negated.op != "mul" or number_of(negated.inputs[1]) != -1 or first.op != "slice":
        return None
    x, second = first.inputs[0], negated.inputs[0]
    width: Any = x.shape[3]
    if not isinstance(width, int) or width % 2:
        return None
    half = width // 2
    if _taken(first, x) != range(half) or _taken(second, x) != range(half, width):
        return None
    halves = shapes.reshape(x, [*x.shape[:2], 2, half])
    swapped = shapes.reshape(shapes.take(halves, constant([1, 0]), 2), x.shape)
    return swapped * (value.inputs[1] * constant([-1.0] * half + [1.0] * half))


def _taken(part: Value, x: Value) -> range | None:
    """The features of `x` that it is a slice of."""
    if part.op != "slice" or part.inputs[0] is not x or part.attrs["axis"] != 3:
        return None
    start, stop = map(array_of, part.inputs[1:])
    if start is None or stop is None:
        return None
    width: Any = x.shape[3]
    return range(width)[start.item() : stop.item() : part.attrs["step"]]
