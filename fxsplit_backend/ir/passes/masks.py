"""Keeps a mask as small as its information. transformers gives every query a copy of one row."""

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.schema import ELEMENTWISE
from fxsplit_backend.ir.value import BOOL, Value, broadcast, constant, number_of


def narrow_masks(program: Program) -> None:
    """From a comparison that is true of all positions on, repeats are made as late as can be."""
    #: The values that are only another one, repeated.
    small: dict[Value, Value] = {}

    def replacement(value: Value) -> Value | None:
        if _is_always_true(value):
            new = constant(True)
        elif not any(x in small for x in value.inputs):
            return None
        elif value.op == "attention" and value.inputs[4:] and value.inputs[4] in small:
            value.inputs = (*value.inputs[:4], small[value.inputs[4]])
            return None
        elif (found := _on_less(value, [small.get(x, x) for x in value.inputs])) is None:
            return None
        else:
            new = found
        new = shapes.reshape(new, (1,) * (value.rank - new.rank) + new.shape)
        if new.shape == value.shape:
            return new
        small[repeated := shapes.expand(new, value.shape)] = new
        return repeated

    program.rewrite(replacement)


def _is_always_true(value: Value) -> bool:
    """As `arange(n) >= 0` is."""
    if value.op != "le" or number_of(value.inputs[0]) != 0:
        return False
    x = value.inputs[1]
    while x.op == "reshape" or (x.op == "add" and number_of(x.inputs[1]) == 0):
        x = x.inputs[0]
    return x.op == "range"


def _on_less(value: Value, inputs: list[Value]) -> Value | None:
    if value.op == "and" and (others := [x for x in inputs if number_of(x) != 1])[1:] == []:
        return others[0] if others else constant(True, BOOL)
    if value.op in ELEMENTWISE:
        shape = broadcast(*(x.shape for x in inputs))
        return Value(value.op, inputs, value.kind, shape, **value.attrs)
    if value.op in ("amax", "amin"):
        return shapes.reduce(value.op, inputs[0], value.attrs["axes"], value.attrs["keep"])
    return inputs[0] if value.op == "expand" else None
