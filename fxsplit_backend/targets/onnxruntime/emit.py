"""Builds an ONNX model from a program. Each operation is a row of `_EMITTERS`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxsplit_backend.ir.evaluate import compute
from fxsplit_backend.ir.memory import NUMPY_DTYPES
from fxsplit_backend.ir.passes.convolutions import is_bias
from fxsplit_backend.ir.program import Port, Program
from fxsplit_backend.ir.value import NUMPY_TYPES, Value
from fxsplit_backend.targets.onnxruntime import integers
from fxsplit_backend.targets.onnxruntime.engine import onnx

_OPSET = 20
#: Larger constants stay outside the model's bytes, which cannot pass 2 GB.
_INLINE = 256


class OnnxModel:
    """`weights` are its external constants; `origins` gives each node's FX nodes."""

    def __init__(self, program: Program) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self.origins: dict[str, tuple[str, ...]] = {}
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._current: tuple[str, ...] = ()
        names: dict[Value, str] = {}
        symbols: dict[Any, str] = {}
        inputs: list[Any] = []
        results: list[Any] = []
        for value, port in program.inputs():
            inputs.append(_declare(f"input_{len(inputs)}", port, symbols))
            same = NUMPY_DTYPES[port.carrier] == NUMPY_TYPES[value.kind]
            name = inputs[-1].name
            names[value] = name if same else self.cast(name, NUMPY_TYPES[value.kind])
        users = program.users()
        for value in users:
            self._current = value.origins
            if _is_bias_of_convolution(value, users):
                bias = self.constant(value.inputs[1].attrs["array"].ravel(), np.float32)
                names[value] = name = names[value.inputs[0]]
                self._nodes[int(name[1:])].input.append(bias)
                self.origins[name] += value.origins
            elif integers.is_integer_product(value):
                names[value] = integers.product(self, value, names)
            elif value.op != "input" and not integers.is_taken_in(value, users):
                sources = [names[x] for x in value.inputs if value.op != "dequantize"]
                names[value] = _EMITTERS[value.op](self, value, *sources)
        for value, port in zip(program.results, program.result_ports, strict=True):
            name, dtype = names[value], NUMPY_DTYPES[port.carrier]
            is_new = name in self.origins and all(name != other.name for other in results)
            if not is_new or dtype != NUMPY_TYPES[value.kind]:  # Even to its own type, it copies.
                name = self.cast(name, dtype)
            results.append(_declare(name, port, symbols))
        self.input_names = [declared.name for declared in inputs]
        self.result_names = [declared.name for declared in results]
        # ONNX Runtime drops a constant that no node reads, and then fails to find it.
        read = {name for node in self._nodes for name in node.input}
        self.weights = {name: array for name, array in self.weights.items() if name in read}
        constants = [constant for constant in self._constants if constant.name in read]
        graph = onnx.helper.make_graph(self._nodes, "fxsplit", inputs, results, constants)
        opsets = [onnx.helper.make_opsetid(*pair) for pair in (("", _OPSET), (integers.DOMAIN, 1))]
        self.proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def node(self, op: str, *inputs: str, result: int = 0, **attrs: Any) -> str:
        """`result` says which of the node's results is meant. Earlier ones end in their index."""
        name = f"v{len(self._nodes)}"
        results = [*(f"{name}_{index}" for index in range(result)), name]
        self._nodes.append(onnx.helper.make_node(op, inputs, results, name, **attrs))
        self.origins[name] = self._current
        return name

    def cast(self, x: str, dtype: Any) -> str:
        return self.node("Cast", x, to=_element_type(dtype))

    def constant(self, data: Any, dtype: Any = np.int64) -> str:
        name, array = f"c{len(self._constants)}", np.asarray(data, dtype, order="C")
        if array.size <= _INLINE:
            self._constants.append(onnx.numpy_helper.from_array(array, name))
            return name
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=_element_type(array.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        self._constants.append(tensor)
        self.weights[name] = array
        return name


def _is_bias_of_convolution(value: Value, users: dict[Value, Any]) -> bool:
    if value.op != "add" or (conv := value.inputs[0]).op not in ("conv", "conv_transpose"):
        return False
    return len(users[conv]) == 1 and is_bias(value.inputs[1], conv)


def _element_type(dtype: Any) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _declare(name: str, port: Port, symbols: dict[Any, str]) -> Any:
    sizes = [port.sizes[axis] for axis in port.order]
    shape = [s if type(s) is int else symbols.setdefault(s, f"s{len(symbols)}") for s in sizes]
    return onnx.helper.make_tensor_value_info(
        name, _element_type(NUMPY_DTYPES[port.carrier]), shape
    )


def _constant(model: OnnxModel, value: Value) -> str:
    array = value.attrs["array"]
    if value.attrs.get("stored") is torch.bfloat16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return model.constant(array, NUMPY_TYPES[value.kind])


def _convolution(model: OnnxModel, value: Value, x: str, weight: str) -> str:
    attrs = value.attrs
    window = {
        "strides": attrs["stride"],
        "pads": attrs["padding"] + attrs.get("after", attrs["padding"]),
        "dilations": attrs["dilation"],
        "group": attrs["groups"],
        "kernel_shape": value.inputs[1].shape[2:],
    }
    if value.op == "conv":
        return model.node("Conv", x, weight, **window)
    return model.node("ConvTranspose", x, weight, output_padding=attrs["extra"], **window)


def _pool(model: OnnxModel, value: Value, x: str) -> str:
    attrs = value.attrs
    window = {
        "kernel_shape": attrs["kernel"],
        "strides": attrs["stride"],
        "pads": attrs["padding"] + attrs["after"],
    }
    if value.op == "max_pool":
        return model.node("MaxPool", x, dilations=attrs["dilation"], **window)
    return model.node("AveragePool", x, count_include_pad=int(attrs["count_padding"]), **window)


def _slice(model: OnnxModel, value: Value, x: str, start: str, stop: str) -> str:
    axis, step = (model.constant([value.attrs[key]]) for key in ("axis", "step"))
    return model.node("Slice", x, start, stop, axis, step)


def _scatter(model: OnnxModel, value: Value, *inputs: str) -> str:
    reduction = value.attrs["how"].replace("sum", "add")
    return model.node("ScatterElements", *inputs, axis=value.attrs["axis"], reduction=reduction)


def _normalize(model: OnnxModel, value: Value, x: str, *affine: str) -> str:
    first = value.attrs["axes"][0]
    if not affine:
        shape = model.node("Shape", x, start=first)
        affine = (model.node("Expand", model.constant(1, np.float32), shape),)
    op = "LayerNormalization" if value.op == "normalize" else "SimplifiedLayerNormalization"
    return model.node(op, x, *affine, axis=first, epsilon=float(value.attrs["eps"]))


def _attention(
    model: OnnxModel, value: Value, q: str, k: str, v: str, scale: str, *mask: str
) -> str:
    q, k = model.node("Mul", q, scale), model.node("Transpose", k, perm=[0, 1, 3, 2])
    scores = model.node("MatMul", q, k)
    scores = model.node("Add", scores, *mask) if mask else scores
    return model.node("MatMul", model.node("Softmax", scores, axis=-1), v)


#: Each cell's operator, where PyTorch has each of its gates, and its attributes.
_CELLS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", (0,), {"activations": ["Relu"]}),
}


def _recurrent(model: OnnxModel, value: Value, x: str, *others: str) -> str:
    (op, gates, attrs), width = _CELLS[value.attrs["cell"]], value.fixed_sizes[2] or 0
    rows = model.constant((np.array(gates)[:, None] * width + np.arange(width)).reshape(1, -1))
    w, r, *biases = (model.node("Gather", weight, rows) for weight in others[:4])
    given = x, w, r, model.node("Concat", *biases, axis=1), "", *others[4:]
    direction, has_cell = "reverse" if value.attrs["reverse"] else "forward", value.attrs["last"]
    last = model.node(
        op, *given, result=2 * has_cell, hidden_size=width, direction=direction, **attrs
    )
    output = model.node("Squeeze", f"{last}_0" if has_cell else last, model.constant([1]))
    return model.node("Concat", output, last, axis=0) if has_cell else output


def _largest(model: OnnxModel, value: Value, x: str) -> str:
    axis = value.attrs["axis"]
    is_distinct = "distinct" in value.attrs
    count = model.node("Shape", x) if is_distinct else model.constant([value.shape[axis]])
    return model.node("TopK", x, count, result=1, axis=axis)


def _floordiv(model: OnnxModel, value: Value, a: str, b: str) -> str:
    return model.node("Div", model.node("Sub", a, model.node("Mod", a, b)), b)


def _reduce(op: str, model: OnnxModel, value: Value, x: str) -> str:
    return model.node(op, x, model.constant(value.attrs["axes"]), keepdims=int(value.attrs["keep"]))


def _clip(model: OnnxModel, x: str, low: float, high: float) -> str:
    return model.node("Clip", x, *(model.constant(end, np.float32) for end in (low, high)))


def _plain(op: str, model: OnnxModel, value: Value, *inputs: str) -> str:
    axis = {"axis": value.attrs["axis"]} if "axis" in value.attrs else {}
    return model.node(op, *inputs, **axis)


_SAME_NAME = """add sub mul div mod pow abs sqrt exp log sin cos tan asin acos atan sinh cosh
    erf relu floor ceil round gelu and or not where reshape expand concat softmax"""
_PLAIN = {
    **{name: name.capitalize() for name in _SAME_NAME.split()},
    "maximum": "Max",
    "minimum": "Min",
    "hardswish": "HardSwish",
    "bit_and": "BitwiseAnd",
    "bit_or": "BitwiseOr",
    "bit_xor": "BitwiseXor",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "isnan": "IsNaN",
    "matmul": "MatMul",
    "take": "Gather",
    "gather": "GatherElements",
    "log_softmax": "LogSoftmax",
}
_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "prod": "ReduceProd",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
}
_EMITTERS: dict[str, Callable[..., str]] = {
    **{name: functools.partial(_plain, op) for name, op in _PLAIN.items()},
    **{name: functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    "constant": _constant,
    "quantize": integers.rounded,
    "dequantize": lambda m, v: m.constant(compute(v).numpy(), np.float32),
    "cast": lambda m, v, x: m.cast(x, NUMPY_TYPES[v.kind]),
    "floordiv": _floordiv,
    "leaky_relu": lambda m, v, x: m.node("LeakyRelu", x, alpha=v.attrs["slope"]),
    "gelu_tanh": lambda m, v, x: m.node("Gelu", x, approximate="tanh"),
    "tanh": lambda m, v, x: _clip(m, m.node("Tanh", x), -1, 1),  # It passes 1 between 8.2 and 9.
    "clamp": lambda m, v, x: _clip(m, x, v.attrs["low"], v.attrs["high"]),
    "dim": lambda m, v, x: m.node("Gather", m.node("Shape", x), m.constant(v.attrs["axis"])),
    "range": lambda m, v, size: m.node("Range", m.constant(0), size, m.constant(1)),
    "permute": lambda m, v, x: m.node("Transpose", x, perm=v.attrs["order"]),
    "slice": _slice,
    "pad": lambda m, v, x, before, after, fill: m.node(
        "Pad", x, m.node("Concat", before, after, axis=0), fill
    ),
    "scatter": _scatter,
    "largest": _largest,
    "cumsum": lambda m, v, x: m.node("CumSum", x, m.constant(v.attrs["axis"])),
    "normalize": _normalize,
    "rms_norm": _normalize,
    "conv": _convolution,
    "conv_transpose": _convolution,
    "max_pool": _pool,
    "avg_pool": _pool,
    "attention": _attention,
    "recurrent": _recurrent,
}
