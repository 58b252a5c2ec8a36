"""Builds an OpenVINO model from a program. Each operation is a row of `_EMITTERS`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxsplit_backend.ir.memory import NUMPY_DTYPES
from fxsplit_backend.ir.program import Port, Program
from fxsplit_backend.ir.quantization.rounding import two_to_a_byte
from fxsplit_backend.ir.shapes import inverse, is_fixed
from fxsplit_backend.ir.value import BOOL, FLOAT, INT, Value, array_of
from fxsplit_backend.targets.openvino import halves, recurrent
from fxsplit_backend.targets.openvino.engine import ov

ops = ov.opset15
_TYPES = {BOOL: ov.Type.boolean, INT: ov.Type.i64, FLOAT: ov.Type.f32}
_HALF_TYPES: dict[Any, Any] = {
    **dict.fromkeys((torch.float16, "f16"), ov.Type.f16),
    **dict.fromkeys((torch.bfloat16, "bf16"), ov.Type.bf16),
}


def type_of(port: Port) -> Any:
    return _HALF_TYPES.get(port.carrier) or ov.Type(NUMPY_DTYPES[port.carrier])


def stored_type(weight: Value) -> Any:
    return _HALF_TYPES.get(weight.attrs.get("stored"), _TYPES[weight.kind])


class OpenVinoModel:
    """`model` points into the arrays in `memory`. `origins` gives each node's FX nodes."""

    def __init__(self, program: Program) -> None:
        self.memory: list[np.ndarray] = []
        self.origins: dict[str, tuple[str, ...]] = {}
        self._made: dict[tuple[Value, bool], Any] = {}
        self._named: set[int] = set()
        self._rounds_groups = any("group" in value.attrs for value in program.values())
        parameters = []
        for value, port in program.inputs():
            parameters.append(ops.parameter(port.engine_shape, type_of(port)))
            # Even to its own type: a result that is a parameter itself would never be written.
            self._made[value, False] = ops.convert(parameters[-1], _TYPES[value.kind]).output(0)
            self._named.add(self._made[value, False].get_node().get_instance_id())
        for value in program.shared():
            # OpenVINO would fill two buffers of its own for an input whose shape it knows.
            parameters.append(ops.parameter([-1] * value.rank, stored_type(value)))
            shaped = ops.reshape(parameters[-1], _ints(value.shape), False)
            self._made[value, False] = shaped.output(0)
        users = program.users()
        for value in users:
            if value.op not in ("input", "shared", "constant", "dequantize"):
                node = self._node(value)
                if _is_faster_in_onednn(value, users):
                    node = ops.prelu(node, ov.op.Constant(_ones_like_row(value)))
                self._made[value, False] = node.output(0)
                self._name(node, value)
        results = [
            ops.result(_as(self._output(value), type_of(port)))
            for value, port in zip(program.results, program.result_ports, strict=True)
        ]
        sinks = [_sign_of_a_language_model()] if halves.widens_in_the_kernel(program) else []
        self.model = ov.Model(results, sinks, parameters, "fxsplit")

    def _node(self, value: Value) -> Any:
        precision = value.attrs.get("precision")
        if value.op != "matmul":
            return _EMITTERS[value.op](value, *(self._output(x, precision) for x in value.inputs))
        a, b = value.inputs
        if b.op == "permute" and b.inputs[0].op == "shared":
            operands = (self._output(x, precision) for x in (a, b.inputs[0]))
            return ops.matmul(*operands, False, True)
        flip = b.op == "constant" and b.rank == 2 and b.attrs["array"].T.flags.c_contiguous
        flip |= b.op == "dequantize"
        if b.op == "dequantize" and (b, flip) not in self._made:
            keeps_floats = self._rounds_groups and a.op != "quantize" and "group" not in value.attrs
            self._made[b, flip] = self._weight(b, flip, keeps_floats)
        return ops.matmul(self._output(a, precision), self._output(b, precision, flip), False, flip)

    def _output(self, value: Value, precision: str | None = None, flip: bool = False) -> Any:
        """The value in its user's precision. `flip` asks for a constant's transpose."""
        if (value, flip) not in self._made and value.op == "dequantize":
            self._made[value, flip] = self._weight(value, flip)
        elif (value, flip) not in self._made:
            array = value.attrs["array"]
            self._made[value, flip] = self._constant(value, array.T if flip else array)
        output = self._made[value, flip]
        if value.kind is FLOAT:
            output = _as(output, _HALF_TYPES.get(precision, ov.Type.f32))
        if value.op == "constant" and "stored" in value.attrs and precision is None:
            output.get_node().get_rt_info()["decompression_0"] = ""  # Or it makes a wide copy.
        return output

    def _constant(self, value: Value, array: np.ndarray) -> Any:
        if array.size <= 64 and "stored" not in value.attrs:
            return ov.op.Constant(np.array(array, order="C")).output(0)
        self.memory.append(array := np.ascontiguousarray(array))
        tensor = ov.Tensor(array, ov.Shape(array.shape), stored_type(value))
        return ov.op.Constant(tensor, shared_memory=True).output(0)

    def _weight(self, value: Value, flip: bool, keeps_floats: bool = False) -> Any:
        """In the form that OpenVINO keeps as integers: [output, group, element] for groups.

        If it rounds one such layer's input by groups it rounds all, unless the zero is a float.
        """
        arrays = [x.attrs["array"].T if flip else x.attrs["array"] for x in value.inputs]
        if keeps_floats and len(arrays) == 2:
            arrays = [arrays[0].view(np.uint8) ^ 0x80, arrays[1], np.full_like(arrays[1], 128)]
        shape, groups = arrays[0].shape, arrays[1].shape[1] if flip else 1
        arrays = [a.reshape(len(a), groups, -1) if groups > 1 else a for a in arrays]
        codes, scale, *zero = (self._in_floats(array, value.attrs["bits"]) for array in arrays)
        weight = ops.multiply(ops.subtract(codes, *zero) if zero else codes, scale)
        return (ops.reshape(weight, _ints(shape), False) if groups > 1 else weight).output(0)

    def _in_floats(self, array: np.ndarray, bits: int) -> Any:
        shape, element_type = ov.Shape(array.shape), ov.Type(array.dtype)
        array = np.ascontiguousarray(array).ravel()
        if bits == 4 and array.dtype == np.uint8:
            array, element_type = two_to_a_byte(array), ov.Type.u4
        self.memory.append(array)
        tensor = ov.Tensor(array, shape, element_type)
        return _as(ov.op.Constant(tensor, shared_memory=True).output(0), ov.Type.f32)

    def _name(self, node: Any, value: Value) -> None:
        """Name `node`, and the new nodes behind it."""
        if node.get_instance_id() not in self._named and (sources := node.input_values()):
            self._named.add(node.get_instance_id())
            name = f"v{len(self.origins)}"
            node.set_friendly_name(name)
            self.origins[name] = value.origins
            self._name(sources[0].get_node(), value)


def _sign_of_a_language_model() -> Any:
    """OpenVINO widens weights inside its kernel only in a model with a state and an attention."""
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type = ov.PartialShape([1] * 4), ov.Type.f32
    info.variable_id = "unused"
    state = ops.read_value(variable := ov.op.util.Variable(info))
    return ops.assign(ops.scaled_dot_product_attention(state, state, state), variable)


def _is_faster_in_onednn(value: Value, users: dict[Value, list[Value | None]]) -> bool:
    """OpenVINO gives a linear layer to MLAS, unless an activation follows it, even one that changes
    nothing. With AVX-512, oneDNN measures faster on wide layers with many rows."""
    product = value.inputs[0] if value.op == "add" and value.inputs[1].op == "constant" else value
    if product.op != "matmul" or product.inputs[1].op != "constant" or "precision" in product.attrs:
        return False
    fused = ("add", "gelu", "gelu_tanh", "silu", "relu", "tanh", "sigmoid")
    for user in users[value]:
        if (
            user is not None
            and user.op in fused
            and all(x is value or x.op == "constant" for x in user.inputs)
        ):
            return False
    sizes: Any = product.inputs[0].shape
    large = is_fixed(sizes) and math.prod(sizes[:-1]) >= 64 and sizes[-1] >= 512
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return large and product.inputs[1].rank == 2 and has_avx512


def _ones_like_row(value: Value) -> np.ndarray:
    shape: Any = [1] * (value.rank - 1), value.shape[-1]
    return np.ones([*shape[0], shape[1]], np.float32)


def _as(output: Any, element_type: Any) -> Any:
    same = output.get_element_type() == element_type
    return output if same else ops.convert(output, element_type).output(0)


def _ints(numbers: Any) -> Any:
    return ov.op.Constant(np.array(numbers, np.int64))


def _float(number: float) -> Any:
    return ov.op.Constant(np.array(number, np.float32)).output(0)


def _convolution(value: Value, x: Any, weight: Any) -> Any:
    attrs, shape = value.attrs, value.inputs[1].shape
    window = {
        "strides": attrs["stride"],
        "pads_begin": attrs["padding"],
        "pads_end": attrs.get("after", attrs["padding"]),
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
    axis, reduction = value.attrs["axis"], value.attrs["how"]
    if not _reduces_rows(value):
        return ops.scatter_elements_update(x, index, updates, _ints(axis), reduction)
    order = [axis, *(other for other in range(value.rank) if other != axis)]
    rows = ops.reshape(index.get_node().input_value(0), _ints([-1, 1]), False)
    x, updates = (ops.transpose(part, _ints(order)) if axis else part for part in (x, updates))
    reduced = ops.scatter_nd_update(x, rows, updates, reduction)
    return ops.transpose(reduced, _ints(inverse(order))) if axis else reduced


def _reduces_rows(scatter: Value) -> bool:
    """As a segment sum does, for which the kernel that goes by rows is seven times as fast."""
    x, index, updates = scatter.inputs
    if scatter.attrs["how"] == "none" or index.op != "expand":
        return False
    axis, given = scatter.attrs["axis"], index.inputs[0].shape
    given = (1,) * (x.rank - len(given)) + given
    others = (other for other in range(x.rank) if other != axis)
    is_whole = all(given[i] == 1 and x.shape[i] == updates.shape[i] for i in others)
    return is_whole and given[axis] == index.shape[axis]


def _divide(value: Value, a: Any, b: Any) -> Any:
    """OpenVINO would multiply by the reciprocal, by which 41 / 41 is less than 1."""
    node = ops.divide(a, b)
    numerator, divisor = map(array_of, value.inputs)
    same_either_way = (numerator is not None and (numerator == 1).all()) or (
        divisor is not None and (abs(np.frexp(divisor)[0]) == 0.5).all()
    )
    if not same_either_way:
        node.get_rt_info()["nonconvertable_divide_0"] = ""
    return node


def _largest(value: Value, x: Any) -> Any:
    axis = value.attrs["axis"]
    is_distinct = "distinct" in value.attrs
    count = (
        ops.gather(ops.shape_of(x), *[_ints(0)] * 2) if is_distinct else _ints(value.shape[axis])
    )
    top = ops.topk(x, count, axis, "max", "value", "i64", stable=not is_distinct)
    return ops.convert(top.output(1), ov.Type.i64)


def _normalize(value: Value, x: Any, weight: Any = None, bias: Any = None) -> Any:
    x = ops.mvn(x, _ints(value.attrs["axes"]), True, value.attrs["eps"], "inside_sqrt")
    x = x if weight is None else ops.multiply(x, weight)
    return x if bias is None else ops.add(x, bias)


def _rms_norm(value: Value, x: Any, weight: Any = None) -> Any:
    """In the form that OpenVINO has a kernel for."""
    mean = ops.reduce_mean(ops.power(x, np.float32(2)), _ints([-1]), True)
    root = ops.sqrt(ops.add(mean, np.float32(value.attrs["eps"])))
    normal = ops.multiply(x, ops.power(root, np.float32(-1)))
    return normal if weight is None else ops.multiply(weight, normal)


def _quantize(value: Value, x: Any, factor: Any = None, shift: Any = None) -> Any:
    x = x if factor is None else ops.multiply(x, factor)
    x = x if shift is None else ops.add(x, shift)
    step, zero = value.attrs["step"], value.attrs["zero"]
    ends = [np.float32(-zero * step), np.float32((255 - zero) * step)]
    return ops.fake_quantize(x, *ends, *ends, 256)


def _hidden(value: Value, x: Any) -> Any:
    """OpenVINO's optimizer cannot evaluate a roll, not even by 0. The device then does it once."""
    rolled = ops.roll(ops.reshape(x, _ints([-1]), False), _ints(0), _ints(0))
    return ops.reshape(rolled, _ints(value.shape), False)


def _attention(value: Value, q: Any, k: Any, v: Any, scale: Any, mask: Any = None) -> Any:
    mask = _float(0) if mask is None else mask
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
    "bit_and": ops.bitwise_and,
    "bit_or": ops.bitwise_or,
    "bit_xor": ops.bitwise_xor,
    "floordiv": ops.divide,
    "mod": ops.floor_mod,
    "pow": ops.power,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "ceil": ops.ceiling,
    "round": lambda x: ops.round(x, "half_to_even"),
    "hardswish": ops.hswish,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
    "eq": ops.equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "isnan": lambda x: ops.not_equal(x, x),  # With AVX2, its IsNaN is wrong in a fused kernel.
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
    "leaky_relu": lambda v, x: ops.prelu(x, _as(_float(v.attrs["slope"]), x.get_element_type())),
    "silu": lambda v, x: ops.swish(x, _as(_float(v.attrs.get("slope", 1)), x.get_element_type())),
    "dim": lambda v, x: ops.gather(ops.shape_of(x), _ints(v.attrs["axis"]), _ints(0)),
    "permute": lambda v, x: ops.transpose(x, _ints(v.attrs["order"])),
    "div": _divide,
    "largest": _largest,
    "slice": _slice,
    "concat": lambda v, *parts: ops.concat(list(parts), v.attrs["axis"]),
    "take": lambda v, x, index: ops.gather(x, index, _ints(v.attrs["axis"])),
    "gather": lambda v, x, index: ops.gather_elements(x, index, v.attrs["axis"]),
    "scatter": _scatter,
    "cumsum": lambda v, x: ops.cum_sum(x, _ints(v.attrs["axis"])),
    "softmax": lambda v, x: ops.softmax(x, v.attrs["axis"]),
    "log_softmax": lambda v, x: ops.log_softmax(x, v.attrs["axis"]),
    "normalize": _normalize,
    "rms_norm": _rms_norm,
    "hidden": _hidden,
    "quantize": _quantize,
    "conv": _convolution,
    "conv_transpose": _convolution,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "attention": _attention,
    "recurrent": recurrent.emit,
}
