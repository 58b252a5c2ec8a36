"""Has a frame's first trace hold for any batch, from 1 up, and for any length."""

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
from fxsplit_backend._torch.symbolic import may_be
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.graph.values import is_tensor, value_of
from fxsplit_backend.serving.generation import axis_of_a_cache

#: As deep as the keys of a KV cache that is inside another, among keyword arguments.
_DEPTH = 7
_NO_INPUTS = (torch.nn.Module, torch.nn.Parameter, type, FunctionType, ModuleType)


def trace_for_all_shapes(frame: frames.Frame, trace: Callable[[], frames.Answer]) -> frames.Answer:
    """A model that cannot be traced that way gets Dynamo's usual trace, or its usual error."""
    try:
        with (
            frames.changing(_axes_in(frame.f_locals, _DEPTH, set())),
            sizes_from_one(),
            shared_sizes.arithmetic_once(),
            shared_sizes.symbols_by_group(axis_of_a_cache),
        ):
            return trace()
    except Exception as error:  # Dynamo lets assertions, among others, through as they are.
        if isinstance(cause := getattr(error, "inner_exception", None), FxsplitError):
            raise cause from None
    return trace()


def _axes_in(
    thing: Any, depth: int, seen: set[int], in_object: bool = False
) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """An image's height and width stay fixed until a second size is seen, since convolutions gain
    from that. So does a 1 that is not the batch: it is there to broadcast."""
    if id(thing) in seen or depth < 0 or isinstance(thing, _NO_INPUTS):
        return
    seen.add(id(thing))
    if isinstance(thing, torch.Tensor):
        if thing.layout is torch.strided and not thing.is_nested and thing.numel():
            is_image = thing.dim() >= 4 and thing.is_floating_point() and not in_object
            others = [] if is_image else [i for i, n in enumerate(thing.shape) if i and n > 1]
            yield thing, [0, *others][: thing.dim()]
        return
    parts: Any = thing.values() if isinstance(thing, Mapping) else thing
    if not isinstance(thing, Mapping | list | tuple):
        parts, in_object = getattr(thing, "__dict__", {}).values(), True
    for part in list(parts):
        yield from _axes_in(part, depth - 1, seen, in_object)


def settle_small_sizes(graph: GraphModule) -> None:
    """A trace for sizes from 1 takes it that `squeeze` meets no 1, and that nothing is empty."""
    if not has_sizes_from_one():
        return
    for node in graph.graph.nodes:
        if "squeeze" in str(node.target).split(".") and is_tensor(node.all_input_nodes[0]):
            shape = value_of(node.all_input_nodes[0]).shape
            dims = node.args[1] if node.args[1:] else range(len(shape))
            if shape and any(may_be(shape[i], 1) for i in ([dims] if type(dims) is int else dims)):
                trace_again_with_sizes_from_two()
    for node in graph.graph.find_nodes(op="placeholder"):
        for size in value_of(node).shape if is_tensor(node) else ():
            if may_be(size, 0):
                bool(size >= 1)  # Asking makes it a guard.
