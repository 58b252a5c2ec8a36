"""Values, their elementwise arithmetic, and walks over them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np


class Unsupported(Exception):
    """The message is the reason for a refusal."""


class Kind(enum.IntEnum):
    """In order of promotion. Engines compute in bool, int64 and float32 alone."""

    BOOL = 0
    INT = 1
    FLOAT = 2


BOOL, INT, FLOAT = Kind.BOOL, Kind.INT, Kind.FLOAT
NUMPY_TYPES: dict[Kind, Any] = {BOOL: np.bool_, INT: np.int64, FLOAT: np.float32}


def _operator(op: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: elementwise(op, b, a) if swap else elementwise(op, a, b)


class Value:
    """The result of one operation. `origins` names the FX nodes that it does work for."""

    __slots__ = ("attrs", "inputs", "kind", "op", "origins", "shape")

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        kind: Kind,
        shape: Iterable[Size | None],
        **attrs: Any,
    ) -> None:
        """A None in `shape` is a size that the engine reads off the result."""
        self.op, self.inputs, self.kind, self.attrs = op, tuple(inputs), kind, attrs
        self.origins: tuple[str, ...] = ()
        self.shape: tuple[Size, ...] = tuple(
            Value("dim", [self], INT, (), axis=axis) if size is None else size
            for axis, size in enumerate(shape)
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def fixed_sizes(self) -> tuple[int | None, ...]:
        """None for a size that changes."""
        return tuple(None if isinstance(size, Value) else size for size in self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {self.kind.name} {self.fixed_sizes}>"

    def __bool__(self) -> bool:
        raise Unsupported("its translation depends on a size that changes from call to call")

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("lt", swap=True), _operator("le", swap=True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return elementwise("not", self)


#: A size that changes from call to call is a scalar value. Equal ones are the same object.
Size: TypeAlias = int | Value
Operand: TypeAlias = Value | float


def constant(data: Any, kind: Kind | None = None) -> Value:
    array = np.asarray(data)
    if kind is None:
        kind = {"b": BOOL, "f": FLOAT}.get(array.dtype.kind, INT)
    with np.errstate(all="ignore"):
        array = array.astype(NUMPY_TYPES[kind], copy=False)
    return Value("constant", (), kind, array.shape, array=array)


def array_of(value: Value) -> np.ndarray | None:
    """The contents of a constant, unless it is stored in fewer bits."""
    return value.attrs["array"] if value.op == "constant" and "stored" not in value.attrs else None


def number_of(value: Value) -> float | None:
    """The one element of a constant that has no others."""
    array = array_of(value)
    return None if array is None or array.size != 1 else float(array.item())


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand)


def cast(operand: Operand, kind: Kind) -> Value:
    x = as_value(operand)
    if x.kind is kind:
        return x
    if kind is BOOL:
        return ~elementwise("eq", x, 0)
    if (array := array_of(x)) is not None and x.kind is not FLOAT:
        return constant(array, kind)
    return Value("cast", [trunc(x) if kind is INT and x.kind is FLOAT else x], kind, x.shape)


_PREDICATES = frozenset({"eq", "lt", "le", "isnan"})
_LOGIC = frozenset({"and", "or", "not"})
_ON_BOOL = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_EXACT_ON_INT = {"add", "sub", "mul", "floordiv", "mod", "maximum", "minimum", "abs"}
_EXACT_ON_INT |= {"bit_and", "bit_or", "bit_xor"}
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "abs": np.abs,
    "minimum": np.minimum,
    "sqrt": np.sqrt,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
}


def elementwise(op: str, *operands: Operand) -> Value:
    """Operands are broadcast, and promoted to one kind on which the operation is defined."""
    values = list(map(as_value, operands))
    kind = max(value.kind for value in values)
    if kind is BOOL:
        op = _ON_BOOL.get(op, op)
    if op in _LOGIC:
        kind = BOOL
    elif op in _EXACT_ON_INT or op in ("eq", "lt", "le"):
        kind = max(kind, INT)
    else:
        kind = FLOAT
    return _pointwise(op, [cast(v, kind) for v in values], BOOL if op in _PREDICATES else kind)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    condition, a, b = cast(condition, BOOL), as_value(chosen), as_value(otherwise)
    kind = max(a.kind, b.kind)
    if kind is BOOL:
        return (condition & a) | (~condition & b)
    return _pointwise("where", [condition, cast(a, kind), cast(b, kind)], kind)


def _pointwise(op: str, values: list[Value], kind: Kind) -> Value:
    arrays = [array_of(value) for value in values]
    if op in _FOLDS and all(array is not None for array in arrays):
        with np.errstate(all="ignore"):
            return constant(_FOLDS[op](*arrays), kind)
    return Value(op, values, kind, broadcast(*(value.shape for value in values)))


def trunc(x: Value) -> Value:
    return where(x < 0, elementwise("ceil", x), elementwise("floor", x))


def broadcast(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    stretched = ([size for size in column if size != 1] for column in columns)
    return [min(sizes or [1], key=lambda size: isinstance(size, Value)) for sizes in stretched]


def within(x: Value, low: Operand, high: Operand, reason: str) -> Value:
    """Integers `x`, in a call where all lie in [low, high]. Any other call is left to the host."""
    return Value("within", [x, cast(low, INT), cast(high, INT)], INT, x.shape, reason=reason)


def only_if(x: Value, fine: Value, reason: str) -> Value:
    """`x`, in a call where all of `fine` is true. Any other call is left to the host."""
    return Value("only_if", [x, fine], x.kind, x.shape, reason=reason)


def in_order(
    roots: Iterable[Value], follows: Callable[[Value], bool] = lambda _: True
) -> list[Value]:
    """Everything that `roots` are computed from, each value after its inputs.

    The walk leaves out an input that `follows` rejects, and whatever lies only behind that.
    """
    done: dict[Value, None] = {}
    pending = list(roots)[::-1]
    while pending:
        missing = [x for x in pending[-1].inputs if x not in done and follows(x)]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def credit(value: Value, origins: tuple[str, ...]) -> None:
    """Give `origins` to `value` and to the new values behind it."""
    pending = [value] if origins else []
    while pending:
        new = pending.pop()
        if not new.origins:
            new.origins = origins
            pending += new.inputs
