"""Guarded values, and how they differ from those of a trace, in words for a message."""

import reprlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxsplit_backend.frontend.guards.conditions import other_layout
from fxsplit_backend.frontend.guards.describe import PLAIN
from fxsplit_backend.frontend.guards.kinds import Layout
from fxsplit_backend.frontend.guards.paths import Given, Paths, paths_in

#: What is kept of a guarded value for a message. A layout has the name of its class.
Summary = str | Layout


def summary_of(value: Any) -> Summary:
    return value._replace(kind=value.kind.__name__) if type(value) is Layout else _in_words(value)


def _in_words(value: Any) -> str:
    kind = type(value)
    if kind is CodeType:
        return value.co_qualname
    if issubclass(kind, type | FunctionType | ModuleType):
        return "None" if value is type(None) else value.__name__
    if kind in (tuple, list, set, frozenset):
        items = list(map(_in_words, list(value)[:8])) + ["..."] * (len(value) > 8)
        return f"[{', '.join(items if kind in (tuple, list) else sorted(items))}]"
    if issubclass(kind, torch.Tensor):
        return "a tensor"
    if kind is torch.device:
        return str(value)
    if kind in PLAIN or kind.__module__ == "torch":
        return reprlib.repr(value)
    return getattr(value, "__qualname__", None) or f"a {kind.__name__}"


def change(subject: str, now: Summary, then: Summary) -> str:
    """A `subject` with "{now}" in it is a statement, and the values are its truth."""
    if "{now}" in subject:
        return subject.replace("{now}", "now" if now == "True" else "no longer")
    if isinstance(then, Layout):
        is_tensor = isinstance(now, Layout)
        return _of_tensors(subject, now, then) if is_tensor else f"{subject} is no longer a tensor"  # type: ignore[arg-type]
    if now == then:
        return f"{subject}, {now}, has changed"
    return f"{subject} is {now}, and was {then}"


def _of_tensors(name: str, now: Layout, then: Layout) -> str:
    for lead, field in (("a ", "kind"), ("", "dtype"), ("on ", "device")):
        new, old = (str(getattr(each, field)).removeprefix("torch.") for each in (now, then))
        if new != old:
            return f"{name} is {lead}{new}, and was {lead}{old}"
    if now.requires_grad != then.requires_grad:
        return f"{name} {'now' if now.requires_grad else 'no longer'} requires gradients"
    if len(now.sizes) != len(then.sizes):
        axes = "1 axis" if len(now.sizes) == 1 else f"{len(now.sizes)} axes"
        return f"{name} has {axes}, and the graph is for {len(then.sizes)}"
    for axis, (size, traced) in enumerate(zip(now.sizes, then.sizes, strict=True)):
        if size != traced:
            return f"{name} has size {size} on axis {axis}, and the graph is for {traced}"
    is_of_its_kind = now.dispatch_keys == then.dispatch_keys and now.strides != then.strides
    return other_layout(name) if is_of_its_kind else f"{name} is another kind of tensor"


def other_arguments(now: Given, then: Given) -> str | None:
    """Which argument one call has and the other has not, or has in another way."""
    new, old = (dict.fromkeys((*call.by_position, *call.by_keyword)) for call in (now, then))
    for name in new | old:
        if name not in old or name not in new:
            return f"{name} is given, and was not" if name in new else f"{name} is no longer given"
        if (is_keyword := name in now.by_keyword) != (name in then.by_keyword):
            ways = ("position", "keyword")
            return f"{name} is given by {ways[is_keyword]}, and was by {ways[not is_keyword]}"
    return None


def other_setting(names: list[str]) -> str:
    """Those of torch's settings that differ, as Dynamo names them."""
    if "grad_mode" in names:
        return (
            "gradients are on, and were off"
            if torch.is_grad_enabled()
            else "gradients are off, and were on"
        )
    return f"torch's setting of {' and '.join(names)} differs"


def complaint_in_words(complaint: str, paths: Paths) -> str:
    """Of Dynamo's text, which is free in form, only the paths and a few words can be relied on."""
    if "Duplicate tensor" in complaint or "no_aliasing" in complaint:
        return "two of its inputs are now one tensor"
    if "overlapping" in complaint:
        return "its inputs share memory in another way"
    names = map(paths.name, paths_in(complaint))
    return f"{next(names, 'one of the modes of torch')} has changed"
