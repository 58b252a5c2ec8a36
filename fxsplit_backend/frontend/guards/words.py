"""Guarded values and their paths, in words for a message."""

import re
import reprlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxsplit_backend.frontend.guards.describe import PLAIN
from fxsplit_backend.frontend.guards.kinds import Layout


def plainly(text: str) -> str:
    """With Dynamo's paths as their owner would write them."""
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    text = re.sub(r"G\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", "."), text)
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", text).rstrip(".")


def in_words(value: Any) -> str:
    kind = type(value)
    if kind is Layout:
        words = f"{value.dtype} {list(value.sizes)} with strides {list(value.strides)}"
        words = f"{words.removeprefix('torch.').replace('None', 'any')} on {value.device}"
        odd = value.kind not in (torch.Tensor, torch.nn.Parameter)
        return (
            words + f" (a {value.kind.__name__})" * odd + " (requires_grad)" * value.requires_grad
        )
    if kind is CodeType:
        return value.co_qualname
    if issubclass(kind, type | FunctionType | ModuleType):
        return value.__name__
    if kind in (tuple, list, set, frozenset):
        items = list(map(in_words, list(value)[:8])) + ["..."] * (len(value) > 8)
        return f"[{', '.join(items if kind in (tuple, list) else sorted(items))}]"
    if kind in PLAIN or kind.__module__ == "torch":
        return reprlib.repr(value)
    return getattr(value, "__qualname__", None) or f"a {kind.__name__}"
