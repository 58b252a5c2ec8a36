"""A copy of a frame as it was at its start, for the worker to read while the call goes on."""

import contextlib
import copy
from collections.abc import Hashable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fxsplit_backend._torch import frames
from fxsplit_backend._torch.memory import clone_with_strides

#: As deep as the keys of a KV cache that is inside another, among keyword arguments.
_DEPTH = 8
_SHARED = (torch.nn.Module, torch.nn.Parameter, type, FunctionType, MethodType, ModuleType)


class Snapshot:
    """It has copies of the tensors and of what holds them, and shares the rest with the frame."""

    def __init__(self, frame: frames.Frame) -> None:
        self.f_code, self.f_globals = frame.f_code, frame.f_globals
        with torch.inference_mode(False), torch.no_grad():
            self.f_locals: dict[str, Any] = _copied(dict(frame.f_locals), _DEPTH, {})
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Those of the frame's thread."""
        is_on, dtype = self._autocast
        with torch.set_grad_enabled(self._has_gradients), torch.autocast("cpu", dtype, is_on):
            yield


def _parts(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, list | tuple):
        return dict(enumerate(thing))
    is_own = not isinstance(thing, _SHARED) and not hasattr(type(thing), "__del__")
    attributes = {_Name(k): v for k, v in getattr(thing, "__dict__", {}).items()} if is_own else {}
    return attributes | (dict(thing.items()) if isinstance(thing, dict) else {})


class _Name(str):
    """Of an attribute. It equals no key."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def _copied(thing: Any, depth: int, copies: dict[int, Any]) -> Any:
    """What the call may fill is copied too: a list, a dict, or an object that has a None."""
    if id(thing) in copies or not depth:
        return copies.get(id(thing), thing)
    copies[id(thing)] = thing
    if type(thing) is torch.Tensor and thing.layout is torch.strided and not thing.is_nested:
        copies[id(thing)] = clone_with_strides(thing)
    elif not isinstance(thing, torch.Tensor):
        parts = _parts(thing)
        new = {key: _copied(part, depth - 1, copies) for key, part in parts.items()}
        is_open = type(thing) in (list, dict) or any(part is None for part in parts.values())
        if is_open or any(new[key] is not parts[key] for key in parts):
            with contextlib.suppress(Exception):  # It is any class's code.
                copies[id(thing)] = _like(thing, new)
    return copies[id(thing)]


def _like(thing: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(thing, list | tuple):
        return getattr(thing, "_make", type(thing))(parts.values())
    twin = copy.copy(thing)
    for key, part in parts.items() if twin is not thing else ():
        if type(key) is _Name:
            vars(twin)[str(key)] = part
        else:
            twin[key] = part
    return twin


def kind_of(arguments: dict[str, Any]) -> Hashable:
    """Equal for arguments that one trace is likely to serve: a size only counts as 1 or not."""
    seen: set[int] = set()

    def kind(thing: Any, depth: int) -> Hashable:
        if isinstance(thing, torch.Tensor):
            return thing.dtype, *(size == 1 for size in (() if thing.is_nested else thing.shape))
        if thing is None or type(thing) is bool:
            return thing
        parts = _parts(thing) if depth and id(thing) not in seen else {}
        seen.add(id(thing))
        return type(thing), *((str(key), kind(part, depth - 1)) for key, part in parts.items())

    return kind(arguments, _DEPTH)
