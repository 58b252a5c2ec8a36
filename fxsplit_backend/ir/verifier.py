"""Holds a program to the schemas of its operations."""

from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.schema import SAME, SCHEMAS, agree
from fxsplit_backend.ir.value import FLOAT, Value


class InvalidProgram(Exception):
    """A fault of fxsplit's own, in a rule or a pass."""


def verify(stage: str, program: Program) -> None:
    """Raises InvalidProgram, which names `stage` as what made the program."""
    for value in program.values():
        if problem := _problem(value, program):
            inputs = ", ".join(map(repr, value.inputs))
            raise InvalidProgram(f"after {stage}, {value!r} of ({inputs}) is invalid: {problem}")
    if program.guarded and program.assertions:
        raise InvalidProgram(f"after {stage}, an assertion is left that no guard computes")
    # A node that is translated alone has results and no ports.
    for result, port in zip(program.results, program.result_ports, strict=False):
        sizes = [None if size == -1 else size for size in port.engine_shape]
        if not agree(result.fixed_sizes, sizes):
            raise InvalidProgram(f"after {stage}, the result {result!r} should have sizes {sizes}")


def _problem(value: Value, program: Program) -> str | None:
    schema = SCHEMAS.get(value.op)
    if schema is None:
        return "there is no such operation"
    if program.guarded and not schema.final:
        return "it should have gone when the guards were placed"
    if value.kind not in schema.result:
        return f"it cannot give {value.kind.name}"

    count = len(value.inputs)
    expected = schema.inputs + schema.inputs[-1:] * (count - 1 if schema.variadic else 0)
    if not len(expected) - schema.optional_inputs <= count <= len(expected):
        return f"it cannot take {count} input(s)"
    for position, (source, kinds) in enumerate(zip(value.inputs, expected, strict=False)):
        if source.kind not in ((value.kind,) if kinds is SAME else kinds):
            return f"its input {position} cannot be {source.kind.name}"

    allowed = {*schema.attrs, *schema.optional_attrs, *(["precision"] * (value.kind is FLOAT))}
    if wrong := (set(schema.attrs) - value.attrs.keys()) | (value.attrs.keys() - allowed):
        return f"the attributes {sorted(wrong)} are missing or unknown"
    try:
        sizes = schema.shape(value)
    except ValueError as error:
        return str(error)
    return None if agree(value.fixed_sizes, sizes) else f"it should have sizes {tuple(sizes)}"
