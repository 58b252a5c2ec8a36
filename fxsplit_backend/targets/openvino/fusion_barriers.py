"""Keeps OpenVINO from the fusions that it gets wrong. Each is a pass in `BARRIERS`."""

import math
from collections.abc import Callable

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.passes import Pass
from fxsplit_backend.ir.passes.rewrites import merge_duplicates
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import FLOAT, Value, credit, elementwise, where

_Test = Callable[[Value], bool]

_REDUCTIONS = frozenset({"sum", "mean", "prod", "amax", "amin"})
#: Any other operation works element by element, or only arranges them, and can be fused.
_BORDERS = shapes.MOVING - {"reshape", "permute"} | {"dim", "scatter", "cumsum", "normalize"}
_BORDERS |= _REDUCTIONS | {"largest", "log_softmax", "softmax"}
_BORDERS |= {"matmul", "attention", "conv", "conv_transpose", "max_pool", "avg_pool"}


def _after_attention(program: Program) -> None:
    """The fused kernel misreads an operand with one value for each row when the head size is a
    multiple of its block, which differs by CPU. It can crash on a computed operand."""
    scores = _fused_onto(program, lambda value: value.op == "softmax", _is_fusible)

    def attends(value: Value) -> bool:
        written_out = value.op == "matmul" and not scores.isdisjoint(value.inputs)
        return written_out or value.op == "attention"

    def is_unsafe(value: Value) -> bool:
        operands = [x for x in value.inputs if x.op != "constant" or x.attrs["array"].size > 1]
        return _is_arithmetic(value) and (value.op == "where" or len(operands) > 1)

    fused = _fused_onto(program, attends, lambda v: _keeps_rank(v) and not is_unsafe(v))
    unsafe = {v for v in program.values() if not fused.isdisjoint(v.inputs) and is_unsafe(v)}
    program.rewrite(lambda value: _with_another_axis(value) if value in unsafe else None)


def _after_linear_layers(program: Program) -> None:
    """With four or more axes, a constant along the second is applied along the last."""

    def is_linear(value: Value) -> bool:
        return value.op == "matmul" and value.rank > 3 and value.inputs[1].rank == 2

    fused = _fused_onto(program, is_linear, _keeps_rank)
    _make_opaque(program, fused, lambda user: _has_operand_by_channel(user, fused))


def _after_reductions(program: Program) -> None:
    """From three axes, a constant along the second is misread, and so is any constant divisor."""
    fused: set[Value] = set()
    for value in program.values():
        # Fusion ends where the result is broadcast, as a mean is when it is subtracted.
        goes_on = any(x in fused and x.fixed_sizes == value.fixed_sizes for x in value.inputs)
        moves = value.op in ("reshape", "permute") and value.inputs[0] in fused
        if value.op in _REDUCTIONS or moves or (goes_on and _is_fusible(value)):
            fused.add(value)

    def is_unsafe(user: Value) -> bool:
        divides = user.op == "div" and user.inputs[0] in fused
        return divides or _has_operand_by_channel(user, fused)

    _make_opaque(program, fused, is_unsafe)


def _after_max_pooling(program: Program) -> None:
    """An activation is moved ahead of the pooling, even one such as GELU that changes the order."""
    pooled = {value for value in program.values() if value.op == "max_pool"}
    _make_opaque(program, pooled, lambda user: user.op not in ("conv", "where", "lt", "dim"))


def _before_convolutions(program: Program) -> None:
    """A permutation of the channels is moved into the weights, where it needs to be inverted."""

    def permutes(value: Value) -> bool:
        return value.op == "take" and value.fixed_sizes == value.inputs[0].fixed_sizes

    permuted = _fused_onto(program, permutes, lambda v: _is_fusible(v) or v.op == "pad")
    _make_opaque(program, permuted, lambda user: user.op == "conv")


def _between_transpositions(program: Program) -> None:
    """Once what is between two has been moved away, they are merged wrongly with the changes of
    layout around a convolution."""
    if any(value.op in ("conv", "conv_transpose") for value in program.values()):
        moved = _fused_onto(program, lambda value: value.op == "permute", _keeps_rank)
        _make_opaque(program, moved, lambda user: user.op == "permute")


BARRIERS: dict[str, Pass] = {
    "barriers_after_attention": _after_attention,
    "barriers_after_linear_layers": _after_linear_layers,
    "barriers_after_reductions": _after_reductions,
    "barriers_after_max_pooling": _after_max_pooling,
    "barriers_before_convolutions": _before_convolutions,
    "barriers_between_transpositions": _between_transpositions,
    "merge_barriers": merge_duplicates,
}


def _is_fusible(value: Value) -> bool:
    return value.op not in _BORDERS


def _is_arithmetic(value: Value) -> bool:
    return _is_fusible(value) and value.op not in shapes.MOVING


def _keeps_rank(value: Value) -> bool:
    return _is_fusible(value) and (value.op != "reshape" or value.rank == value.inputs[0].rank)


def _has_operand_by_channel(value: Value, fused: set[Value]) -> bool:
    padded = ((1,) * (value.rank - x.rank) + x.shape for x in value.inputs if x not in fused)
    varying = ([axis for axis, size in enumerate(shape) if size != 1] for shape in padded)
    return _is_arithmetic(value) and [1] in varying


def _fused_onto(program: Program, is_head: _Test, goes_on: _Test) -> set[Value]:
    """The heads, and what is computed from them by operations that `goes_on` accepts."""
    found: set[Value] = set()
    for value in program.values():
        if is_head(value) or (not found.isdisjoint(value.inputs) and goes_on(value)):
            found.add(value)
    return found


def _make_opaque(program: Program, sources: set[Value], is_unsafe: _Test) -> None:
    for user in program.values():
        if not sources.isdisjoint(user.inputs) and is_unsafe(user):
            user.inputs = tuple(_opaque(x) if x in sources else x for x in user.inputs)


def _opaque(x: Value) -> Value:
    """`x` itself, by a step that OpenVINO can neither remove nor move anything across."""
    same = where(elementwise("isnan", x), math.nan, x) if x.kind is FLOAT else x
    credit(same, x.origins)
    return same


def _with_another_axis(value: Value) -> Value:
    """Nothing is fused onto attention across a change of rank."""
    inputs = [shapes.unsqueeze(x, -2) if x.rank > 1 else x for x in value.inputs]
    shape = [*value.shape[:-1], 1, value.shape[-1]]
    return shapes.reshape(Value(value.op, inputs, value.kind, shape, **value.attrs), value.shape)
