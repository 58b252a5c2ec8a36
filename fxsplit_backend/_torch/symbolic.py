"""Symbolic sizes, read without adding a guard."""

from collections.abc import Mapping
from typing import Any

import torch


def hint(size: Any) -> int:
    """A size as it was when traced, without adding a guard. What depends on data counts as 2."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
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
