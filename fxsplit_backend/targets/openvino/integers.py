"""What OpenVINO needs in order to run a quantized program on its integer kernels."""

from typing import Any

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value
from fxsplit_backend.targets.openvino.fusion_barriers import is_step_of_a_product

_POINTWISE = {
    "stride": (1, 1),
    "padding": (0, 0),
    "after": (0, 0),
    "dilation": (1, 1),
    "groups": 1,
}


def settings_for(program: Program) -> dict[str, Any]:
    values, found = program.values(), dict[str, Any]()
    if group := max(value.attrs.get("group", 0) for value in values):
        found["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = group
    # Its generated kernels would take the residual sums away from the convolutions, which costs
    # a pass in floats. But attention is fast only as one of those kernels.
    sums_bytes = any(v.op == "add" and any(x.op == "quantize" for x in v.inputs) for v in values)
    if sums_bytes and not any(value.op == "attention" for value in values):
        found["SNIPPETS_MODE"] = "DISABLE"
    return found


def round_before_pooling(program: Program) -> None:
    """The result is the same, and the convolution before the pooling can then write bytes."""
    users = program.users()

    def replacement(value: Value) -> Value | None:
        if value.op != "quantize" or value.inputs[1:] or (pool := value.inputs[0]).op != "max_pool":
            return None
        if len(users.get(pool, ())) != 1:
            return None
        rounded = Value("quantize", pool.inputs, FLOAT, pool.inputs[0].shape, **value.attrs)
        return Value("max_pool", [rounded], FLOAT, pool.shape, **pool.attrs)

    program.rewrite(replacement)


def products_as_convolutions(program: Program) -> None:
    """Without VNNI, the kernel for a product of bytes is slower than that for floats. The one for
    a 1x1 convolution is two to four times as fast, so the rows become the pixels of an image."""
    users = program.users()
    #: For a layer's result so far that has one user, the same as an image.
    images: dict[Value, Value] = {}

    def replacement(value: Value) -> Value | None:
        if value.op == "matmul" and [x.op for x in value.inputs] == ["quantize", "dequantize"]:
            image = _convolved(*value.inputs)
        elif value.inputs and (x := value.inputs[0]) in images and is_step_of_a_product(value, x):
            rows = (shapes.along(row, 1, 4) for row in value.inputs[1:])
            image = Value(value.op, [images[x], *rows], FLOAT, images[x].shape, **value.attrs)
        else:
            return None
        # In the convolution's own layout, this order is a plain copy.
        result = shapes.reshape(shapes.permute(image, (3, 1, 2, 0)), value.shape)
        if len(users[value]) == 1:
            images[result] = image
        return result

    program.rewrite(replacement)


def _convolved(x: Value, weight: Value) -> Value:
    count, (depth, width) = shapes.product(x.shape[:-1]), weight.shape
    image = shapes.permute(shapes.reshape(x, [1, 1, count, depth]), (0, 3, 1, 2))
    parts = [shapes.reshape(shapes.transpose(p), [*p.shape[::-1], 1, 1]) for p in weight.inputs]
    filters = Value("dequantize", parts, FLOAT, parts[0].shape, **weight.attrs)
    return Value("conv", [image, filters], FLOAT, [1, width, 1, image.shape[3]], **_POINTWISE)
