"""What has to be alike in the model that was saved and in the one that is loaded."""

import sys
from itertools import zip_longest
from types import FunctionType
from typing import Any

from torch.nn import Module

from fxsplit_backend.frontend.guards.code import digest


def architecture_of(model: Module) -> list[list[Any]]:
    """The class of each module and the shape of each weight, by path, as JSON."""
    modules = [[path, type(module).__qualname__] for path, module in model.named_modules()]
    tensors = model.named_parameters(remove_duplicate=False)
    return modules + [[path, list(tensor.shape)] for path, tensor in tensors]


def difference(saved: list[list[Any]], given: list[list[Any]]) -> str | None:
    for then, now in zip_longest(saved, given):
        if then != now:
            return f"the file has {_in_words(then)} where this model has {_in_words(now)}"
    return None


def _in_words(row: list[Any] | None) -> str:
    if row is None:
        return "nothing more"
    path, what = row
    return (
        f"{path} of shape {what}"
        if isinstance(what, list)
        else f"a {what}{f' at {path}' * bool(path)}"
    )


def homes_of(model: Module) -> dict[str, str]:
    """The Python module of each of its classes."""
    return {kind.__qualname__: kind.__module__ for kind in _classes(model)}


def code_of(model: Module) -> dict[str, str]:
    """Dynamo takes a class's methods to stay as they are, and has no guard that would notice."""
    found = {}
    for kind in _classes(model):
        package = kind.__module__.partition(".")[0]
        if version := getattr(sys.modules.get(package), "__version__", None):
            found[package] = str(version)
        for name, member in vars(kind).items() if package != "torch" else ():
            method = getattr(member, "__func__", getattr(member, "fget", member))
            key = f"{kind.__qualname__}.{name}"  # Two classes may have one name.
            # Dynamo gives some classes a `__setattr__` of its own.
            while isinstance(method, FunctionType) and name != "__setattr__":
                found[key] = found.get(key, "") + digest(method.__code__)
                method = getattr(method, "__wrapped__", None)
    return found


def _classes(model: Module) -> list[type]:
    kinds = dict.fromkeys(map(type, model.modules()))
    return list(dict.fromkeys(base for kind in kinds for base in kind.__mro__))
