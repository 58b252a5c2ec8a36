"""Every operation of the IR: the kinds that it takes and gives, its attributes and its shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxsplit_backend.ir.value import BOOL, FLOAT, INT, Kind, Value

Kinds = tuple[Kind, ...]
#: None stands for a size that changes from call to call, or that depends on an input's values.
Sizes = Sequence[int | None]

_B, _I, _F = (BOOL,), (INT,), (FLOAT,)
_NUMBER, _ANY = (INT, FLOAT), (BOOL, INT, FLOAT)
#: An input of the result's kind.
SAME: Kinds = ()


@dataclass(frozen=True)
class Schema:
    """`shape` gives a result's sizes from its inputs and attributes, or raises ValueError.

    The last `optional_inputs` may be left out, and with `variadic` the last input may repeat. An
    operation that is not `final` must be gone once the guards are placed, so no emitter sees it.
    """

    inputs: tuple[Kinds, ...]
    result: Kinds
    shape: Callable[[Value], Sizes]
    attrs: tuple[str, ...] = ()
    optional_attrs: tuple[str, ...] = ()
    optional_inputs: int = 0
    variadic: bool = False
    final: bool = True


def agree(a: Sizes, b: Sizes) -> bool:
    return len(a) == len(b) and all(None in (x, y) or x == y for x, y in zip(a, b, strict=True))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _first(value: Value) -> list[int | None]:
    return list(value.inputs[0].fixed_sizes)


def _axis(value: Value) -> int:
    axis: int = value.attrs["axis"]
    _require(0 <= axis < value.inputs[0].rank, f"its input has no axis {axis}")
    return axis


def _declared(value: Value) -> Sizes:
    return value.fixed_sizes


def _broadcast(*shapes: Sizes) -> list[int | None]:
    sizes: list[int | None] = []
    for place in range(max(map(len, shapes)), 0, -1):
        column = {shape[-place] for shape in shapes if len(shape) >= place} - {1}
        _require(len(column - {None}) <= 1, "its inputs do not broadcast")
        sizes.append(next(iter(column - {None} or column or {1})))
    return sizes


def _elementwise(value: Value) -> Sizes:
    return _broadcast(*(source.fixed_sizes for source in value.inputs))


def _along_axis(value: Value) -> Sizes:
    _axis(value)
    return _first(value)


def _resized_along_axis(value: Value) -> Sizes:
    return [None if axis == _axis(value) else size for axis, size in enumerate(_first(value))]


def _one_for_each(value: Value) -> Sizes:
    """The second input has an element for each of the result's axes."""
    pattern = value.inputs[1].fixed_sizes
    _require(len(pattern) == 1 and pattern[0] is not None, "its pattern is not a fixed vector")
    return [None] * (pattern[0] or 0)


def _permuted(value: Value) -> Sizes:
    sizes, order = _first(value), value.attrs["order"]
    _require(sorted(order) == list(range(len(sizes))), f"{order} does not permute its input")
    return [sizes[axis] for axis in order]


def _joined(value: Value) -> Sizes:
    axis, sizes = _axis(value), _resized_along_axis(value)
    parts = [part.fixed_sizes for part in value.inputs]
    _require(all(agree(part, sizes) for part in parts), "its inputs differ on another axis")
    lengths = [length for part in parts if (length := part[axis]) is not None]
    return [*sizes[:axis], sum(lengths) if len(lengths) == len(parts) else None, *sizes[axis + 1 :]]


def _taken(value: Value) -> Sizes:
    axis, sizes = _axis(value), _first(value)
    return [*sizes[:axis], *value.inputs[1].fixed_sizes, *sizes[axis + 1 :]]


def _gathered(value: Value) -> Sizes:
    index = value.inputs[1].fixed_sizes
    _require(agree(index, _resized_along_axis(value)), "its index differs on another axis")
    return index


def _reduced(value: Value) -> Sizes:
    sizes, axes, keep = _first(value), value.attrs["axes"], value.attrs["keep"]
    _require(set(axes) <= set(range(len(sizes))), f"its input lacks one of the axes {axes}")
    return [1 if i in axes else size for i, size in enumerate(sizes) if keep or i not in axes]


def _product(value: Value) -> Sizes:
    a, b = (source.fixed_sizes for source in value.inputs)
    _require(min(len(a), len(b)) >= 2 and agree(a[-1:], b[-2:-1]), "its inputs do not multiply")
    return [*_broadcast(a[:-2], b[:-2]), a[-2], b[-1]]


def _windowed(value: Value) -> Sizes:
    batch, channels, *image = _first(value)
    _require(len(value.attrs["stride"]) == len(image), "its window has another number of axes")
    return [batch, channels if value.op.endswith("pool") else None, *[None] * len(image)]


def _attended(value: Value) -> Sizes:
    q, k, v = (source.fixed_sizes for source in value.inputs[:3])
    _require(len(q) == len(k) == len(v) == 4, "it takes [batch, head, position, feature]")
    _require(agree((q[3], k[2]), (k[3], v[2])), "its query, key and value do not fit")
    return [*q[:3], v[3]]


def _each(names: str, schema: Schema) -> dict[str, Schema]:
    return dict.fromkeys(names.split(), schema)


_AXIS, _AXES = ("axis",), ("axes", "keep")
_CONVOLUTION = ("stride", "padding", "dilation", "groups")
_POOL = ("kernel", "stride", "padding", "after", "dilation")

#: Any float operation may also have "precision", which allows an engine to compute it so.
SCHEMAS: dict[str, Schema] = {
    # Sources. `stored` is the dtype of a constant whose array is not float32.
    "input": Schema((), _ANY, _declared, ("position",)),
    "constant": Schema((), _ANY, lambda v: v.attrs["array"].shape, ("array",), ("stored",)),
    # A weight that the engine reads in place: an `array`, or a `weight` and how to `pack` it.
    "shared": Schema((), _F, _declared, (), ("array", "stored", "weight", "pack")),
    # A constant, in a form that the engine's optimizer cannot read.
    "hidden": Schema((SAME,), _NUMBER, _first),
    "range": Schema((_I,), _I, lambda v: [None]),
    "dim": Schema((_ANY,), _I, lambda v: _along_axis(v)[:0], _AXIS),
    # Elementwise, with broadcasting.
    **_each(
        "sqrt exp log sin cos tan asin acos atan sinh cosh tanh erf floor ceil round "
        "sigmoid relu hardswish gelu gelu_tanh",
        Schema((_F,), _F, _elementwise),
    ),
    **_each("div pow", Schema((_F, _F), _F, _elementwise)),
    **_each("add sub mul maximum minimum", Schema((SAME, SAME), _NUMBER, _elementwise)),
    **_each("floordiv mod bit_and bit_or bit_xor", Schema((_I, _I), _I, _elementwise)),
    **_each("eq lt le", Schema((_NUMBER, _NUMBER), _B, _elementwise)),
    **_each("and or", Schema((_B, _B), _B, _elementwise)),
    "not": Schema((_B,), _B, _elementwise),
    "abs": Schema((SAME,), _NUMBER, _elementwise),
    "isnan": Schema((_F,), _B, _elementwise),
    "silu": Schema((_F,), _F, _elementwise, (), ("slope",)),
    "leaky_relu": Schema((_F,), _F, _elementwise, ("slope",)),
    "clamp": Schema((_F,), _F, _elementwise, ("low", "high")),
    "where": Schema((_B, SAME, SAME), _NUMBER, _elementwise),
    "cast": Schema((_ANY,), _NUMBER, _elementwise),
    # Moving and picking elements. The inputs after the first are sizes or indices.
    **_each("reshape expand", Schema((SAME, _I), _ANY, _one_for_each)),
    "pad": Schema((SAME, _I, _I, SAME), _ANY, _one_for_each),
    "permute": Schema((SAME,), _ANY, _permuted, ("order",)),
    "slice": Schema((SAME, _I, _I), _ANY, _resized_along_axis, ("axis", "step")),
    "concat": Schema((SAME,), _ANY, _joined, _AXIS, variadic=True),
    "take": Schema((SAME, _I), _ANY, _taken, _AXIS),
    "gather": Schema((SAME, _I), _ANY, _gathered, _AXIS),
    "scatter": Schema((SAME, _I, SAME), _ANY, _along_axis, ("axis", "how")),
    # Along axes. `largest` gives the positions of the largest elements, by a stable sort.
    # With `distinct`, no two are equal and it gives all. A `rough` one need not be accurate.
    "sum": Schema((SAME,), _NUMBER, _reduced, _AXES, ("rough",)),
    **_each("amax amin", Schema((SAME,), _NUMBER, _reduced, _AXES)),
    "mean": Schema((_F,), _F, _reduced, _AXES, ("rough",)),
    "prod": Schema((_F,), _F, _reduced, _AXES),
    **_each("softmax log_softmax", Schema((_F,), _F, _along_axis, _AXIS)),
    "cumsum": Schema((SAME,), _NUMBER, _along_axis, _AXIS),
    "largest": Schema((_NUMBER,), _I, _resized_along_axis, _AXIS, ("distinct",)),
    # Layers. `padding` is on both sides, unless there is an `after`.
    # With a `group`, each run of so many elements of the first input is rounded to bytes.
    "matmul": Schema((_F, _F), _F, _product, (), ("group",)),
    "conv": Schema((_F, _F), _F, _windowed, (*_CONVOLUTION, "after")),
    "conv_transpose": Schema((_F, _F), _F, _windowed, (*_CONVOLUTION, "extra")),
    "max_pool": Schema((_F,), _F, _windowed, _POOL),
    "avg_pool": Schema((_F,), _F, _windowed, (*_POOL, "count_padding")),
    # The nearest of 256 values that are `step` apart, with 0 at place `zero`, to the input times a
    # factor plus a shift.
    "quantize": Schema((_F, _F, _F), _F, _first, ("step", "zero"), optional_inputs=2),
    # (codes - zero) * scale, from the constants codes, scale and zero. An element of the last two
    # serves a block of codes, which is all or one of each axis but the first.
    "dequantize": Schema((_F, _F, _F), _F, _first, ("bits",), optional_inputs=1),
    # Input, weight and bias.
    "normalize": Schema((_F, _F, _F), _F, _first, ("axes", "eps"), optional_inputs=2),
    "rms_norm": Schema((_F, _F), _F, _first, ("axes", "eps"), optional_inputs=1),
    # Query, key, value, scale and a mask to add.
    "attention": Schema((_F,) * 5, _F, _attended, optional_inputs=1),
    # One direction of a layer: [step, batch, feature], PyTorch's two weights and biases, and the
    # first states. It gives each step's output and, with `last`, an LSTM's last cell as one more.
    "recurrent": Schema((_F,) * 7, _F, _declared, ("cell", "reverse", "last"), optional_inputs=1),
    # The first input, in a call where it lies between the other two, or where the second is true.
    "within": Schema((_I, _I, _I), _I, _first, ("reason",), final=False),
    "only_if": Schema((SAME, _B), _ANY, _first, ("reason",), final=False),
    # A tensor with no elements, and a result of an operator that no engine gives.
    "empty": Schema((), _ANY, _declared),
    "unavailable": Schema((), _I, _declared, ("reason",), final=False),
}

ELEMENTWISE = frozenset(op for op, schema in SCHEMAS.items() if schema.shape is _elementwise)
