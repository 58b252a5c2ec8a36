"""Saves what a call of a model could change, and puts it back."""

import contextlib
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from fxsplit_backend._torch.memory import set_version, version
from fxsplit_backend._torch.random import RandomState

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: `types` has SimpleNamespace.
_NOT_THE_MODELS = sys.stdlib_module_names - {"types"} | {"torch", "fxsplit_backend"}
_SEARCHED_FOR = (torch.Tensor, torch.nn.Module, torch.Generator, torch.optim.Optimizer)


class SavedState(contextlib.ExitStack):
    """On exit, restores the random state and all that the model and its arguments own: tensors,
    generators, attributes, lists and dicts. Only what has changed is written to.

    The values of the tensors in `without` are neither copied nor restored.
    """

    def __init__(
        self, model: Callable[..., Any], *arguments: Any, without: Iterable[torch.Tensor] = ()
    ) -> None:
        super().__init__()
        self._tensors: dict[int, _SavedTensor] = {}
        self.callback(random.setstate, random.getstate())
        self.callback(numpy.random.set_state, numpy.random.get_state())
        self.enter_context(RandomState.of_all_devices())
        self.callback(self._restore_tensors)
        self._owned = list(_reachable([*_used_by(model), *arguments], _parts))
        left_out = set(map(id, without))
        self.add_tensors(item for item in self._owned if id(item) not in left_out)
        self.has_meta_tensors = any(isinstance(x, torch.Tensor) and x.is_meta for x in self._owned)
        for item in self._owned:
            if isinstance(item, torch.Generator):
                self.callback(item.set_state, item.get_state())
            elif isinstance(item, list | dict):
                self.callback(_refill, item, _contents(item))

    def add_tensors(self, items: Iterable[Any]) -> None:
        """Each tensor that is new here is saved for as long as someone else holds it."""
        for item in items:
            is_new = isinstance(item, torch.Tensor) and id(item) not in self._tensors
            if is_new and not torch.nn.parameter.is_lazy(item):
                forget = functools.partial(self._tensors.pop, id(item))
                self._tensors[id(item)] = _SavedTensor(item, forget)

    def _restore_tensors(self) -> None:
        # Of two tensors that share memory, the one that was saved first has the older values.
        for saved in reversed(list(self._tensors.values())):
            saved.restore()
        self._tensors.clear()
        self._owned.clear()


class _SavedTensor:
    def __init__(self, tensor: torch.Tensor, on_death: Callable[[Any], Any]) -> None:
        self._tensor = weakref.ref(tensor, on_death)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            self._place = tensor.data
            self._values = _unexpanded(self._place).clone()
        self._version = None if tensor.is_inference() else version(tensor)
        self._grad = tensor.grad if tensor.is_leaf else None

    def restore(self) -> None:
        tensor = self._tensor()
        if tensor is None:
            return
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            place = _unexpanded(self._place) if _is_plain(tensor) else tensor
            if not _same_bits(place, self._values):
                place.copy_(self._values)
            if _is_plain(tensor) and not _same_place(tensor, self._place):
                tensor.data = self._place
        if self._version is not None and version(tensor) != self._version:
            set_version(tensor, self._version)  # A backward pass that is still to come checks it.
        if tensor.is_leaf and tensor.grad is not self._grad:
            tensor.grad = self._grad


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_plain(tensor) or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def _same_place(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and a.is_set_to(b)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """False also when there is no telling."""
    bits = _BITS.get(a.element_size())
    if bits is None or not _is_plain(a) or a.is_conj() or a.is_neg():
        return a.is_meta  # Which has no values to differ in.
    return torch.equal(a.view(bits), b.view(bits))


def _contents(container: list[Any] | dict[Any, Any]) -> list[Any]:
    if isinstance(container, list):
        return list(container)
    return [part for item in container.items() for part in item]


def _refill(container: list[Any] | dict[Any, Any], contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    if isinstance(container, list):
        container[:] = contents
    else:
        container.clear()
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value


def _reachable(roots: list[Any], parts: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    while roots:
        item = roots.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            yield item
            roots.extend(parts(item))


def _parts(item: Any) -> Iterable[Any]:
    """What an object owns. Functions, classes, and Python's and torch's machinery own nothing."""
    if isinstance(item, torch.Tensor):
        return [item.grad] if item.is_leaf else []
    if isinstance(item, list | tuple | dict):
        return item.values() if isinstance(item, dict) else item
    if isinstance(item, torch.nn.Module | torch.optim.Optimizer):
        return [vars(item)]
    package = (type(item).__module__ or "").partition(".")[0]
    if isinstance(item, type | ModuleType) or package in _NOT_THE_MODELS:
        return []
    return [vars(item)] if hasattr(item, "__dict__") else []


def _used_by(model: Callable[..., Any]) -> list[Any]:
    """The model; for a function, the modules and tensors that it names or closes over."""

    def named(item: Any) -> Iterable[Any]:
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, MethodType):
            return [item.__func__, item.__self__]
        if isinstance(item, FunctionType):
            scope = item.__globals__
            used = [scope[name] for name in item.__code__.co_names if name in scope]
            near = [x for x in used if not isinstance(x, FunctionType) or x.__globals__ is scope]
            return [*near, item.__closure__, item.__defaults__]
        if isinstance(item, CellType):
            with contextlib.suppress(ValueError):  # The cell is empty.
                return [item.cell_contents]
        return _parts(item) if isinstance(item, list | tuple | dict) else []

    found = [item for item in _reachable([model], named) if isinstance(item, _SEARCHED_FOR)]
    return [model, getattr(model, "__self__", None), *found]
