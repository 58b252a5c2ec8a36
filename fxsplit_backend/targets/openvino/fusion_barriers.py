"""Lets OpenVINO make the fusions that are listed here, and keeps it from the others.

Its passes cannot be turned off, and they match loosely. But nearly every pattern needs a constant
or a reduction in it. So a constant is hidden unless it stands in a listed place, and what follows a
layer or a reduction, unless it is listed, sees that result multiplied by a hidden 1. The engine
computes a hidden constant once, and the product joins the elementwise kernel that runs anyway.
"""

import math
from collections.abc import Callable

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.passes import Pass
from fxsplit_backend.ir.passes.convolutions import is_bias
from fxsplit_backend.ir.passes.rewrites import merge_duplicates
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.schema import ELEMENTWISE
from fxsplit_backend.ir.value import (
    BOOL,
    FLOAT,
    INT,
    Value,
    constant,
    credit,
    elementwise,
    where,
)

#: Whether an operation, which is given a layer's result so far, is this step of the layer.
_Step = Callable[[Value, Value], bool]


def _channel_bias(value: Value, x: Value) -> bool:
    return value.op == "add" and is_bias(_other(value, x), x)


def _row_bias(value: Value, x: Value) -> bool:
    bias = _other(value, x)
    return value.op == "add" and bias.op == "constant" and bias.shape == x.shape[-1:]


def _residual(value: Value, x: Value) -> bool:
    other = _other(value, x)
    return value.op == "add" and other.op != "constant" and other.shape == x.shape


def _activation(value: Value, x: Value) -> bool:
    return value.op in _ACTIVATIONS


_ACTIVATIONS = {"relu", "leaky_relu", "clamp", "gelu", "gelu_tanh", "silu", "hardswish"}
_ACTIVATIONS |= {"sigmoid", "tanh"}
#: The layers that take in what follows them, and the steps that each may take in, in their order.
_LAYERS: dict[str, tuple[_Step, ...]] = {
    "conv": (_channel_bias, _activation, _residual, _activation),
    "conv_transpose": (_channel_bias, _activation),
    "matmul": (_row_bias, _activation),
    **dict.fromkeys(("normalize", "rms_norm", "max_pool", "avg_pool"), ()),
}
#: The inputs that may be plain constants, besides those of the steps above.
_WEIGHTS = {
    **dict.fromkeys(("conv", "conv_transpose"), (1,)),
    **dict.fromkeys(("normalize", "rms_norm", "quantize"), (1, 2)),
    "matmul": (0, 1),
    "attention": (3, 4),
    "recurrent": (1, 2, 3, 4),
    "take": (0,),
    "dequantize": (0, 1, 2),
}
_REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")


def is_step_of_a_product(value: Value, x: Value) -> bool:
    return any(step(value, x) for step in _LAYERS["matmul"])


def _allow_listed_fusions(program: Program) -> None:
    #: For a layer's result, also once it has been moved about: the steps that may still follow.
    steps: dict[Value, tuple[_Step, ...]] = {}
    convolved: set[Value] = set()
    sizes: set[Value] = set()
    for value in program.values():
        if value.op == "dim" or (value.op != "input" and sizes.issuperset(value.inputs)):
            sizes.add(value)
        layers = [x for x in value.inputs if x in steps]
        listed = [(x, i) for x in layers for i, step in enumerate(steps[x]) if step(value, x)]
        if value.op in _LAYERS or (layers and value.op in shapes.MOVING):
            steps[value] = _LAYERS.get(value.op, ())
        elif listed:
            steps[value] = steps[listed[0][0]][listed[0][1] + 1 :]
            layers = []
        if value.op == "conv" or (listed and listed[0][0] in convolved):
            convolved.add(value)
        if not listed:
            # OpenVINO works out shapes from sums and products of sizes, so it has to see those.
            value.inputs = _with_hidden_constants(value, ints=value not in sizes)
        # Of the operations on two tensors, only a convolution takes any in: a sum, which a
        # difference is turned into. It writes over the other term, even if that is smaller.
        is_sum = value.op in ("add", "sub") and convolved & {*layers}
        takes_one = len(set(value.inputs)) == 1 or is_sum
        exposed = layers if value.op in ELEMENTWISE and takes_one else []
        exposed += [x for x in value.inputs if _starts_a_pattern(x, value)]
        value.inputs = tuple(_times_one(x) if x in exposed else x for x in value.inputs)


def _starts_a_pattern(x: Value, user: Value) -> bool:
    """Norms and softmax are found by their reductions. SiLU needs no constant, and nor does a
    grouped convolution, for which convolutions of slices are taken, joined on whichever axis."""
    if x.op == "conv":
        return user.op == "concat" and x.inputs[0].op == "slice"
    if x.op in ("amax", "amin") and user.op == "concat":  # As a quantized engine's gauges are.
        return False
    return user.op == "mul" if x.op == "sigmoid" else x.op in _REDUCTIONS and user.op != "dim"


def _other(value: Value, x: Value) -> Value:
    return value.inputs[-1] if value.inputs[0] is x else value.inputs[0]


def _with_hidden_constants(value: Value, *, ints: bool) -> tuple[Value, ...]:
    kinds = (FLOAT, INT) if ints and value.op in ("add", "sub", "mul") else (FLOAT,)
    rank = value.rank if value.op in ELEMENTWISE else 0
    return tuple(
        _hidden(x, rank)
        if x.op == "constant" and x.kind in kinds and position not in _WEIGHTS.get(value.op, ())
        else x
        for position, x in enumerate(value.inputs)
    )


def _hidden(x: Value, rank: int) -> Value:
    """With fewer axes than its user, it would hold that kernel to one layout."""
    x = shapes.reshape(x, (1,) * (rank - x.rank) + x.shape)
    return Value("hidden", [x], x.kind, x.shape)


def _times_one(x: Value) -> Value:
    if x.kind is BOOL:
        return x
    same = x * _hidden(constant(1, x.kind), x.rank)
    credit(same, x.origins)
    return same


def _around_attention(program: Program) -> None:
    """One kernel takes in all that keeps the rank, from the first product to past the second. It
    misreads some operands and crashes on others, so it gets our `attention` and nothing else."""
    weights = _reached(program, lambda value: value.op == "softmax", _keeps_rank)
    axes = {v: -3 for v in program.values() if v.op == "matmul" and weights & {*v.inputs}}
    # Where there is one query, OpenVINO takes the added axis out again, and fuses all the same.
    fused = {value for value in axes if value.fixed_sizes[-2] == 1}
    attended = _reached(program, lambda v: v.op == "attention" or v in fused, _moves_in_rank)
    axes |= {v: -2 for v in program.values() if v.op in ELEMENTWISE and attended & {*v.inputs}}
    program.rewrite(lambda value: _with_another_axis(value, axes[value]) if value in axes else None)


def _around_square_attention(program: Program) -> None:
    """The kernel writes its result over queries of the same shape. With as many heads as queries
    it does that even if it has taken in a transposition of only one of the two. It may
    take in attention that is written out too, in spite of the added axis."""
    weights = _reached(program, lambda value: value.op == "softmax", _keeps_rank)

    def held(value: Value) -> Value | None:
        is_product = value.op == "matmul" and bool(weights)
        if (value.op != "attention" and not is_product) or value.rank != 4:
            return None
        _, heads, queries, _ = value.fixed_sizes
        if heads != queries or heads in (None, 1):
            return None
        is_last = value.op == "attention" or value.inputs[0] in weights
        if value.op == "attention" or not is_last:
            value.inputs = (_held(value.inputs[0]), *value.inputs[1:])
        return _held(value) if is_last else None

    program.rewrite(held)


def _before_convolutions(program: Program) -> None:
    """A permutation of the channels is moved into the weights, where it needs to be inverted."""

    def permutes(value: Value) -> bool:
        return value.op == "take" and value.fixed_sizes == value.inputs[0].fixed_sizes

    passed = ELEMENTWISE | {"reshape", "permute", "pad"}
    _hold_in_place(program, _reached(program, permutes, lambda v: v.op in passed), "conv")


def _between_transpositions(program: Program) -> None:
    """Once what is between two has been moved away, they are merged wrongly with the changes of
    layout around a convolution."""
    if any(value.op in ("conv", "conv_transpose") for value in program.values()):
        moved = _reached(program, lambda value: value.op == "permute", _keeps_rank)
        _hold_in_place(program, moved, "permute")


BARRIERS: dict[str, Pass] = {
    "barriers_before_convolutions": _before_convolutions,
    "barriers_between_transpositions": _between_transpositions,
    "barriers_around_square_attention": _around_square_attention,
    "barriers_around_attention": _around_attention,
    "allow_listed_fusions": _allow_listed_fusions,
    "merge_barriers": merge_duplicates,
}


def _moves_in_rank(value: Value) -> bool:
    return value.op in ("reshape", "permute") and value.rank == value.inputs[0].rank


def _keeps_rank(value: Value) -> bool:
    return value.op in ELEMENTWISE or _moves_in_rank(value)


def _reached(
    program: Program, is_start: Callable[[Value], bool], goes_on: Callable[[Value], bool]
) -> set[Value]:
    """The starts, and what is computed from them by operations that `goes_on` accepts."""
    found: set[Value] = set()
    for value in program.values():
        if is_start(value) or (not found.isdisjoint(value.inputs) and goes_on(value)):
            found.add(value)
    return found


def _hold_in_place(program: Program, sources: set[Value], op: str) -> None:
    for user in program.values():
        if user.op == op and (x := user.inputs[0]) in sources and x.kind is FLOAT:
            user.inputs = (_held(x), *user.inputs[1:])


def _held(x: Value) -> Value:
    """The same, by a step that OpenVINO can move no change of layout across."""
    same = where(elementwise("isnan", x), math.nan, x)
    credit(same, x.origins)
    return same


def _with_another_axis(value: Value, axis: int) -> Value:
    inputs = [shapes.unsqueeze(x, axis) if x.rank >= -axis else x for x in value.inputs]
    shape = shapes.unsqueeze(value, axis).shape
    return shapes.reshape(Value(value.op, inputs, value.kind, shape, **value.attrs), value.shape)
