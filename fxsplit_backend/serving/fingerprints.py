"""Describes Python objects in ways that are equal from one process to the next."""

import enum
import functools
import hashlib
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch

_PLAIN = (bool, int, str, bytes, type(None))


def kind(thing: Any) -> str:
    """Without its module, since a script's classes are in another one once it is imported."""
    return type(thing).__qualname__


def fingerprint(thing: Any) -> Any:
    """Of an object that is equal only to itself, this is no more than its kind."""
    if type(thing) in _PLAIN:
        return repr(thing)
    if isinstance(thing, CodeType):
        return digest(thing)
    if isinstance(thing, FunctionType | MethodType) and hasattr(thing, "__code__"):
        return thing.__code__.co_qualname, digest(thing.__code__)
    if isinstance(thing, type | BuiltinFunctionType):
        return thing.__qualname__
    if isinstance(thing, Mapping):
        return [(fingerprint(key), fingerprint(value)) for key, value in thing.items()]
    if isinstance(thing, tuple | list):
        return kind(thing), *map(fingerprint, thing)
    if isinstance(thing, set | frozenset):
        return sorted(map(repr, map(fingerprint, thing)))
    has_a_value = type(thing).__eq__ is not object.__eq__ or isinstance(thing, enum.Enum)
    return repr(thing) if has_a_value and not isinstance(thing, torch.Tensor) else kind(thing)


def key_like(mapping: Mapping[Any, Any], wanted: Any) -> Any:
    return next(key for key in mapping if fingerprint(key) == wanted)


@functools.lru_cache(maxsize=4096)
def digest(code: CodeType) -> str:
    """Of what it does, and not of where it stands."""
    parts = code.co_code, code.co_names, code.co_varnames, fingerprint(code.co_consts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def layout(tensor: torch.Tensor, changing: tuple[bool, ...]) -> tuple[Any, ...]:
    """`changing` marks the sizes, and then the strides, to leave out."""
    numbers = _without(changing, tensor.shape, tensor.stride())
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    takes_gradient = tensor.requires_grad and torch.is_grad_enabled()
    oddity = not is_plain or takes_gradient or tensor.is_conj() or tensor.is_neg()
    return tensor.dtype, tensor.device, numbers, oddity


@functools.lru_cache(maxsize=64)  # A model's dozens of caches are alike.
def _without(
    changing: tuple[bool, ...], shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int | None, ...]:
    numbers = (*shape, *strides)
    if len(numbers) != len(changing):
        return numbers
    return tuple(None if skip else n for skip, n in zip(changing, numbers, strict=True))
