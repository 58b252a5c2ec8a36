"""Describes a call as JSON that has none of its data, and makes up a call of that description.

A tensor is its dtype, device and layout. Single numbers stay, since Dynamo specialises on them, and
so does a string that the model's code spells out. Any other string, the numbers of a list, and an
object that is more than its attributes are *withheld*: a stand-in takes their place.
"""

import contextlib
import enum
import functools
import inspect
import pkgutil
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import Module

_CONTAINERS = {kind.__name__: kind for kind in (OrderedDict, dict, list, tuple, set, frozenset)}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
#: The most values in a description, and the most that lie one inside another.
_MOST_VALUES, _DEPTH = 20_000, 16
#: A longer tuple of numbers is data, and no size.
_LONGEST_SIZE = 8
#: The integers that are made up are zeros, which index any table, but for these.
_COUNTS = re.compile("mask|len", re.IGNORECASE)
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
        kind, base = type(thing), _container_of(type(thing))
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


def _container_of(kind: type) -> Any:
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
    """The names and the strings in a class's methods, and in its package's functions that they
    name."""
    words: set[str] = set(vars(kind).get("__annotations__", ()))
    pending = [getattr(m, "__func__", getattr(m, "fget", m)) for m in vars(kind).values()]
    package, seen = str(kind.__module__).partition(".")[0], set()
    while pending:
        if isinstance(function := pending.pop(), FunctionType) and function not in seen:
            seen.add(function)
            defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).values())
            words |= (own := set(_strings_in((function.__code__, defaults))))
            named = [x for x in map(function.__globals__.get, own) if isinstance(x, FunctionType)]
            pending += [x for x in named if str(x.__module__).partition(".")[0] == package]
            pending.append(getattr(function, "__wrapped__", None))
    return frozenset(words)


def _strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, CodeType):
        constant = constant.co_consts + constant.co_names + constant.co_varnames
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _strings_in(part)


class MadeUpCall:
    """Each `variant` has other stand-ins. With `ones`, all integers in its tensors are 1.

    `renamed` has the names that Python modules go by now, as a script's does once imported.
    """

    def __init__(
        self,
        description: Mapping[str, Any],
        module: Module,
        renamed: Mapping[str, str],
        *,
        variant: int = 0,
        ones: bool = False,
    ) -> None:
        self._description, self._module, self._renamed = description, module, renamed
        self._variant, self._ones = variant, ones
        self._generator, self._made = torch.Generator().manual_seed(0), dict[int, Any]()
        self.stand_ins = 0
        self.args = [self._value(arg, "") for arg in description["args"]]
        self.kwargs = {name: self._value(x, name) for name, x in description["kwargs"].items()}

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Torch's, and each module's `training`, which is left for the caller to put back."""
        description = self._description
        for path, part in self._module.named_modules():
            part.training = path in description["training"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(description["inference"]))
            stack.enter_context(torch.set_grad_enabled(description["grad"]))
            for device in ("cpu", "cuda"):
                if dtype := description["autocast"].get(device):
                    stack.enter_context(torch.autocast(device, getattr(torch, dtype)))
                elif torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            yield

    def _value(self, stored: Any, name: str) -> Any:
        match stored:
            case {"withheld": kind}:
                return self._stand_in(kind)
            case {"torch": constant}:
                return getattr(torch, constant)
            case {"device": device}:
                return torch.device(device)
            case {"size": sizes}:
                return torch.Size(sizes)
            case {"slice": ends}:
                return slice(*(self._value(end, name) for end in ends))
            case {"enum": path, "name": member}:
                return self._class(path)[member]
            case {"class": path}:
                return self._class(path)
            case {"scalar": dtype}:
                return np.dtype(dtype).type(1)
            case {"module": path}:
                return self._module.get_submodule(path)
            case {"same": number}:
                return self._made[number]
            case {"array": dtype, "shape": shape, "number": number}:
                return self._made.setdefault(number, np.full(shape, self._integer(name), dtype))
            case {"tensor": _, "number": number}:
                return self._made.setdefault(number, self._tensor(stored, name))
            case {"object": _}:
                return self._object(stored, name)
        return stored

    def _stand_in(self, kind: str) -> Any:
        self.stand_ins += 1
        if kind == "str":
            return f"withheld {self.stand_ins}" + "." * self._variant
        if kind == "object":
            return type(f"Withheld{self._variant}", (), {})()
        return self._variant if kind == "int" else self._variant + 0.5

    def _class(self, path: str) -> Any:
        module, _, name = path.partition(":")
        return pkgutil.resolve_name(f"{self._renamed.get(module, module)}:{name}")

    def _integer(self, name: str) -> int:
        return int(self._ones or bool(_COUNTS.search(name)))

    def _tensor(self, stored: Mapping[str, Any], name: str) -> torch.Tensor:
        shape, strides, offset = stored["shape"], stored["strides"], stored["offset"]
        dtype = getattr(torch, stored["tensor"])
        count = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))
        with torch.inference_mode(stored["is_inference"]):
            if dtype.is_floating_point or dtype.is_complex:
                memory = torch.rand(count, generator=self._generator, device="cpu")
            else:
                memory = torch.full([count], self._integer(name) or dtype is torch.bool)
            tensor = memory.to(stored["on"], dtype).as_strided(shape, strides, offset).detach()
            tensor = torch.nn.Parameter(tensor, False) if stored["is_parameter"] else tensor
            tensor.requires_grad_(stored["requires_grad"])
        vars(tensor).update({mark: set(axes) for mark, axes in stored["marks"].items()})
        return tensor

    def _object(self, stored: Mapping[str, Any], name: str) -> Any:
        kind, items = self._class(stored["object"]), stored.get("items", ())
        base = _container_of(kind) or (SimpleNamespace if kind is SimpleNamespace else object)
        if base in (tuple, frozenset):
            thing = base.__new__(kind, [self._value(item, name) for item in items])
        else:
            thing = base.__new__(kind)
        self._made[stored["number"]] = thing
        if base in (dict, OrderedDict):
            for key, item in items:
                key = self._value(key, name)
                base.__setitem__(thing, key, self._value(item, str(key)))
        elif base in (list, set):
            base.__init__(thing, [self._value(item, name) for item in items])
        for attribute, value in stored.get("attributes", ()):
            attribute = self._value(attribute, name)
            object.__setattr__(thing, attribute, self._value(value, attribute))
        return thing
