"""Chooses which sizes are symbolic in a frame's trace, so that one trace serves many shapes."""

import re
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch import frames, shared_sizes
from fxsplit_backend._torch.sizes_from_one import (
    has_sizes_from_one,
    sizes_from_one,
    trace_again_with_sizes_from_two,
)
from fxsplit_backend._torch.symbolic import expression, may_be
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.frontend.copyable import finding_copyable
from fxsplit_backend.graph.values import is_tensor, value_of
from fxsplit_backend.kv_cache.nodes import lengths_from_zero

#: As deep as the keys of a KV cache that is inside another, among keyword arguments.
_DEPTH = 7
_NO_INPUTS = (torch.nn.Module, torch.nn.Parameter, type, FunctionType, ModuleType)


def trace_with_sizes(
    frame: frames.Frame, trace: Callable[[], frames.Answer], dynamic: bool | None
) -> frames.Answer:
    """Trace a frame for any batch from 1 up and any length, or as `accelerate`'s `dynamic` says.

    A model that cannot be traced that way gets Dynamo's usual trace, or its usual error.
    """
    with finding_copyable(frame.f_locals):
        return _trace(frame, trace, dynamic)


def _trace(
    frame: frames.Frame, trace: Callable[[], frames.Answer], dynamic: bool | None
) -> frames.Answer:
    if dynamic is False:
        with frames.with_fixed_sizes():
            return trace()
    try:
        with (
            frames.changing(_axes_in(frame.f_locals, bool(dynamic), _DEPTH, set())),
            frames.changing_integers(_integers_in("L", frame.f_locals, bool(dynamic), _DEPTH)),
            sizes_from_one(_is_an_open_length),
            shared_sizes.arithmetic_once(),
            shared_sizes.symbols_by_group(_axis_of_a_cache),
        ):
            return trace()
    except Exception as error:  # Dynamo lets assertions, among others, through as they are.
        if isinstance(cause := getattr(error, "inner_exception", None), FxsplitError):
            raise cause from None
    return trace()


def _axes_in(
    thing: Any, frees_images: bool, depth: int, seen: set[int]
) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Each input tensor, with the axes that are to be symbolic.

    A 1 that is not the batch stays fixed: it is there to broadcast. Unless it `frees_images`, so do
    an image's height and width until a second size is seen, since convolutions gain from that.
    """
    if id(thing) in seen or depth < 0 or isinstance(thing, _NO_INPUTS):
        return
    seen.add(id(thing))
    if isinstance(thing, torch.Tensor):
        if thing.layout is not torch.strided or thing.is_nested:
            return
        if thing.numel() or (frees_images and _is_a_blank_cache(thing)):
            is_fixed = thing.dim() >= 4 and thing.is_floating_point() and not frees_images
            others = [] if is_fixed else [i for i, n in enumerate(thing.shape) if i and n != 1]
            yield thing, [0, *others][: thing.dim()]
        return
    parts: Any = thing.values() if isinstance(thing, Mapping) else thing
    if not isinstance(thing, Mapping | list | tuple):
        # What has four axes inside an object is a KV cache, and no image.
        parts, frees_images = _attributes(thing).values(), True
    for part in list(parts):
        yield from _axes_in(part, frees_images, depth - 1, seen)


def _is_a_blank_cache(tensor: torch.Tensor) -> bool:
    return [size > 0 for size in tensor.shape] == [True, True, False, True]


def _integers_in(path: str, thing: Any, are_sizes: bool, depth: int) -> Iterator[str]:
    """The paths of the integers that are to be symbolic, such as "L['kwargs']['height']".

    Those are the counts of a KV cache's positions, and any above 1 if they `are_sizes`.
    """
    if type(thing) is int and thing > 1 and are_sizes:
        yield path
    elif depth and type(thing) in (dict, list, tuple, torch.Size):
        for key, part in list(thing.items() if type(thing) is dict else enumerate(thing)):
            if type(key) is int or (type(key) is str and key.isidentifier()):
                yield from _integers_in(f"{path}[{key!r}]", part, are_sizes, depth - 1)
    elif type(layers := _attributes(thing).get("layers")) is list:
        for index, layer in enumerate(layers):
            if type(_attributes(layer).get("cumulative_length")) is int:
                yield f"{path}.layers[{index}].cumulative_length"


def _attributes(thing: Any) -> Mapping[str, Any]:
    return {} if isinstance(thing, _NO_INPUTS) else getattr(thing, "__dict__", {})


def _is_an_open_length(path: str) -> bool:
    """Whether it leads to the length of a KV cache that may be blank or filled."""
    return re.search(r"\.layers\[\d+\]\.past_(keys|values)\.size\(\)\[2\]$", path) is not None


def _axis_of_a_cache(path: str) -> str | None:
    """What a size of a KV cache's keys or values goes by, whichever layer they belong to."""
    axis, count = re.subn(r"\.layers\[\d+\]\.(past_)?(keys|values)(?=\.size\(\)\[\d\]$)", "", path)
    return axis if count else None


def settle_small_sizes(graph: GraphModule) -> None:
    """A trace for sizes from 1 takes it that `squeeze` meets no 1, and that nothing is empty but
    a KV cache that a prompt extends."""
    if not has_sizes_from_one():
        return
    for node in graph.graph.nodes:
        if "squeeze" in str(node.target).split(".") and is_tensor(node.all_input_nodes[0]):
            shape = value_of(node.all_input_nodes[0]).shape
            dims = node.args[1] if node.args[1:] else range(len(shape))
            if shape and any(may_be(shape[i], 1) for i in ([dims] if type(dims) is int else dims)):
                trace_again_with_sizes_from_two()
    from_zero = lengths_from_zero(graph.graph)
    for node in graph.graph.find_nodes(op="placeholder"):
        for size in value_of(node).shape if is_tensor(node) else ():
            if may_be(size, 0) and expression(size) not in from_zero:
                bool(size == 0)  # Asking makes it a guard.
