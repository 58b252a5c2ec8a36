"""A linear layer as a batch of products, each with one panel of the weight's columns.

A panel as wide as the kernel's registers is the layout that the engine would pack the weight into.
So the engine reads it where it is, and compiled models can share it. The price is one more pass
over the result, to put the panels side by side.
"""

import numpy as np
import torch

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.layers import matmul
from fxsplit_backend.ir.value import Value, array_of
from fxsplit_backend.targets.openvino import shared

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
#: With AVX2, whose kernel takes 24 columns at a time, a panel of 48 or more is a quarter slower.
WIDTH = 64 if _HAS_AVX512 else 32
#: The first that gives an even number of whole panels is used, so that threads get equal shares.
_WIDTHS = (WIDTH, 48, 32) if _HAS_AVX512 else (24, WIDTH)
#: Failing that, the last panel is filled up with zeros, which may be this share of the columns.
_MOST_WASTE = 1 / 8
#: In a layer with fewer inputs or outputs, the further pass costs from 5% to 13%.
_NARROW = 512
#: A layer with this many weights is always shared. With fewer, and a single token, the further
#: operators cost over 5%.
_HUGE = 1 << 22


def in_panels(value: Value, *, may_copy: bool, is_a_step: bool) -> Value | None:
    if value.op != "matmul" or "precision" in value.attrs:
        return None
    x, weight = value.inputs[0], array_of(value.inputs[1])
    if weight is None or weight.ndim != 2 or weight.size < shared.LARGE:
        return None
    if may_copy and weight.size < _HUGE and (is_a_step or min(weight.shape) < _NARROW):
        return None
    depth, columns = weight.shape
    width = next((width for width in _WIDTHS if columns % (2 * width) == 0), WIDTH)
    count = -(-columns // width)
    if count * width > columns * (1 + _MOST_WASTE):
        return None
    rows = shapes.reshape(x, [shapes.product(x.shape[:-1]), depth])
    products = matmul(rows, shared.packed(weight, _pack, [count, depth, width]))
    joined = shapes.reshape(shapes.permute(products, (1, 0, 2)), [*x.shape[:-1], count * width])
    return shapes.narrow(joined, joined.rank - 1, 0, columns)


def _pack(weight: np.ndarray, panels: np.ndarray) -> None:
    width = panels.shape[2]
    for index, panel in enumerate(panels):
        part = weight[:, index * width : (index + 1) * width]
        panel[:, : part.shape[1]] = part
        panel[:, part.shape[1] :] = 0
