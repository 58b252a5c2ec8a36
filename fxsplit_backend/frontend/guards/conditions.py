"""Says why a guard on sizes fails, in terms of the arguments that it is about."""

import ast
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fxsplit_backend.frontend.guards.paths import Paths, paths_in

_MOST_NAMED = 3


class _Number(NamedTuple):
    """One that a condition reads: a `method` of a tensor, or else a number at `path`."""

    text: str
    path: ast.expr
    method: str = ""
    axis: Any = None


def why_it_fails(condition: str, paths: Paths, evaluate: Callable[[str], Any]) -> str:
    """`evaluate` gives the value of Dynamo's text in the frame."""
    try:
        tree = ast.parse(condition, mode="eval").body
    except SyntaxError:
        return "the graph is for other sizes"
    numbers = list({number.text: number for number in _numbers_in(tree)}.values())
    phrases = []
    for number in numbers:
        name = paths.name(number.path)
        try:
            value = evaluate(number.text)
        except Exception:  # A path may be any property.
            return f"{name} is missing, or of another kind"
        if number.method in ("stride", "storage_offset"):
            return other_layout(name)
        of_a_tensor = f"has size {value} on axis {number.axis}"
        phrases.append(f"{name} {of_a_tensor if number.method else f'is {value}'}")
    if not phrases:
        return "the graph is for other sizes"
    texts = {number.text for number in numbers}
    try:
        wanted = _wanted(tree, texts, evaluate)
    except (ArithmeticError, TypeError, ValueError):  # It takes for granted what others guard.
        wanted = None
    ending = f"and the graph is for {wanted}" if wanted else "which the graph is not for"
    return f"{' and '.join(phrases[:_MOST_NAMED])}, {ending}"


def other_layout(name: str) -> str:
    return f"{name} lies in memory in another way than the graph is for"


def _numbers_in(node: ast.AST) -> Iterator[_Number]:
    match node:
        case ast.Subscript(ast.Call(ast.Attribute(path, "size" | "stride" as method), []), axis):
            yield _Number(ast.unparse(node), path, method, ast.unparse(axis))
        case ast.Call(ast.Attribute(path, "storage_offset"), []):
            yield _Number(ast.unparse(node), path, "storage_offset")
        case ast.Call(ast.Attribute(path, "item"), []):
            yield _Number(ast.unparse(node), path)
        case ast.Subscript() | ast.Attribute() if paths_in(ast.unparse(node)):
            yield _Number(ast.unparse(node), node)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _numbers_in(child)


def _wanted(node: ast.expr, numbers: set[str], evaluate: Callable[[str], Any]) -> str | None:
    """What the condition asks of its numbers, if it has one of the common forms."""
    match node:
        case ast.BoolOp(ast.And(), parts) if len(numbers) == 1:
            failed = (part for part in parts if not evaluate(ast.unparse(part)))
            return _wanted(next(failed, parts[0]), numbers, evaluate) if parts else None
        case ast.Compare(left, [ast.Eq()], [right]) if numbers == {
            *map(ast.unparse, (left, right))
        }:
            return "equal ones"
        case ast.Compare(
            ast.BinOp(n, ast.Mod(), ast.Constant(step)), [ast.Eq()], [ast.Constant(0)]
        ):
            return f"a multiple of {step!r}" if ast.unparse(n) in numbers else None
        case ast.Compare(n, [op], [ast.Constant(int(bound))]) if ast.unparse(n) in numbers:
            return _range(type(op), bound)
        case ast.Compare(ast.Constant(int(bound)), [op], [n]) if ast.unparse(n) in numbers:
            return _range(_MIRRORED.get(type(op), type(op)), bound)
    return None


_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}


def _range(comparison: Any, bound: int) -> str | None:
    return {
        ast.Eq: f"{bound}",
        ast.NotEq: "any other",
        ast.GtE: f"{bound} or more",
        ast.Gt: f"more than {bound}",
        ast.LtE: f"{bound} or less",
        ast.Lt: f"less than {bound}",
    }.get(comparison)
