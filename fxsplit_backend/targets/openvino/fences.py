"""Keeps OpenVINO from the fusions that it gets wrong. Each is a function in `_FENCES`."""

import math
from collections.abc import Callable

from fxsplit_backend.targets.ir import shapes
from fxsplit_backend.targets.ir.program import Program
from fxsplit_backend.targets.ir.value import FLOAT, Value, elementwise, where

#: Any other operation works element by element, or only arranges them, and can be fused.
_BORDERS = shapes.MOVING - {"reshape", "permute"} | {"dim", "scatter", "cumsum", "normalize"}
_BORDERS |= {"sum", "mean", "prod", "amax", "amin", "largest", "log_softmax", "softmax"}
_BORDERS |= {"matmul", "attention", "conv", "conv_transpose", "max_pool", "avg_pool"}


def place_fences(program: Program) -> None:
    for fence in _FENCES:
        fence(program)


def _after_attention(program: Program) -> None:
    """The fused kernel misreads an operand with one value for each row when the head size is a
    multiple of its block, which differs by CPU, and it can crash on a `where`."""
    scores: set[Value] = set()
    for value in program.values():
        if value.op == "softmax" or not (value.op in _BORDERS or scores.isdisjoint(value.inputs)):
            scores.add(value)

    def attends(value: Value) -> bool:
        written_out = value.op == "matmul" and not scores.isdisjoint(value.inputs)
        return written_out or value.op == "attention"

    def is_unsafe(value: Value) -> bool:
        operands = sum(any(size != 1 for size in x.shape) for x in value.inputs)
        return value.op == "where" or operands > 1

    unsafe = _first_unsafe(program, attends, is_unsafe)
    program.rewrite(lambda value: _with_another_axis(value) if value in unsafe else None)


def _after_linear_layers(program: Program) -> None:
    """With four or more axes, a constant along the second is applied along the last."""

    def is_linear(value: Value) -> bool:
        return value.op == "matmul" and value.rank > 3 and value.inputs[1].rank == 2

    def is_unsafe(value: Value) -> bool:
        padded = ((1,) * (value.rank - x.rank) + x.shape for x in value.inputs)
        varying = ([axis for axis, size in enumerate(shape) if size != 1] for shape in padded)
        return [1] in varying

    for value in _first_unsafe(program, is_linear, is_unsafe):
        value.inputs = tuple(x if x.op == "constant" else _opaque(x) for x in value.inputs)


def _after_max_pooling(program: Program) -> None:
    """An activation is moved ahead of the pooling, even one such as GELU that changes the order."""
    users = program.users()

    def replacement(value: Value) -> Value | None:
        if value.op != "max_pool":
            return None
        safe = ("conv", "where", "lt", "dim")
        return None if all(u is None or u.op in safe for u in users[value]) else _opaque(value)

    program.rewrite(replacement)


_FENCES = (_after_attention, _after_linear_layers, _after_max_pooling)


def _first_unsafe(
    program: Program, is_head: Callable[[Value], bool], is_unsafe: Callable[[Value], bool]
) -> set[Value]:
    """On each path of operations that could be fused onto a head, the first that must not be."""
    fused: set[Value] = set()
    unsafe: set[Value] = set()
    for value in program.values():
        parted = value.op == "reshape" and value.rank != value.inputs[0].rank
        if is_head(value):
            fused.add(value)
        elif not (value.op in _BORDERS or parted or fused.isdisjoint(value.inputs)):
            (unsafe if value.op not in shapes.MOVING and is_unsafe(value) else fused).add(value)
    return unsafe


def _with_another_axis(value: Value) -> Value:
    """Nothing is fused across a change of rank."""
    inputs = [shapes.unsqueeze(x, -2) if x.rank > 1 else x for x in value.inputs]
    shape = [*value.shape[:-1], 1, value.shape[-1]]
    return shapes.reshape(Value(value.op, inputs, value.kind, shape, **value.attrs), value.shape)


def _opaque(x: Value) -> Value:
    """`x` itself, by a step that OpenVINO can neither remove nor move anything across."""
    return where(elementwise("isnan", x), math.nan, x) if x.kind is FLOAT else x
