"""Builds an OpenVINO model from a program. Each operation is a row of `_EMITTERS`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxsplit_backend.targets.ir.memory import NUMPY_DTYPES
from fxsplit_backend.targets.ir.program import Program
from fxsplit_backend.targets.ir.value import BOOL, FLOAT, INT, Value
from fxsplit_backend.targets.openvino.engine import ov

ops = ov.opset15
_TYPES = {BOOL: ov.Type.boolean, INT: ov.Type.i64, FLOAT: ov.Type.f32}
_HALF_TYPES = {torch.float16: ov.Type.f16, torch.bfloat16: ov.Type.bf16}


def emit(program: Program) -> tuple[Any, dict[str, tuple[str, ...]]]:
    """The model, and for the name of each of its nodes the FX nodes that it stands for."""
    made: dict[Value, Any] = {}
    parameters = []
    for value, port in program.inputs():
        parameters.append(ops.parameter(port.engine_shape, NUMPY_DTYPES[port.carrier]))
        made[value] = _as(parameters[-1].output(0), _TYPES[value.kind])

    def output_of(value: Value) -> Any:
        if value not in made:  # A constant, which a product may have taken in its own way.
            made[value] = _constant(value, value.attrs["array"])
        return made[value]

    origins: dict[str, tuple[str, ...]] = {}
    named = {parameter.get_instance_id() for parameter in parameters}
    for value in program.values():
        if value.op == "matmul":
            node = _matmul(value, output_of)
        elif value.op not in ("input", "constant"):
            node = _EMITTERS[value.op](value, *map(output_of, value.inputs))
        else:
            continue
        made[value] = node.output(0)
        _name(node, value, origins, named)
    results = [
        ops.result(_as(output_of(value), ov.Type(NUMPY_DTYPES[port.carrier])))
        for value, port in zip(program.results, program.result_ports, strict=True)
    ]
    return ov.Model(results, parameters, "fxsplit"), origins


def _name(node: Any, value: Value, origins: dict[str, tuple[str, ...]], named: set[int]) -> None:
    """Name `node`, and the new nodes behind it."""
    if node.get_instance_id() not in named and (sources := node.input_values()):
        named.add(node.get_instance_id())
        name = f"v{len(origins)}"
        node.set_friendly_name(name)
        origins[name] = value.origins
        if value.op in ("normalize", "dim"):
            _name(sources[0].get_node(), value, origins, named)


def _as(output: Any, element_type: Any) -> Any:
    same = output.get_element_type() == element_type
    return output if same else ops.convert(output, element_type).output(0)


def _constant(value: Value, array: np.ndarray) -> Any:
    """Shares the array's memory, which the program keeps alive."""
    if array.size <= 64:
        return ov.op.Constant(np.array(array, order="C")).output(0)
    array = np.ascontiguousarray(array)
    if "half" not in value.attrs:
        return ov.op.Constant(array, shared_memory=True).output(0)
    value.attrs.setdefault("copies", []).append(array)
    tensor = ov.Tensor(array, ov.Shape(array.shape), _HALF_TYPES[value.attrs["half"]])
    return ops.convert(ov.op.Constant(tensor, shared_memory=True), ov.Type.f32).output(0)


def _ints(numbers: Any) -> Any:
    return ov.op.Constant(np.array(numbers, np.int64))


def _matmul(value: Value, output_of: Callable[[Value], Any]) -> Any:
    a, b = value.inputs
    if b.op == "constant" and b.rank == 2 and b.attrs["array"].T.flags.c_contiguous:
        return ops.matmul(output_of(a), _constant(b, b.attrs["array"].T), False, True)
    return ops.matmul(output_of(a), output_of(b), False, False)


def _convolution(value: Value, x: Any, weight: Any) -> Any:
    attrs, shape = value.attrs, value.inputs[1].shape
    window = {
        "strides": attrs["stride"],
        "pads_begin": attrs["padding"],
        "pads_end": attrs["padding"],
        "dilations": attrs["dilation"],
    }
    grouped = attrs["groups"] > 1
    if grouped:
        weight = ops.reshape(weight, _ints([attrs["groups"], -1, *shape[1:]]), False)
    if value.op == "conv":
        return (ops.group_convolution if grouped else ops.convolution)(x, weight, **window)
    make = ops.group_convolution_backprop_data if grouped else ops.convolution_backprop_data
    return make(x, weight, output_padding=attrs["extra"], **window)


def _max_pool(value: Value, x: Any) -> Any:
    window = (value.attrs[key] for key in ("stride", "dilation", "padding", "after", "kernel"))
    return ov.opset8.max_pool(x, *map(list, window))


def _avg_pool(value: Value, x: Any) -> Any:
    window = (value.attrs[key] for key in ("stride", "padding", "after", "kernel"))
    return ov.opset1.avg_pool(x, *map(list, window), not value.attrs["count_padding"])


def _slice(value: Value, x: Any, start: Any, stop: Any) -> Any:
    return ops.slice(x, start, stop, _ints([value.attrs["step"]]), _ints([value.attrs["axis"]]))


def _scatter(value: Value, x: Any, index: Any, updates: Any) -> Any:
    reduction = "sum" if value.attrs["add"] else "none"
    return ops.scatter_elements_update(x, index, updates, _ints(value.attrs["axis"]), reduction)


def _normalize(value: Value, x: Any, weight: Any = None, bias: Any = None) -> Any:
    x = ops.mvn(x, _ints(value.attrs["axes"]), True, value.attrs["eps"], "inside_sqrt")
    x = x if weight is None else ops.multiply(x, weight)
    return x if bias is None else ops.add(x, bias)


def _attention(value: Value, q: Any, k: Any, v: Any, scale: Any, mask: Any = None) -> Any:
    mask = ov.op.Constant(np.array(0, np.float32)) if mask is None else mask
    return ops.scaled_dot_product_attention(q, k, v, mask, scale)


def _reduce(make: Callable[..., Any], value: Value, x: Any) -> Any:
    return make(x, _ints(value.attrs["axes"]), value.attrs["keep"])


def _plain(make: Callable[..., Any], value: Value, *inputs: Any) -> Any:
    return make(*inputs)


_SAME_NAME = "add abs sqrt exp log sin cos tan asin acos atan sinh cosh tanh erf sigmoid relu floor"
_PLAIN = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    "sub": ops.subtract,
    "mul": ops.multiply,
    "div": ops.divide,
    "floordiv": ops.divide,
    "mod": ops.floor_mod,
    "pow": ops.power,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "ceil": ops.ceiling,
    "round": lambda x: ops.round(x, "half_to_even"),
    "silu": ops.swish,
    "hardswish": ops.hswish,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
    "eq": ops.equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "isnan": ops.is_nan,
    "and": ops.logical_and,
    "or": ops.logical_or,
    "not": ops.logical_not,
    "where": ops.select,
    "reshape": lambda x, pattern: ops.reshape(x, pattern, True),
    "expand": lambda x, shape: ops.broadcast(x, shape, broadcast_spec="BIDIRECTIONAL"),
    "pad": lambda x, before, after, fill: ops.pad(x, before, after, "constant", fill),
    "range": lambda size: ops.range(_ints(0), size, _ints(1), ov.Type.i64),
}
_REDUCTIONS = {
    "sum": ops.reduce_sum,
    "mean": ops.reduce_mean,
    "prod": ops.reduce_prod,
    "amax": ops.reduce_max,
    "amin": ops.reduce_min,
}
_EMITTERS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_plain, make) for name, make in _PLAIN.items()},
    **{name: functools.partial(_reduce, make) for name, make in _REDUCTIONS.items()},
    "cast": lambda v, x: ops.convert(x, _TYPES[v.kind]),
    "clamp": lambda v, x: ops.clamp(x, v.attrs["low"], v.attrs["high"]),
    "dim": lambda v, x: ops.gather(ops.shape_of(x), _ints(v.attrs["axis"]), _ints(0)),
    "permute": lambda v, x: ops.transpose(x, _ints(v.attrs["order"])),
    "slice": _slice,
    "concat": lambda v, *parts: ops.concat(list(parts), v.attrs["axis"]),
    "take": lambda v, x, index: ops.gather(x, index, _ints(v.attrs["axis"])),
    "gather": lambda v, x, index: ops.gather_elements(x, index, v.attrs["axis"]),
    "scatter": _scatter,
    "cumsum": lambda v, x: ops.cum_sum(x, _ints(v.attrs["axis"])),
    "softmax": lambda v, x: ops.softmax(x, v.attrs["axis"]),
    "log_softmax": lambda v, x: ops.log_softmax(x, v.attrs["axis"]),
    "normalize": _normalize,
    "conv": _convolution,
    "conv_transpose": _convolution,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "attention": _attention,
}
