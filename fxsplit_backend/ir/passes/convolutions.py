"""Folds what surrounds a convolution into it, in the cases where that changes only the rounding."""

from typing import Any

import numpy as np

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value, array_of, constant


def fold_into_convolutions(program: Program) -> None:
    users = program.users()
    shared = {value for value in users if len(users[value]) > 1}

    def folded(value: Value) -> Value | None:
        new = _with_padding(value) if value.op == "conv" else _with_norm(value, shared)
        if new is not None and value in shared:
            shared.add(new)
        return new

    program.rewrite(folded)


def reach(conv: Value) -> list[int]:
    """How far its window extends past its first element, along each axis."""
    kernel: Any = conv.inputs[1].shape[2:]
    return [(size - 1) * step for size, step in zip(kernel, conv.attrs["dilation"], strict=True)]


def is_bias(value: Value, conv: Value) -> bool:
    """Whether it is a constant with one element for each of the channels that `conv` gives."""
    one_each = (1, *conv.shape[1:2], *[1] * (conv.rank - 2))
    return array_of(value) is not None and (1,) * (conv.rank - value.rank) + value.shape == one_each


def _with_padding(conv: Value) -> Value | None:
    """Zeros around the image, as long as every window still meets the image."""
    pad, weight = conv.inputs
    arrays: list[Any] = [array_of(x) for x in pad.inputs[1:]]
    if pad.op != "pad" or any(array is None for array in arrays):
        return None
    before, after, fill = arrays
    sides = {
        "padding": before[2:] + conv.attrs["padding"],
        "after": after[2:] + conv.attrs["after"],
    }
    too_wide = (np.array([*sides.values()]) > reach(conv)).any()
    if too_wide or fill != 0 or before[:2].any() or after[:2].any():
        return None
    attrs = conv.attrs | {name: tuple(side.tolist()) for name, side in sides.items()}
    return Value("conv", [pad.inputs[0], weight], FLOAT, conv.shape, **attrs)


def _with_norm(value: Value, shared: set[Value]) -> Value | None:
    """(conv + bias) * scale + shift, which is how a batch norm arrives, as conv + bias."""
    conv, rows = value, []
    for op in ("add", "mul", "add"):
        is_open = conv is value or conv not in shared
        if conv.op == op and is_open and is_bias(conv.inputs[1], value):
            rows.append(conv.inputs[1].attrs["array"].ravel())
            conv = conv.inputs[0]
        elif len(rows) < 2:
            return None
    if conv.op not in ("conv", "conv_transpose") or conv in shared or conv.shape != value.shape:
        return None
    shift, scale, *bias = rows
    if (weight := array_of(conv.inputs[1])) is None or len(scale) == 1:
        return None
    with np.errstate(all="ignore"):
        weight = _scaled(conv, weight, scale)
        shift = shift + bias[0].astype(np.float64) * scale if bias else shift
        if not np.isfinite(weight.sum() + shift.sum()):
            return None
    folded = Value(conv.op, [conv.inputs[0], constant(weight)], FLOAT, conv.shape, **conv.attrs)
    folded.origins = conv.origins
    return folded + shapes.along(constant(shift), 1, conv.rank)


def _scaled(conv: Value, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A transposed convolution's weight is [group and input, output, window]."""
    groups = conv.attrs["groups"]
    by_group = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    shape = (groups, -1, 1, 1) if conv.op == "conv" else (groups, 1, -1, 1)
    scaled: np.ndarray = (by_group * scale.reshape(shape)).reshape(weight.shape)
    return scaled
