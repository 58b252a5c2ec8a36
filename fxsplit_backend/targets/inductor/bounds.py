"""Keeps indices in range inside Inductor's code for the CPU.

That code checks an index by throwing, which ends the process from inside an OpenMP region, and it
counts a negative index from the end even where eager raises. So each index is clamped before it is
used, and the graph gains a last result that says whether any had to be.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import op_name, tensors_of

aten = torch.ops.aten


@dataclass(frozen=True)
class _Indexing:
    """Where an operator takes its index, and from all its arguments, the size that bounds it."""

    position: int
    size: Callable[..., Any]
    from_the_end: bool = False
    #: The position of an argument that names one more legal index.
    ignored: int | None = None


def _along_dim(tensor: Tensor, dim: int, *_: Any) -> Any:
    return tensor.shape[dim] if tensor.dim() else 1


def _classes(scores: Tensor, *_: Any) -> Any:
    return scores.shape[min(1, scores.dim() - 1)]


_INDEXING: dict[Any, _Indexing] = {
    aten.embedding: _Indexing(1, lambda weight, *_: weight.shape[0]),
    aten.take: _Indexing(1, lambda tensor, *_: tensor.numel(), from_the_end=True),
    aten.index_fill: _Indexing(2, _along_dim, from_the_end=True),
    aten.nll_loss_forward: _Indexing(1, _classes, ignored=4),
    aten.nll_loss2d_forward: _Indexing(1, _classes, ignored=4),
    **dict.fromkeys(
        (
            *(aten.index_select, aten.index_add, aten.index_copy, aten.index_reduce),
            *(aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce),
        ),
        _Indexing(2, _along_dim),
    ),
}
_SUBSCRIPTS = (aten.index, aten.index_put)
_UNGUARDED = ("aten.max_unpool", "aten.multi_margin_loss.", "aten.multilabel_margin_", "aten.put.")


def unguarded_index(node: Node) -> str | None:
    if op_name(node).startswith(_UNGUARDED) and _on_cpu(node):
        return "Inductor would crash the process on an index out of range"
    return None


def guard_indices(module: GraphModule) -> bool:
    """Whether the module uses indices. If so, its last result now says whether one was bad."""
    graph, flags = module.graph, []
    for node in list(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if (packet not in _INDEXING and packet not in _SUBSCRIPTS) or not _on_cpu(node):
            continue
        with graph.inserting_before(node):
            arguments = _torch.all_arguments(node.target, node.args, node.kwargs)
            if packet in _SUBSCRIPTS:
                position = 1
                pair = graph.call_function(_clamp_subscripts, tuple(arguments[:2]))
            else:
                position = _INDEXING[packet].position
                pair = graph.call_function(_clamp_index, (node.target, *arguments))
            node.update_arg(position, graph.call_function(operator.getitem, (pair, 0)))
            flags.append(graph.call_function(operator.getitem, (pair, 1)))
    if flags:
        output = graph.output_node()
        results: Any = output.args[0]
        with graph.inserting_before(output):
            output.args = ((*results, graph.call_function(_any_of, (flags,))),)
        module.recompile()
    return bool(flags)


def _on_cpu(node: Node) -> bool:
    return any(tensor.is_cpu for tensor in tensors_of(node))


def _any_of(flags: list[Tensor]) -> Tensor:
    return torch.stack(flags).any()


def _clamp_index(op: Any, *args: Any) -> tuple[Tensor, Tensor]:
    rule = _INDEXING[op.overloadpacket]
    index, size = args[rule.position], rule.size(*args)
    safe = index.clamp(-size if rule.from_the_end else 0, size - 1)
    if rule.ignored is not None:
        safe = torch.where(index == args[rule.ignored], index, safe)
    return safe, (safe != index).any()


def _clamp_subscripts(tensor: Tensor, indices: list[Tensor | None]) -> tuple[list[Any], Tensor]:
    clamped, flags, dim = list(indices), [torch.zeros((), dtype=torch.bool)], 0
    for position, index in enumerate(indices):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None:
            safe = clamped[position] = index.clamp(-tensor.shape[dim], tensor.shape[dim] - 1)
            flags.append((safe != index).any())
        dim += 1
    return clamped, _any_of(flags)
