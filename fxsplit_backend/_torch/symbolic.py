"""Symbolic sizes, read without adding a guard."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode


def hint(size: Any) -> int:
    """A size as it was when traced, without adding a guard. What depends on data counts as 2."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        is_ragged = isinstance(size.node.hint, torch.SymInt)
        return 2 if is_ragged else int(size.node.hint)
    shapes, expr = size.node.shape_env, size.node.expr
    known = shapes.backed_var_to_val
    return int(expr.xreplace({symbol: known.get(symbol, 2) for symbol in expr.free_symbols}))


def expression(size: Any) -> Any:
    """An int for a fixed size, else a hashable that is equal for equal symbolic values."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def evaluate(term: Any, known: Mapping[Any, int]) -> int | None:
    """The value of an `expression`, from those of others, or None if they do not settle it."""
    if isinstance(term, int):
        return term
    if term in known:
        return known[term]
    value = term.xreplace({key: n for key, n in known.items() if not isinstance(key, int)})
    return None if getattr(value, "free_symbols", None) else int(value)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill their memory, in any order of the axes."""
    with _without_guards(getattr(tensor, "fake_mode", None)):
        return is_non_overlapping_and_dense_or_false(tensor)


def _without_guards(mode: FakeTensorMode | None) -> contextlib.AbstractContextManager[Any]:
    shapes = getattr(mode, "shape_env", None)
    return contextlib.nullcontext() if shapes is None else shapes.suppress_guards()


def fake_tensor(
    mode: FakeTensorMode, dtype: torch.dtype, device: torch.device, numbers: Sequence[Any]
) -> FakeTensor:
    """`numbers` are its sizes, its strides and its offset."""
    *layout, offset = numbers
    shape, strides = layout[: len(layout) // 2], layout[len(layout) // 2 :]
    with torch._C._DisableTorchDispatch(), _without_guards(mode):
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if expression(offset) != 0:
            meta = meta.set_(meta.untyped_storage(), offset, shape, strides)
    return FakeTensor(mode, meta, device)


def with_sizes(value: Any, known: Mapping[Any, int]) -> Any:
    """A traced size or tensor, with numbers for the expressions that are `known`."""

    def fixed(size: Any) -> Any:
        number = evaluate(expression(size), known)
        return size if number is None else number

    if not isinstance(value, FakeTensor):
        return fixed(value) if isinstance(value, torch.SymInt) else value
    numbers = list(map(fixed, (*value.shape, *value.stride(), value.storage_offset())))
    return fake_tensor(value.fake_mode, value.dtype, value.device, numbers)


def may_be(size: Any, number: int) -> bool:
    """Whether a symbolic size could take that value, as far as the guards so far say."""
    is_symbolic = not isinstance(expression(size), int)
    return is_symbolic and number in size.node.shape_env.bound_sympy(size.node.expr)


def conditions_on(sizes: Sequence[torch.SymInt]) -> tuple[dict[Any, int], list[Any]]:
    """The symbols in some sizes with their traced values, and the ranges and guards on them.

    A graph that was loaded from a file has only the ranges.
    """
    shapes = sizes[0].node.shape_env
    symbols = (s for size in sizes for s in sorted(size.node.expr.free_symbols, key=str))
    hints = {symbol: int(shapes.backed_var_to_val.get(symbol, 2)) for symbol in symbols}
    ranges = {symbol: shapes.var_to_range[symbol] for symbol in hints}
    found = [c for s, r in ranges.items() for c in (s >= r.lower, s <= r.upper)]
    found += (shapes.replace(guard.expr) for guard in shapes.guards)
    return hints, [c for c in dict.fromkeys(found) if c.free_symbols and c.free_symbols <= {*hints}]


#: By the names of sympy's and torch's classes of terms.
_INTEGER_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def last_step(term: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    """An integer `expression` as a binary operator, and the expressions that it is folded over.

    Returns None for a symbol, and for a term that is more than integer arithmetic.
    """
    function = _INTEGER_OPERATORS.get(type(term).__name__)
    operands = [int(each) if each.is_Integer else each for each in term.args]
    return None if function is None else (function, operands)
