"""Leaves OpenVINO no padding and no stride that it would move, or that its kernels mishandle."""

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.passes.convolutions import reach
from fxsplit_backend.ir.value import FLOAT, Value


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
    return None if attrs == conv.attrs else Value("conv", [x, weight], FLOAT, conv.shape, **attrs)
