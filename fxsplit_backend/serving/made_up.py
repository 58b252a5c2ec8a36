"""Makes up a call from its saved description."""

import contextlib
import pkgutil
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from fxsplit_backend.serving.calls import container_of

#: The integers that are made up are zeros, which index any table, but for these.
_COUNTS = re.compile("mask|len", re.IGNORECASE)


class MadeUpCall:
    """The `args` and `kwargs` of a call that fits a description.

    Each `variant` has other stand-ins. With `ones`, all integers in its tensors are 1.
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
        """Set torch's modes for the block, and each module's `training`, which is not put back."""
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
        base = container_of(kind) or (SimpleNamespace if kind is SimpleNamespace else object)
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
