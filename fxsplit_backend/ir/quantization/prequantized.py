"""Finds the integers in a model that has quantized itself, so that its layers get integer kernels.

Libraries spell this in many ways. Translation has folded a weight's spelling into floats, so a
weight is known by its values. An input is known by its rounding, its clamp and its cast.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.evaluate import compute
from fxsplit_backend.ir.passes import Pass
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.quantization.layers import weight_of
from fxsplit_backend.ir.quantization.recipes import Kernels
from fxsplit_backend.ir.quantization.rewrite import quantize
from fxsplit_backend.ir.quantization.rounding import dequantize
from fxsplit_backend.ir.value import (
    FLOAT,
    INT,
    Value,
    array_of,
    cast,
    constant,
    elementwise,
    number_of,
)

#: A folded weight may be this far from its codes times their scale, in steps.
_ROUNDING = 1e-4
_TOP = 255
#: How far back from a value its spelling is looked for.
_MOST_STEPS = 16


def passes_around(
    others: dict[str, Pass], codes: Sequence[Tensor], kernels: Kernels
) -> dict[str, Pass]:
    """`codes` are the region's int8 weights. `others` are the passes that simplify a program."""
    weights: dict[str, Pass] = {"integer_weights": lambda p: _keep_integer_weights(p, codes)}
    if kernels.saturates:
        return weights | others
    inputs: dict[str, Pass] = {
        "without_casts": lambda p: p.rewrite(_without_casts),
        "fixed_scales": lambda p: p.rewrite(_fixed_scale),
        "products_of_codes": lambda p: p.rewrite(_product_of_codes),
    }
    return weights | inputs | others | {"round_beside_products": _round_beside_products}


def _keep_integer_weights(program: Program, codes: Sequence[Tensor]) -> None:
    """Each output may have a scale of its own."""
    waiting = deque(codes)  # Layers mostly run in this order, so a search starts past the last.

    def replacement(product: Value) -> Value | None:
        if product.op not in ("matmul", "conv") or array_of(weight_of(product)) is None:
            return None
        weight, is_linear = compute(weight_of(product)), product.op == "matmul"
        if is_linear and weight.dim() != 2:
            return None
        rows = weight.T if is_linear else weight.flatten(1)
        forms = (
            (place, form)
            for place, each in enumerate(waiting)
            for form in _forms(each, weight, is_linear)
        )
        for place, own in forms:
            if _scales(rows[:1], own[:1]) is not None and (found := _scales(rows, own)) is not None:
                waiting.rotate(-1 - place)
                per_output = [-1, *[1] * (weight.dim() - 1)]
                parts = (
                    (own.T, found.T)
                    if is_linear
                    else (own.view(weight.shape), found.view(per_output))
                )
                inputs = product.inputs[0], dequantize(*parts)
                return Value(product.op, inputs, FLOAT, product.shape, **product.attrs)
        return None

    program.rewrite(replacement)


def _forms(codes: Tensor, weight: Tensor, is_linear: bool) -> list[Tensor]:
    """The ways in which `codes` could be the weight's, with a row for each output."""
    if not is_linear:
        return [codes.flatten(1)] if codes.shape == weight.shape else []
    return (
        [form for form in (codes, codes.T) if form.shape == weight.T.shape]
        if codes.dim() == 2
        else []
    )


def _scales(rows: Tensor, codes: Tensor) -> Tensor | None:
    steps = codes.float()
    place = steps.abs().argmax(1, keepdim=True)
    scales = (rows.gather(1, place) / steps.gather(1, place)).nan_to_num(1.0)
    fits = ((steps * scales - rows).abs() <= _ROUNDING * scales.abs()).all()
    return scales if fits and scales.isfinite().all() else None


def _round_beside_products(program: Program) -> None:
    """Tracing flattens a product's input after it has been rounded."""

    def replacement(product: Value) -> Value | None:
        x = product.inputs[0] if product.op == "matmul" else product
        if x is product or x.op != "reshape" or (rounded := x.inputs[0]).op != "quantize":
            return None
        flat = quantize(shapes.reshape(rounded.inputs[0], x.shape), **rounded.attrs)
        return Value("matmul", [flat, product.inputs[1]], FLOAT, product.shape)

    program.rewrite(replacement)


def _without_casts(value: Value) -> Value | None:
    """Whole floats that become integers, which they fit, and after a few sums floats again."""
    is_back = value.op == "cast" and value.kind is FLOAT and value.inputs[0].kind is INT
    return _in_floats(value.inputs[0], _MOST_STEPS) if is_back else None


def _in_floats(value: Value, steps: int) -> Value | None:
    if value.op == "constant":
        return cast(value, FLOAT)
    if value.op == "cast":
        whole = _truncated(value.inputs[0])
        return None if whole is None or _ends(whole) is None else whole
    if not steps or value.op not in ("within", "reshape", "add", "sub"):
        return None
    if (x := _in_floats(value.inputs[0], steps - 1)) is None or (ends := _ends(x)) is None:
        return None
    if value.op == "reshape":
        return shapes.reshape(x, value.shape)
    if value.op == "within":
        low, high = map(number_of, value.inputs[1:])
        fits = low is not None and high is not None and low <= ends[0] and ends[1] <= high
        return x if fits else None
    other = value.inputs[1]
    return elementwise(value.op, x, other) if other.op == "constant" else None


def _truncated(value: Value) -> Value | None:
    """What `value` is the truncation of."""
    if value.op != "where" or [x.op for x in value.inputs] != ["lt", "ceil", "floor"]:
        return None
    (x, zero), (same,), (other,) = (part.inputs for part in value.inputs)
    return x if x is same is other and number_of(zero) == 0 else None


def _is_whole(value: Value) -> bool:
    """Whether a look at the few values behind it shows that."""
    pending = [value]
    for _ in range(_MOST_STEPS):
        x = pending.pop()
        if (array := array_of(x)) is not None:
            if (array != np.round(array)).any():
                return False
        elif x.op == "clamp" and not all(float(x.attrs[e]).is_integer() for e in ("low", "high")):
            return False
        elif x.op in ("reshape", "permute", "expand", "clamp"):
            pending.append(x.inputs[0])
        elif x.op in ("add", "sub"):
            pending += x.inputs
        elif x.op not in ("round", "floor", "ceil", "cast") and _truncated(x) is None:
            return False
        if not pending:
            return True
    return False


def _ends(value: Value, steps: int = _MOST_STEPS) -> tuple[float, float] | None:
    """The range of a value that is whole."""
    if (array := array_of(value)) is not None:
        return (array.min().item(), array.max().item()) if _is_whole(value) else None
    if not steps:
        return None
    if value.op in ("reshape", "expand"):
        return _ends(value.inputs[0], steps - 1)
    if value.op in ("add", "sub") and value.inputs[1].op == "constant":
        a, b = (_ends(x, steps - 1) for x in value.inputs)
        if a is None or b is None:
            return None
        return (a[0] + b[0], a[1] + b[1]) if value.op == "add" else (a[0] - b[1], a[1] - b[0])
    if value.op == "clamp" and _is_whole(value):
        return value.attrs["low"], value.attrs["high"]
    return _ends_of_product(value, steps - 1) if value.op == "matmul" else None


def _ends_of_product(product: Value, steps: int) -> tuple[float, float] | None:
    codes, weight = product.inputs
    scale = array_of(weight.inputs[1]) if weight.op == "dequantize" else None
    if scale is None or (scale != 1).any() or (ends := _ends(codes, steps)) is None:
        return None
    depth: Any = weight.shape[0]
    most = max(map(abs, ends)) * 128 * depth
    return -most, most


def _split(value: Value, op: str, neutral: float) -> tuple[Value, Value]:
    """Its operands if it is this operation, or else itself and the operand that does nothing."""
    return (value.inputs[0], value.inputs[1]) if value.op == op else (value, constant(neutral))


def _bytes_behind(value: Value) -> tuple[Value, Value, Value] | None:
    """Codes, zero and scale, if it is `(codes - zero) * scale`, and the codes fit a byte."""
    centred, scale = _split(value, "mul", 1.0)
    codes, zero = _split(centred, "sub", 0.0)
    ends = _ends(codes)
    return (codes, zero, scale) if ends and ends[1] - ends[0] <= _TOP else None


def _fixed_scale(value: Value) -> Value | None:
    """`(clamp(round(x / scale) + zero) - zero) * scale`, with a fixed scale and zero."""
    if value.op != "mul" or (found := _bytes_behind(value)) is None or found[0].op != "clamp":
        return None
    codes, zero, step = found[0], number_of(found[1]), number_of(found[2])
    rounded, added = _split(codes.inputs[0], "add", 0.0)
    if zero is None or step is None or number_of(added) != zero or rounded.op != "round":
        return None
    x, factor = rounded.inputs[0].inputs if rounded.inputs[0].op in ("mul", "div") else (None, None)
    if (
        x is None
        or factor is None
        or (number := number_of(factor)) is None
        or x.shape != value.shape
    ):
        return None
    one = number * step if rounded.inputs[0].op == "mul" else step / number
    low, high = codes.attrs["low"], codes.attrs["high"]
    if abs(one - 1) > 1e-6 or step <= 0 or not low <= zero <= high:
        return None
    if high - low < _TOP:
        x = Value("clamp", [x], FLOAT, x.shape, low=(low - zero) * step, high=(high - zero) * step)
    return quantize(x, step, int(zero - low))


def _product_of_codes(product: Value) -> Value | None:
    """A zero and a scale that change from call to call are applied after the product."""
    if product.op != "matmul" or product.inputs[1].op != "dequantize":
        return None
    x, weight = product.inputs
    source = x.inputs[0] if x.op == "reshape" and x.inputs[0].shape[-1:] == x.shape[-1:] else x
    if (found := _bytes_behind(source)) is None or (ends := _ends(found[0])) is None:
        return None
    codes, zero, scale = found
    if codes.shape != source.shape or any(v.shape[-1:] not in ((), (1,)) for v in (zero, scale)):
        return None
    if not ends[0] <= 0 <= ends[1]:
        return None
    inputs = quantize(codes, zero=int(-ends[0])), weight
    result = Value("matmul", inputs, FLOAT, [*source.shape[:-1], product.shape[-1]])
    if number_of(zero) != 0:
        result = result - zero * constant(compute(weight).sum(0, dtype=torch.float64).numpy())
    result = result if number_of(scale) == 1 else elementwise("mul", result, scale)
    return shapes.reshape(result, product.shape)
