"""Names the values that guards read as their owner would, from Dynamo's Python text for them."""

import ast
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

UNKNOWN = "something that it reads"
#: A path goes through these unseen, and their items read like attributes.
_TABLES = {"_modules", "_parameters", "_buffers", "__dict__", "__class__", "__wrapped__"}
_TABLES |= {"__func__", "__self__"}
#: For the rest of a path, from one of these attributes on.
_INSIDE = {"__defaults__": "a default of {}", "__kwdefaults__": "a default of {}"}
_INSIDE |= {"__closure__": "a variable of {}", "__code__": "the code of {}"}
_PART = "a part of {}"


class Given(NamedTuple):
    """The names of the arguments that a frame has in `args`, and of those in `kwargs`."""

    by_position: tuple[str, ...]
    by_keyword: tuple[str, ...]


class Paths:
    """Of a frame with this code and these locals."""

    def __init__(self, code: CodeType, arguments: Mapping[str, Any]) -> None:
        self._code, self._arguments = code, arguments

    @functools.cached_property
    def given(self) -> Given:
        args, kwargs = self._arguments.get("args"), self._arguments.get("kwargs")
        count = len(args) if type(args) is tuple else 0
        names = list(self._parameters(count))[:count] if count else []
        names += [f"argument {index + 1}" for index in range(len(names), count)]
        return Given(tuple(names), tuple(map(str, kwargs)) if type(kwargs) is dict else ())

    def _parameters(self, count: int) -> Iterator[str]:
        """Only the frame in which a module's call starts is known to pass `args` to `forward`."""
        if self._code.co_varnames[: self._code.co_argcount] != ("self", "args", "kwargs"):
            return
        try:
            parameters = inspect.signature(self._arguments["self"].forward).parameters
        except (AttributeError, TypeError, ValueError):
            return
        for name, parameter in parameters.items():
            if parameter.kind < parameter.VAR_POSITIONAL:
                yield name
            elif parameter.kind is parameter.VAR_POSITIONAL and name != "args":
                yield from (f"{name}[{index}]" for index in range(count))

    def name(self, path: str | ast.expr) -> str:
        """Of the first value that the text leads to. Only a plain path is named exactly."""
        try:
            node = ast.parse(path, mode="eval").body if isinstance(path, str) else path
        except (SyntaxError, ValueError):
            return next(map(self.name, (p for p in paths_in(str(path)) if p != path)), UNKNOWN)
        if (steps := _steps(node)) is None:
            return UNKNOWN
        text, rest = self._start(steps)
        is_table = False
        for step in rest:
            if step is None or (isinstance(step, str) and step in _INSIDE):
                return _INSIDE.get(str(step), _PART).format(text)
            if isinstance(step, list):
                key = step[0]
                text += f".{key}" if is_table and isinstance(key, str) else f"[{key!r}]"
            elif step not in _TABLES:
                text += f".{step}"
            is_table = isinstance(step, str) and step in _TABLES
        return text

    def _start(self, steps: list[Any]) -> tuple[str, list[Any]]:
        [root], *rest = steps
        key = rest[0][0] if rest and isinstance(rest[0], list) else None
        if root == "args" and type(key) is int:
            names = self.given.by_position
            return names[key] if 0 <= key < len(names) else f"argument {key + 1}", rest[1:]
        if (root == "kwargs" or root.startswith("__builtins")) and isinstance(key, str):
            return key, rest[1:]
        if root.startswith("__import_"):
            return root.removeprefix("__import_").replace("_dot_", "."), rest
        if root.startswith(("__", ".")):  # Dynamo's own, such as the stack at a graph break.
            return "an intermediate value", []
        return {"args": "the arguments", "kwargs": "the keywords"}.get(root, root), rest


def _steps(node: ast.AST) -> list[Any] | None:
    """From a frame's variable to the value: a key in a list, an attribute's name, or else None."""
    match node:
        case ast.Subscript(ast.Name("L" | "G"), ast.Constant(str(name))):
            return [[name]]
        case ast.Subscript(ast.Attribute(kind, "__mro__")) | ast.Call(ast.Name("type"), [kind]):
            return _then(kind, "__class__")
        case ast.Subscript(base, ast.Constant(key)):
            return _then(base, [key])
        case ast.Attribute(base, name):
            return _then(base, name)
        case ast.Call(ast.Name("___from_numpy" | "___as_tensor"), [base]):
            return _steps(base)
        case ast.Call(ast.Attribute(_, "__getitem__"), [base, ast.Constant(key)]):
            return _then(base, [key])
        case ast.Call(ast.Name("getattr") | ast.Attribute(_, "__getattribute__"), [base, name]):
            return _then(base, name.value if isinstance(name, ast.Constant) else None)
    found = next(filter(None, map(_steps, ast.iter_child_nodes(node))), None)
    return found and [*found, None]


def _then(base: ast.AST, step: Any) -> list[Any] | None:
    steps = _steps(base)
    return steps and [*steps, step]


def paths_in(text: str) -> list[str]:
    """The plain paths in any text of Dynamo's."""
    return list(dict.fromkeys(re.findall(r"\b[LG]\['\w+'\](?:\.\w+\b(?!\()|\['?\w+'?\])*", text)))
