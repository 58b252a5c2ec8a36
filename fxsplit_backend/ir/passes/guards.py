"""Places the checks that leave a call to the host: an index out of range, an integer too large.

A check is dropped where the ranges prove it, made on entry where it is about an argument, and
otherwise computed by the engine into one extra result.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.passes.bounds import Bounds, bounds_of
from fxsplit_backend.ir.program import EntryCheck, Program
from fxsplit_backend.ir.value import (
    FLOAT,
    INT,
    Unsupported,
    Value,
    array_of,
    cast,
    constant,
    credit,
    elementwise,
)


def place_guards(program: Program, int_bits: int) -> None:
    """The engine's integer arithmetic is exact for magnitudes below `2 ** int_bits`."""
    guards = _Guards(program, int_bits)
    program.rewrite(guards.visit)
    program.assertions, program.guarded = [], True
    program.add_flags(guards.flags)


class _Guards:
    def __init__(self, program: Program, int_bits: int) -> None:
        self._program = program
        self._limit = 2**int_bits - 1
        self._too_large = f"an integer reaches 2^{int_bits}, from where the engine is inexact"
        self._data = _data_values(program)
        self._bounds: dict[Value, Bounds] = {}
        self._columns = _ranges_of_columns(program, self._limit)
        self.flags: list[tuple[Value, str]] = []

    def visit(self, value: Value) -> Value:
        low, high = bounds_of(value, self._bounds)
        if value.op == "input" and value.kind is INT:
            port = self._program.arguments[value.attrs["position"]]
            assert port is not None
            low, high = torch.iinfo(port.dtype).min, torch.iinfo(port.dtype).max
        if value.op == "only_if":
            self._flag(value.inputs[1], value.attrs["reason"], value)
            return value.inputs[0]
        if value.op == "within":
            value = self._within(value, *value.inputs)
            if value in self._bounds:
                return value
        elif value.op == "floordiv" and min(self._bounds[x][0] for x in value.inputs) < 0:
            value = _rounded_down(value, *value.inputs)
        elif value.kind is INT and value in self._data and max(-low, high) > self._limit:
            # Sizes get a quarter of the room, so that sums of a few need no guard.
            limit = self._limit // 4 if value.op == "dim" else self._limit
            self._hold_to(value, limit)
            low, high = max(low, -limit), min(high, limit)
        self._bounds[value] = low, high
        return value

    def _within(self, value: Value, x: Value, low: Value, high: Value) -> Value:
        least, most = self._bounds[low][1], min(self._bounds[high][0], self._limit)
        if least <= self._bounds[x][0] and self._bounds[x][1] <= most:
            return x
        source = x
        while source.op in ("reshape", "permute"):
            source = source.inputs[0]
        reason = value.attrs["reason"]
        if source.op == "input" and array_of(low) is not None and array_of(high) is not None:
            self._check_on_entry(source, max(least, -self._limit), most, reason)
            return x
        if (columns := self._columns.get(value)) is not None:
            whole, place = x.inputs
            if columns.safe is None:
                low, high = (
                    shapes.along(constant(e), x.attrs["axis"], whole.rank) for e in columns.ends
                )
                columns.safe = self._clamped(whole, low, high, value)
            return shapes.take(columns.safe, place, x.attrs["axis"])
        if array_of(low) is not None:
            low = cast(max(least, -self._limit), INT)
        if array_of(high) is not None:
            high = cast(most, INT)
        return self._clamped(x, low, high, value)

    def _clamped(self, x: Value, low: Value, high: Value, guard: Value) -> Value:
        """The engine runs on whatever the flag says, so it must not see a bad index."""
        safe = elementwise("minimum", elementwise("maximum", x, low), high)
        self._flag(elementwise("eq", safe, x), guard.attrs["reason"], guard)
        return safe

    def _hold_to(self, value: Value, limit: int) -> None:
        if value.op == "constant":
            raise Unsupported(self._too_large)
        if value.op == "input":
            self._check_on_entry(value, -limit, limit, self._too_large)
        elif value.op == "dim" and value.inputs[0].op == "input":
            reason = f"a size that the model computes with is beyond {limit}"
            self._check_on_entry(value.inputs[0], 0, limit, reason, value.attrs["axis"])
        else:
            self._flag(elementwise("abs", _witness(value)) <= limit, self._too_large, value)

    def _check_on_entry(
        self, argument: Value, low: float, high: float, reason: str, axis: int | None = None
    ) -> None:
        check = EntryCheck(argument.attrs["position"], low, high, reason, axis)
        self._program.entry_checks.append(check)

    def _flag(self, fine: Value, reason: str, guarded: Value) -> None:
        flag = shapes.reduce("amin", cast(fine, INT))
        credit(flag, guarded.origins)
        self.flags.append((flag, reason))


@dataclass
class _Columns:
    """The least and the most that each column may hold, and the tensor once it is held to that."""

    ends: np.ndarray
    safe: Value | None = None


def _ranges_of_columns(program: Program, limit: int) -> dict[Value, _Columns]:
    """By guard. The columns of one tensor, as each indexes a table of its own, share one check."""
    groups = defaultdict[tuple[Value, int, str], list[Value]](list)
    for guard in program.values():
        if guard.op == "within" and (x := guard.inputs[0]).op == "take":
            numbers = *guard.inputs[1:], x.inputs[1]
            if all(number.op == "constant" and not number.rank for number in numbers):
                groups[x.inputs[0], x.attrs["axis"], guard.attrs["reason"]].append(guard)
    found = {}
    for (whole, axis, _), guards in groups.items():
        if (count := whole.fixed_sizes[axis]) and 1 < len(guards) >= count / 2:
            columns = _Columns(np.array([[-limit] * count, [limit] * count]))
            for guard in guards:
                x, low, high = guard.inputs
                own = columns.ends[:, int(x.inputs[1].attrs["array"])]
                own[:] = max(own[0], low.attrs["array"]), min(own[1], high.attrs["array"])
                found[guard] = columns
    return found


def _rounded_down(quotient: Value, a: Value, b: Value) -> Value:
    """OpenVINO rounds a negative quotient towards zero wherever it comes from shapes alone."""
    rest = a - quotient * b
    return quotient - cast(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), INT)


def _witness(value: Value) -> Value:
    """Something that is large whenever `value` is, even if `value` itself has wrapped round."""
    if value.op == "cast":
        return value.inputs[0]
    if value.op == "mul":
        return cast(value.inputs[0], FLOAT) * cast(value.inputs[1], FLOAT)
    if value.op in ("sum", "cumsum"):
        axes = value.attrs.get("axes") or [value.attrs["axis"]]
        return shapes.reduce("sum", elementwise("abs", cast(value.inputs[0], FLOAT)), axes)
    return value


def _data_values(program: Program) -> set[Value]:
    """What is computed as data. Sums and products that only give a shape are exact anyway."""
    values = program.values()
    data = {*program.results, *program.assertions}
    for value in reversed(values):
        if value.op in ("floordiv", "mod", "range", "only_if"):
            data.update(value.inputs)
        elif value.op == "within":
            data.add(value.inputs[0])
            data.update(limit for limit in value.inputs[1:] if limit.op != "constant")
        elif value in data and value.op != "dim":
            data.update(value.inputs[:1] if value.op in shapes.RESHAPING else value.inputs)
    return data
