"""Leaves OpenVINO no padding and no stride that it would move, or that its kernels mishandle."""

import numpy as np

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.passes.convolutions import reach
from fxsplit_backend.ir.value import FLOAT, Value, array_of, constant


def settled(conv: Value) -> Value | None:
    if conv.op != "conv":
        return None
    (x, weight), attrs, reaches = conv.inputs, dict(conv.attrs), reach(conv)
    zeros, ones = (0,) * len(reaches), (1,) * len(reaches)
    sides = list(zip(attrs["padding"], attrs["after"], strict=True))
    # A kernel can crash on a window that meets nothing but padding.
    if any(max(side) > most for side, most in zip(sides, reaches, strict=True)):
        x = shapes.pad(x, [(0, 0), (0, 0), *sides])
        attrs |= {"padding": zeros, "after": zeros}
    # OpenVINO hands the stride of a pointwise convolution back to the layers before it.
    if not any(reaches):
        for axis, step in enumerate(attrs["stride"], 2):
            x = shapes.narrow(x, axis, 0, shapes.END, step)
        attrs["stride"] = ones
    steps = zip(attrs["dilation"], reaches, strict=True)
    attrs["dilation"] = tuple(step if most else 1 for step, most in steps)
    # With one input channel and a stride, the AVX-512 kernel is wrong where a row has one result.
    is_narrow = conv.rank > 3 and conv.fixed_sizes[-1] in (1, None)
    # The kernel from one channel to one mixes up the dilations of a volume's depth and height.
    is_uneven = conv.rank == 5 and conv.shape[1] == 1 and len({*attrs["dilation"][:2]}) > 1
    if x.shape[1] == 1 and (is_uneven or (attrs["stride"][-1] > 1 and is_narrow)):
        x, weight = (_with_a_second_channel(operand) for operand in (x, weight))
    elif attrs == conv.attrs:
        return None
    return Value("conv", [x, weight], FLOAT, conv.shape, **attrs)


def _with_a_second_channel(x: Value) -> Value:
    sides = [(0, int(axis == 1)) for axis in range(x.rank)]
    return (
        shapes.pad(x, sides) if (array := array_of(x)) is None else constant(np.pad(array, sides))
    )
