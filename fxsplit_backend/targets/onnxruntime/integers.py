"""Products with integer weights, as ONNX Runtime's own operators.

Its optimizers would make these of quantize and dequantize nodes, but they are turned off.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fxsplit_backend.ir.quantization.rounding import two_to_a_byte
from fxsplit_backend.ir.value import Value

DOMAIN = "com.microsoft"


def is_integer_product(value: Value) -> bool:
    if value.op != "matmul" or value.inputs[1].op != "dequantize":
        return False
    return "group" in value.attrs or _takes_bytes(value)


def _takes_bytes(product: Value) -> bool:
    return product.inputs[0].op == "quantize" and product.inputs[1].attrs["bits"] == 8


def is_taken_in(value: Value, users: Mapping[Value, Sequence[Value | None]]) -> bool:
    """Whether its users read it as integers, so that it need not be computed as floats."""

    def reads_integers(user: Value | None) -> bool:
        if user is None or user.op == "dequantize":
            return user is not None
        reads = value.op == "dequantize" or (value.op == "quantize" and "group" not in user.attrs)
        return reads and is_integer_product(user)

    return all(map(reads_integers, users[value]))


def product(model: Any, value: Value, names: Mapping[Value, str]) -> str:
    x, weight = value.inputs
    codes, scale, *zero = (part.attrs["array"] for part in weight.inputs)
    if "group" not in value.attrs:
        rounded, step, place = _in_bytes(model, x, *(names[part] for part in x.inputs))
        weights = model.constant(codes, np.int8), step, model.constant(scale.ravel(), np.float32)
        node: str = model.node("MatMulIntegerToFloat", rounded, *weights, place, domain=DOMAIN)
        return node
    (depth, columns), bits = codes.shape, weight.attrs["bits"]
    group = depth // len(scale) if bits == 4 else value.attrs["group"]
    unsigned = two_to_a_byte(codes.T) if bits == 4 else codes.T.view(np.uint8) ^ 0x80
    constants = [
        model.constant(unsigned.reshape(columns, depth // group, -1), np.uint8),
        model.constant(np.broadcast_to(scale.T, (columns, depth // group)), np.float32),
        *(model.constant(two_to_a_byte(points.T), np.uint8) for points in zero),
    ]
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": group, "accuracy_level": 4}
    node = model.node("MatMulNBits", names[x], *constants, domain=DOMAIN, **settings)
    return node


def rounded(model: Any, value: Value, *inputs: str) -> str:
    node: str = model.node("DequantizeLinear", *_in_bytes(model, value, *inputs))
    return node


def _in_bytes(model: Any, value: Value, x: str, *affine: str) -> tuple[str, str, str]:
    for op, operand in zip(("Mul", "Add"), affine, strict=False):
        x = model.node(op, x, operand)
    step = model.constant(value.attrs["step"], np.float32)
    place = model.constant(value.attrs["zero"], np.uint8)
    return model.node("QuantizeLinear", x, step, place), step, place
