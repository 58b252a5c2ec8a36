"""Reads strides as torch does, and takes back Dynamo's guards on those that a graph ignores."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import TrackedFake


def drop_stride_guards(graph: GraphModule, positions: Sequence[int]) -> None:
    """Has the trace under way serve these arguments whatever their offsets and outer two strides.

    Otherwise a KV cache with spare room would need other graphs than a dense one.
    """
    placeholders = graph.graph.find_nodes(op="placeholder")
    if not all("grapharg" in placeholders[i].meta for i in positions):  # It is not Dynamo's.
        return
    output: Any = InstructionTranslator.current_tx().output
    sources = {placeholders[i].meta["grapharg"].source for i in positions}
    before, kept = _symbols(output.tracked_fakes), []
    for tracked in output.tracked_fakes:
        if tracked.source not in sources or not all(map(_is_plain, tracked.fake.shape)):
            kept.append(tracked)
            continue
        for axis, size in enumerate(tracked.fake.shape):
            if isinstance(size, torch.SymInt):
                source = TensorPropertySource(tracked.source, TensorProperty.SIZE, axis)
                kept.append(TrackedFake(size, source, None))
        layout = output.input_source_to_sizes_strides[tracked.source]
        layout["stride"] = (None, None, *layout["stride"][2:])
    output.tracked_fakes[:] = kept
    gone, guards = before - _symbols(kept), output.shape_env.guards
    guards[:] = [guard for guard in guards if gone.isdisjoint(guard.expr.free_symbols)]


def _is_plain(size: Any) -> bool:
    return not isinstance(size, torch.SymInt) or size.node.expr.is_Atom


def _symbols(tracked: Iterable[TrackedFake]) -> set[Any]:
    """Also those that have been replaced by others."""
    numbers = (
        number
        for fake in (each.fake for each in tracked)
        for number in (_numbers(fake) if isinstance(fake, torch.Tensor) else [fake])
    )
    nodes = [number.node for number in numbers if isinstance(number, torch.SymInt)]
    return {symbol for node in nodes for e in (node._expr, node.expr) for symbol in e.free_symbols}


def _numbers(tensor: torch.Tensor) -> Sequence[Any]:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset()) if is_strided else ()


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    """Channels-last for strides that a convolution would keep so, and otherwise contiguous."""
    if tensor.dim() not in (4, 5) or tensor.stride(1) > tensor.stride(-1):  # torch's test is slow.
        return torch.contiguous_format
    return suggest_memory_format(tensor)
