"""What has to be alike in the model that was saved and in the one that is loaded."""

import sys
from itertools import zip_longest
from typing import Any

from torch.nn import Module

from fxsplit_backend.frontend.guards.code import digest, functions_in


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
    """A digest of each method of its classes, and the versions of their packages.

    Dynamo takes methods to stay as they are, and has no guard that would notice a change.
    """
    found = {}
    for kind in _classes(model):
        package = kind.__module__.partition(".")[0]
        if version := getattr(sys.modules.get(package), "__version__", None):
            found[package] = str(version)
        for name, member in vars(kind).items() if package != "torch" else ():
            # Dynamo gives some classes a `__setattr__` of its own.
            for function in functions_in(member) if name != "__setattr__" else ():
                key = f"{kind.__qualname__}.{name}"  # Two classes may have one name.
                found[key] = found.get(key, "") + digest(function.__code__)
    return found


def _classes(model: Module) -> list[type]:
    kinds = dict.fromkeys(map(type, model.modules()))
    return list(dict.fromkeys(base for kind in kinds for base in kind.__mro__))
