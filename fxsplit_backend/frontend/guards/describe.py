"""Describes values exactly, in a way that is equal from one process to the next."""

import builtins
import copyreg
import enum
import hashlib
import sys
from collections.abc import Collection, Mapping, Set
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
import xxhash

from fxsplit_backend import _torch
from fxsplit_backend._torch.pickling import imported_as
from fxsplit_backend.frontend.guards.code import (
    closure_of,
    digest,
    functions_in,
    is_named,
    names_in,
)

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
#: Of the parts of one value.
_MOST_PARTS = 100_000


class Incomparable(Exception):
    """Nothing shows whether an object in another process is the same as this one."""


class Signature(NamedTuple):
    """A function's code, and the module whose globals that reads.

    `hidden` are the built-in names in the code that the module defines itself.
    """

    module: str
    name: str
    digest: str
    hidden: tuple[str, ...]


class Describer:
    """Describes the values of one frame. `functions` gathers the functions that it meets.

    `modules` has each Python module that a description names. Those that are given keep their
    names, since a script is another module once it is imported. The `inlined` functions count in
    any class, and the others only in classes that torch's and Python's versions do not stand for.
    There the attributes with these `names` count too, since Dynamo misses some changes to them.
    """

    def __init__(
        self, modules: Mapping[str, ModuleType], inlined: Collection[Signature], names: Set[str]
    ) -> None:
        self.modules, self.inlined = dict(modules), inlined
        self._inlined_names = {signature.name for signature in inlined}
        self._attributes = {name for name in names if not name.startswith("__")}
        self.functions: dict[FunctionType, Signature] = {}
        self._names = {id(module): name for name, module in modules.items()}
        self._classes: dict[int, tuple[type, str]] = {}
        #: By `id`, each with its value, so that no other gets that address.
        self._described: dict[int, tuple[Any, str]] = {}
        self._open: list[int] = []
        self._parts = 0

    def __call__(self, value: Any) -> str:
        """Raises Incomparable."""
        if type(value) in PLAIN:
            return repr(value)
        if id(value) not in self._described:
            self._open, self._parts = [], 0
            try:
                self._described[id(value)] = value, _hashed(self._describe(value))
            except RecursionError:
                raise Incomparable(f"a {type(value).__name__} that is nested too deeply") from None
        return self._described[id(value)][1]

    def signature(self, function: FunctionType, code: CodeType | None = None) -> Signature:
        code, module = code or function.__code__, self._module(imported_as(function.__globals__))
        hidden = vars(builtins).keys() & names_in(code) & function.__globals__.keys()
        return Signature(module, code.co_qualname, digest(code), tuple(sorted(hidden)))

    def meet(self, thing: Any) -> list[Signature]:
        """The signatures of the functions in `thing`."""
        found = functions_in(thing)
        self.functions |= {f: self.signature(f) for f in found if f not in self.functions}
        return [self.functions[function] for function in found]

    def _module(self, name: Any) -> str:
        if (module := sys.modules.get(name) if isinstance(name, str) else None) is None:
            return f"{name}, not imported"
        if id(module) not in self._names:
            is_free = self.modules.setdefault(name, module) is module
            self._names[id(module)] = name if is_free else f"another {name}"
        return self._names[id(module)]

    def _describe(self, value: Any) -> Any:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise Incomparable(f"a value of over {_MOST_PARTS:,} parts")
        if type(value) in PLAIN:
            return repr(value)
        if id(value) in self._open:
            return "itself", self._open.index(id(value))
        self._open.append(id(value))
        found = self._by_type(value, type(value))
        self._open.pop()
        return found

    def _by_type(self, value: Any, kind: type) -> Any:
        if kind in (tuple, list):
            return kind.__name__, *map(self._describe, value)
        if kind in (set, frozenset):
            return kind.__name__, *sorted(repr(self._describe(item)) for item in value)
        if kind in (dict, MappingProxyType):
            if getattr(sys.modules.get(name := imported_as(value)), "__dict__", None) is value:
                return "globals", self._module(name)
            return "dict", *map(self._describe, value.items())
        if kind is type(torch.ops.aten):
            return "operators", value.name
        if issubclass(kind, ModuleType):
            if sys.modules.get(name := imported_as(vars(value))) is not value:
                raise Incomparable(f"the module {name}, which cannot be imported")
            return "module", self._module(name), self._mentioned_in(value)
        if issubclass(kind, type):
            return self._class(value)
        if kind is CodeType:
            return value.co_qualname, digest(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return self._describe((value.__func__, value.__self__))
        if issubclass(kind, BuiltinFunctionType) and _has_no_owner(value):
            return value.__module__, value.__qualname__
        if operator := _torch.operator_name(value):
            return "operator", operator
        if issubclass(kind, enum.Enum):
            return self._describe((kind, value.name, value.value))
        return self._as_pickle_would(value, kind)

    def _mentioned_in(self, module: Any) -> list[str]:
        """Dynamo has no guard on `hasattr` of a module. What is imported on demand is left out."""
        own = vars(module).copy()
        is_lazy = type(module) is not ModuleType or "__getattr__" in own
        names = () if is_lazy or goes_with_versions(module.__name__) else self._attributes
        return sorted(name for name in own.keys() & names if type(own[name]) is not ModuleType)

    def _class(self, kind: type) -> str:
        if id(kind) not in self._classes:
            own, is_fixed = vars(kind).copy(), goes_with_versions(kind.__module__)
            # Dynamo gives some classes a `__setattr__` of its own.
            methods = [
                (k, self._inlined_in(k, m) if is_fixed or k == "__setattr__" else self.meet(m))
                for k, m in sorted(own.items())
            ]
            mentioned = () if is_fixed else sorted(self._attributes & own.keys())
            settings = [(k, type(own[k]) in PLAIN and repr(own[k])) for k in mentioned]
            members = own.get("_member_map_", {}) if issubclass(kind, enum.Enum) else {}
            settings += [(k, self._describe(member.value)) for k, member in members.items()]
            ancestors = [*kind.__bases__, *{type(kind)} - {type, kind}]
            parts = self._module(kind.__module__), kind.__qualname__, settings
            found = [*(each for each in methods if each[1]), *map(self._class, ancestors)]
            self._classes[id(kind)] = kind, _hashed((parts, found))
        return self._classes[id(kind)][1]

    def _inlined_in(self, name: str, member: Any) -> list[Signature]:
        """A method that someone has added to `Tensor` is traced, but not inlined."""
        functions = functions_in(member)
        is_added = not all(goes_with_versions(function.__module__) for function in functions)
        if is_added and name in self._attributes:
            return self.meet(member)
        likely = [f for f in functions if f.__code__.co_qualname in self._inlined_names]
        return [found for function in likely if (found := self.meet(function)[0]) in self.inlined]

    def _function(self, function: FunctionType) -> Any:
        closure = () if is_named(function) else tuple(closure_of(function))
        bound = closure, function.__defaults__, function.__kwdefaults__
        names = function.__qualname__, function.__name__
        return names, self.meet(function), self._describe(bound), self._globals_of(function)

    def _globals_of(self, function: FunctionType) -> list[Any]:
        """The constants and functions of its own module that it leads to. Dynamo may run it without
        looking inside, as for `allow_in_graph`."""
        scope, found = function.__globals__, dict[str, Any]()
        pending = [] if goes_with_versions(function.__module__) else [function]
        for each in pending:
            for name in sorted(scope.keys() & names_in(each.__code__) - found.keys()):
                value = scope[name]
                found[name] = repr(value) if type(value) in PLAIN else self.meet(value)
                pending += [f for f in functions_in(value) if f.__globals__ is scope]
        return [item for item in found.items() if not item[0].startswith("__")]

    def _as_pickle_would(self, value: Any, kind: type) -> Any:
        unknown = Incomparable(f"one very {kind.__name__}, which another process cannot have")
        if issubclass(kind, torch.Tensor):
            # A graph has its own copy of a tensor that is guarded by identity.
            if len(self._open) == 1 or not _has_bytes(value):
                raise unknown
            return self._class(kind), str(value.dtype), tuple(value.shape), _of_bytes(value)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # It is any class's own code.
            raise unknown from None
        if isinstance(parts, str):
            home = self._module(getattr(value, "__module__", None))
            return self._class(kind), home, parts, self.meet(value)
        items = [list(each or ()) for each in parts[3:5]]
        return self._class(kind), self._describe((*parts[:3], *items))


def goes_with_versions(module: Any) -> bool:
    """Whether the module of this name is torch's or Python's."""
    package = str(module).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _has_no_owner(function: BuiltinFunctionType) -> bool:
    """A function of pybind11's keeps its own record there."""
    owner = type(function.__self__)
    is_record = owner.__name__ == "PyCapsule" or owner.__module__.startswith("pybind11")
    return function.__self__ is None or issubclass(owner, ModuleType) or is_record


def _has_bytes(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return is_plain and tensor.is_cpu and tensor.layout is torch.strided


def _of_bytes(tensor: torch.Tensor) -> str:
    """Of a copy, since NumPy's view of a weight would count as a write to it."""
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    return xxhash.xxh3_128_hexdigest(dense.flatten().view(torch.uint8).numpy().data)


def _hashed(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]
