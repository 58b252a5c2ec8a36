"""Symbolic sizes as Python code."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter


def size_function(
    sources: Mapping[Any, tuple[int, int | None]], shapes: Sequence[Sequence[Any]]
) -> Callable[[Sequence[Any]], list[tuple[int, ...] | None]]:
    """A function from arguments to `shapes`, with None for one that `sources` do not determine.

    `sources` gives, for an expression, the argument that has it and the axis (None: the argument).
    """
    symbolic = [size for size in sources if isinstance(size, sympy.Expr)]
    names = {size: sympy.Symbol(f"size_{i}", integer=True) for i, size in enumerate(symbolic)}
    used: set[Any] = set()

    def code(shape: Sequence[Any]) -> str:
        sizes = [sympy.sympify(size).xreplace(names) for size in shape]
        symbols = {symbol for size in sizes for symbol in size.free_symbols}
        if not symbols.issubset(names.values()):
            return "None"
        used.update(symbols)
        return "(" + "".join(f"{PythonPrinter().doprint(size)}, " for size in sizes) + ")"

    results = ", ".join(map(code, shapes))
    lines = ["def shapes(args):"]
    for size, name in names.items():
        if name in used:
            position, axis = sources[size]
            lines.append(f"{name} = args[{position}]" + ("" if axis is None else f".shape[{axis}]"))
    scope: dict[str, Any] = {"math": math, "torch": torch}
    exec("\n    ".join([*lines, f"return [{results}]"]), scope)
    function: Callable[[Sequence[Any]], list[tuple[int, ...] | None]] = scope["shapes"]
    return function
