"""Describes a call as JSON that has none of its data, so that `load` can make up one like it.

A tensor is its dtype, device and layout. Single numbers stay, since Dynamo specialises on them, and
so does a string that the model's code spells out. Any other string, the numbers of a list, and an
object that is more than its attributes are *withheld*: a stand-in takes their place.
"""

import enum
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from fxsplit_backend.frontend.guards.code import functions_in, strings_in

_CONTAINERS = {kind.__name__: kind for kind in (OrderedDict, dict, list, tuple, set, frozenset)}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
#: The most values in a description, and the most that lie one inside another.
_MOST_VALUES, _DEPTH = 20_000, 16
#: A longer tuple of numbers is data, and no size.
_LONGEST_SIZE = 8
_HEAP_TYPE = 1 << 9


def describe(module: Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """In the modes of this thread. Raises ValueError for a call that is too large."""
    describer = _Describer(module)
    devices = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return {
        "args": [describer.value(arg) for arg in args],
        "kwargs": {name: describer.value(arg) for name, arg in kwargs.items()},
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": {kind: _name(torch.get_autocast_dtype(kind)) for kind in devices},
        "training": [path for path, part in module.named_modules() if part.training],
        "libraries": versions_of(kind.__module__ for kind in describer.classes),
    }


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Of the packages that these are in. A library's calls may change with its version."""
    packages = sorted({name.partition(".")[0] for name in modules} - {"torch"})
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    return {name: str(version) for name, version in found.items() if version}


def _name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


class _Describer:
    def __init__(self, module: Module) -> None:
        self._paths = {id(part): path for path, part in module.named_modules()}
        self._names = {name for path in self._paths.values() for name in path.split(".")}
        self.classes = {base for part in module.modules() for base in type(part).__mro__}
        #: Each object that has been described, and its number.
        self._seen: dict[int, tuple[Any, int]] = {}
        self._count = 0

    def value(self, thing: Any, depth: int = 0) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise ValueError(f"its arguments have over {_MOST_VALUES:,} parts")
        kind = type(thing)
        if thing is None or kind in (bool, int, float):
            return thing
        if kind is str:
            is_code = thing in self._names or any(thing in _words_of(k) for k in self.classes)
            return thing if is_code else {"withheld": "str"}
        if isinstance(thing, _CONSTANTS):
            return {"torch": _name(thing)}
        if kind is torch.device:
            return {"device": str(thing)}
        if kind is torch.Size:
            return {"size": list(thing)}
        if kind is slice:
            return {"slice": [self.value(x, depth) for x in (thing.start, thing.stop, thing.step)]}
        if isinstance(thing, enum.Enum):
            return {"enum": _path_of(kind), "name": thing.name}
        if isinstance(thing, type):
            return {"class": _path_of(thing)}
        if isinstance(thing, np.number | np.bool):
            return {"scalar": thing.dtype.str}
        if id(thing) in self._paths:
            return {"module": self._paths[id(thing)]}
        if id(thing) in self._seen:
            return {"same": self._seen[id(thing)][1]}
        if depth > _DEPTH or not (is_array := _is_an_array(thing)) | _is_transparent(thing):
            return {"withheld": "object"}
        number = len(self._seen)
        self._seen[id(thing)] = thing, number
        return {"number": number} | (self._array(thing) if is_array else self._object(thing, depth))

    def _array(self, thing: Any) -> dict[str, Any]:
        if isinstance(thing, np.ndarray):
            return {"array": thing.dtype.str, "shape": list(thing.shape)}
        marks = {name: mark for name, mark in vars(thing).items() if name.startswith("_dynamo_")}
        return {
            "tensor": _name(thing.dtype),
            "on": str(thing.device),
            "shape": list(thing.shape),
            "strides": list(thing.stride()),
            "offset": thing.storage_offset(),
            "is_inference": thing.is_inference(),
            "is_parameter": type(thing) is torch.nn.Parameter,
            "requires_grad": thing.requires_grad,
            "marks": {
                name: sorted(axes)
                for name, axes in marks.items()
                if isinstance(axes, set) and all(type(axis) is int for axis in axes)
            },
        }

    def _object(self, thing: Any, depth: int) -> dict[str, Any]:
        if hasattr(type(thing), "as_given"):  # A file names no class of ours, which may go.
            thing = thing.as_given()
        kind, base = type(thing), container_of(type(thing))
        self.classes.update(kind.__mro__)
        found: dict[str, Any] = {"object": _path_of(kind)}
        part = functools.partial(self.value, depth=depth + 1)
        if base in (dict, OrderedDict):
            found["items"] = [[part(key), part(item)] for key, item in base.items(thing)]
        elif base is not None:
            items = list(base.__iter__(thing))
            is_data = base is not tuple or len(items) > _LONGEST_SIZE
            found["items"] = [
                {"withheld": type(x).__name__} if is_data and type(x) in (int, float) else part(x)
                for x in items
            ]
        state: Any = object.__getstate__(thing) if kind is not base else None
        own, slots = state if isinstance(state, tuple) else (state, None)
        if attributes := {**(own or {}), **(slots or {})}:
            # A namespace's attributes may be the keys of its items, or other text.
            keys = found.keys() & {"items"} and isinstance(thing, dict) and thing.keys()
            found["attributes"] = [
                [name if name.isidentifier() and name not in (keys or ()) else part(name), part(x)]
                for name, x in attributes.items()
            ]
        return found


def _is_an_array(thing: Any) -> bool:
    if type(thing) in (torch.Tensor, torch.nn.Parameter):
        return thing.layout is torch.strided and not (thing.is_nested or thing.is_quantized)
    return type(thing) is np.ndarray and thing.dtype.kind in "biufc"


def container_of(kind: type) -> Any:
    return next((base for base in _CONTAINERS.values() if issubclass(kind, base)), None)


def _is_transparent(thing: Any) -> bool:
    """Whether its items and its attributes are all that there is to it."""
    if isinstance(thing, Module | ModuleType | torch.Tensor):
        return False
    known = (object, SimpleNamespace, *_CONTAINERS.values())
    return all(
        base in known or (base.__flags__ & _HEAP_TYPE and not inspect.isbuiltin(_own_new(base)))
        for base in type(thing).__mro__
    )


def _own_new(kind: type) -> Any:
    return vars(kind).get("__new__")


def _path_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@functools.lru_cache(maxsize=256)
def _words_of(kind: type) -> frozenset[str]:
    """The names and strings in a class's methods, and in its package's functions that they use."""
    words: set[str] = set(vars(kind).get("__annotations__", ()))
    pending = [function for member in vars(kind).values() for function in functions_in(member)]
    package, seen = _package_of(kind), set()
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            code, keywords = function.__code__, tuple((function.__kwdefaults__ or {}).values())
            own = set(strings_in((code, code.co_varnames, function.__defaults__, keywords)))
            words |= own
            named = (f for name in own for f in functions_in(function.__globals__.get(name)))
            pending += [each for each in named if _package_of(each) == package]
    return frozenset(words)


def _package_of(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]
