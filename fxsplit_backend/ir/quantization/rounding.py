"""A weight as small integers and their scales."""

import numpy as np
import torch
from torch import Tensor

from fxsplit_backend.ir.value import FLOAT, Value, constant

_TINY = 1e-30
#: The shares of a group's range that are tried. A narrower one clips a few weights, and rounds the
#: others more finely.
_CLIPS = (1.0, 0.9, 0.8)


def dequantize(codes: Tensor, scale: Tensor, zero: Tensor | None = None, bits: int = 8) -> Value:
    """`(codes - zero) * scale`, where an element of `scale` or `zero` serves a block of `codes`."""
    inputs = [_stored(codes), constant(scale.numpy()), *([] if zero is None else [_stored(zero)])]
    return Value("dequantize", inputs, FLOAT, codes.shape, bits=bits)


def _stored(codes: Tensor) -> Value:
    return Value("constant", (), FLOAT, codes.shape, array=codes.numpy(), stored=codes.dtype)


def in_bytes(weight: Tensor, output_axis: int, *, saturates: bool = False) -> Value:
    """With one scale for each output. The other of the first two axes is the input's.

    A kernel that `saturates` sums the products of two neighbouring inputs in 16 bits. So the sum of
    their codes has to fit a byte too. With an odd number of inputs, any two may be neighbours.
    """
    others = [axis for axis in range(weight.dim()) if axis != output_axis]

    def peak_of(x: Tensor) -> Tensor:
        return torch.maximum(x.amax(others, keepdim=True), -x.amin(others, keepdim=True))

    peak, axis = peak_of(weight), others[0]
    if saturates and weight.shape[axis] % 2:
        peak = 2 * peak
    elif saturates:
        peak = peak.maximum(peak_of(torch.add(*weight.unflatten(axis, (-1, 2)).unbind(axis + 1))))
    scale = (peak / 127).clamp_min(_TINY)
    return dequantize((weight / scale).round_().to(torch.int8), scale)


def in_nibbles(weight: Tensor, group: int, importance: Tensor | None) -> Value:
    """`weight` is [input, output]. `importance` says how much an error matters, for each input."""
    blocks = weight.T.reshape(weight.shape[1], -1, group)
    low, high = blocks.amin(2, keepdim=True).clamp_max(0), blocks.amax(2, keepdim=True).clamp_min(0)
    matters = torch.ones(len(weight)) if importance is None else importance

    def rounded(clip: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        scale = ((high - low) * clip / 15).clamp_min(_TINY)
        zero = (-low * clip / scale).round_()
        return (blocks / scale).round_().add_(zero).clamp_(0, 15), scale, zero

    def error(clip: float) -> Tensor:
        codes, scale, zero = rounded(clip)
        wrong = codes.sub_(zero).mul_(scale).sub_(blocks).square_()
        return wrong.mul_(matters.view(-1, group)).sum(2, keepdim=True)

    best = torch.stack([error(clip) for clip in _CLIPS], -1).argmin(-1)
    codes, scale, zero = (part.flatten(1).T for part in rounded(torch.tensor(_CLIPS)[best]))
    return dequantize(codes.to(torch.uint8), scale, zero.to(torch.uint8), bits=4)


def two_to_a_byte(nibbles: np.ndarray) -> np.ndarray:
    """Along the last axis, the first of each pair in the low bits, as both engines take them."""
    even = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, nibbles.shape[-1] % 2)])
    packed: np.ndarray = even[..., ::2] | even[..., 1::2] << 4
    return packed
