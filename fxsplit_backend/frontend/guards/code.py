"""Compares Python code by what it does, and finds the functions behind a name or a wrapper."""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, DynamicClassAttribute, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch.utils.weak import WeakIdKeyDictionary

#: The attributes by which a wrapper of each type leads to its functions.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    staticmethod | classmethod | MethodType: ("__func__",),
    property | DynamicClassAttribute: ("fget", "fset", "fdel"),
    functools.partial | functools.partialmethod | functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}
_WRAPPER_TYPES = tuple(_WRAPPERS)


_T = TypeVar("_T")


def _once_for_each_code(function: Callable[[CodeType], _T]) -> Callable[[CodeType], _T]:
    """Caches by identity, since Dynamo's code may have constants that cannot be hashed."""
    known = WeakIdKeyDictionary()

    @functools.wraps(function)
    def cached(code: CodeType) -> _T:
        if (found := known.get(code)) is None:
            found = known[code] = function(code)
        return found

    return cached


@_once_for_each_code
def digest(code: CodeType) -> str:
    """Is equal for equal instructions and constants, wherever they stand in their files."""
    parts = (
        (code.co_code, code.co_exceptiontable, code.co_flags, _constant(code.co_consts)),
        (code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_name, digest(value)
    if isinstance(value, tuple):
        return tuple(map(_constant, value))
    if isinstance(value, frozenset):  # Its order differs from process to process.
        return sorted(map(repr, map(_constant, value)))
    return repr(value)


def strings_in(constant: Any) -> Iterator[str]:
    """The strings in a constant. Those of code include its globals' and attributes' names."""
    if isinstance(constant, CodeType):
        constant = constant.co_names + constant.co_consts
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from strings_in(part)


@_once_for_each_code
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it may read. A string may be for `getattr`."""
    return frozenset(filter(str.isidentifier, strings_in(code)))


def functions_in(thing: Any) -> list[FunctionType]:
    """The function that `thing` is or stands for, and then all that its decorators wrap."""
    found, pending = dict[int, Any](), [thing]
    for each in pending:
        if id(each) not in found:
            found[id(each)] = each
            pending += _wrapped_by(each)
    return [each for each in found.values() if type(each) is FunctionType]


def _wrapped_by(thing: Any) -> Iterator[Any]:
    if type(thing) is FunctionType:
        yield vars(thing).get("__wrapped__")
        yield from closure_of(thing)
    elif issubclass(type(thing), _WRAPPER_TYPES):
        lists = (names for kind, names in _WRAPPERS.items() if issubclass(type(thing), kind))
        yield from (getattr(thing, name) for names in lists for name in names)


def closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has not been assigned.
            yield None


def named(module: ModuleType, qualified_name: str) -> Any:
    """What the module has under a name such as `Class.method`, or None."""
    thing: Any = module
    for name in qualified_name.split("."):
        thing = vars(thing).get(name) if issubclass(type(thing), type | ModuleType) else None
    return thing


def is_named(function: Any) -> bool:
    """Whether its module has this function by its name, so that it is not made anew."""
    if type(function) is not FunctionType or not (module := sys.modules.get(function.__module__)):
        return False
    return any(named(module, n) is function for n in (function.__qualname__, function.__name__))
