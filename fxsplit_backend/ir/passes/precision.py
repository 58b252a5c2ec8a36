"""Marks the values that an engine may compute in half precision, with `attrs["precision"]`."""

import torch

from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value

#: A program's matrix products and convolutions, in running order, fall into this many parts.
_PARTS = 8
_PRODUCTS = ("matmul", "conv", "conv_transpose")
#: These fuse into the product before them. Norms, softmax, attention and the sums that mix in a
#: float32 value stay in float32.
_TAILS = {"add", "mul", "relu", "leaky_relu", "clamp", "gelu", "gelu_tanh", "silu", "hardswish"}
_TAILS |= {"max_pool"}


def part_of_each_layer(program: Program) -> dict[Value, int]:
    products = list(filter(_has_weights, program.values()))
    return {value: i * _PARTS // len(products) for i, value in enumerate(products)}


def reduce_parts(program: Program, precision: str, parts: frozenset[int]) -> None:
    """Has the layers in these parts compute in `precision`, which is "bf16" or "f16"."""
    layers = part_of_each_layer(program)
    _mark(program, precision, {value for value, part in layers.items() if part in parts})


def keep_bfloat16(program: Program) -> None:
    """The products that the model itself makes in bfloat16."""
    products = filter(_has_weights, program.values())
    _mark(
        program, "bf16", {v for v in products if v.inputs[1].attrs.get("stored") is torch.bfloat16}
    )


def _has_weights(value: Value) -> bool:
    """Any other product may multiply positions by frequencies, which needs every digit."""
    if value.op not in _PRODUCTS or value.kind is not FLOAT:
        return False
    weight = value.inputs[1]
    while weight.op == "permute":
        weight = weight.inputs[0]
    dense = value.op != "matmul" or (weight.rank == 2 and weight.shape[0] != 1)
    return dense and weight.op in ("constant", "input")


def _mark(program: Program, precision: str, marked: set[Value]) -> None:
    for value in program.values() if marked else ():
        computed = [source for source in value.inputs if source.op != "constant"]
        is_tail = value.op in _TAILS and value.kind is FLOAT and computed
        if value in marked or (is_tail and marked.issuperset(computed)):
            marked.add(value)
            value.attrs["precision"] = precision
