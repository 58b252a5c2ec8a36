"""Keeps the weights of a language model in half precision, packed once for all its graphs.

Only the graph of a single step packs them. That of a prompt does enough work with each weight to
read it where PyTorch keeps it.
"""

from typing import Any

import numpy as np

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value

#: The engine widens so many weights at a time, into memory that it keeps.
_BLOCK = 1 << 22


def _has_half_weights(value: Value) -> bool:
    return value.op == "matmul" and value.inputs[1].rank == 2 and "stored" in value.inputs[1].attrs


def in_place(value: Value) -> Value | None:
    """For a prompt."""
    if not _has_half_weights(value):
        return None
    attrs: Any = value.inputs[1].attrs
    is_flipped = not attrs["array"].flags.c_contiguous
    if not (array := attrs["array"].T if is_flipped else attrs["array"]).flags.c_contiguous:
        return None
    products = []
    for block in np.array_split(array, -(-array.size // _BLOCK) if is_flipped else 1):
        weight = Value("shared", (), FLOAT, block.shape, array=block, stored=attrs["stored"])
        weight = shapes.transpose(weight) if is_flipped else weight
        shape = (*value.shape[:-1], weight.shape[1])
        products.append(Value("matmul", [value.inputs[0], weight], FLOAT, shape, **value.attrs))
    return shapes.concat(products, value.rank - 1)


def widens_in_the_kernel(program: Program) -> bool:
    """Whether it is a step that computes in float32 with weights in half precision."""
    products = filter(_has_half_weights, program.values()) if program.caches else ()
    return any("precision" not in product.attrs for product in products)
