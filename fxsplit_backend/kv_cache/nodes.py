"""Finds KV caches: inputs that a graph does nothing with but extend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.symbolic import conditions_on
from fxsplit_backend.graph.values import CACHE, is_view, is_weight, tensors_of, value_of

_aten = torch.ops.aten
_CAT, _SIZE, _WINDOW = _aten.cat.default, _aten.sym_size.int, _aten.slice.Tensor


def mark_caches(graph: Graph) -> list[int]:
    """In an inference graph. A cache is [batch, head, position, feature]. Gives their positions."""
    for cat in graph.find_nodes(op="call_function", target=_CAT):
        parts: Any = cat.args[0]
        if len(parts) == 2 and cat.args[1:] in ((2,), (-2,)) and _extends(cat, *parts):
            parts[0].meta[CACHE] = True
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if CACHE in node.meta]


def _extends(cat: Node, past: Node, new: Node) -> bool:
    if past.op != "placeholder" or is_weight(past) or past is new:
        return False
    old, added = value_of(past), value_of(new)
    if not (old.layout is torch.strided and old.dim() == 4 and old.dtype is added.dtype):
        return False
    is_alone = all(user is cat or user.target is _SIZE for user in past.users)
    return is_alone and old.is_cpu and _torch.expression(old.stride(3)) == 1


def is_a_step(graph: Graph) -> bool:
    """Whether it extends a cache by a single position, or writes one of a static cache."""
    cats = graph.find_nodes(op="call_function", target=_CAT)
    added = [cat.all_input_nodes[1] for cat in cats if CACHE in cat.all_input_nodes[0].meta]
    writes: list[Any] = graph.find_nodes(op="call_function", target=_aten.index_copy.default)
    for old, axis, _, rows in (write.args for write in writes):
        if old.op == "placeholder" and axis == 2 and value_of(rows).dim() == 4:
            added.append(rows)
    return any(_torch.expression(value_of(new).shape[2]) == 1 for new in added)


def lengths_from_zero(graph: Graph) -> set[Any]:
    """The symbolic lengths of a prompt's caches that may be 0, since that empties nothing else."""
    caches = [node for node in graph.find_nodes(op="placeholder") if CACHE in node.meta]
    if not caches or is_a_step(graph):
        return set()
    sizes: dict[Any, Any] = {
        _torch.expression(size): size
        for node in graph.nodes
        for tensor in tensors_of(node)
        for axis, size in enumerate(() if tensor.is_nested else tensor.shape)
        if isinstance(size, torch.SymInt) and not (axis == 2 and CACHE in node.meta)
    }
    lengths = {_torch.expression(value_of(cache).shape[2]) for cache in caches}
    zeros = {length: 0 for length in lengths if getattr(length, "is_Symbol", False)}
    known = conditions_on(list(sizes.values()))[0] | zeros if sizes else zeros
    return set(zeros) if all(_torch.evaluate(size, known) for size in sizes) else set()


def free_of_strides(piece: Sequence[Node]) -> set[str]:
    """The extended caches that leave the piece only for the caller, whole or as a window. Nothing
    in the graph depends on their strides."""
    cats = [n for n in piece if n.target is _CAT and CACHE in n.all_input_nodes[0].meta]
    if not cats:
        return set()
    sizes = (user for node in piece for user in node.users if user.target is _SIZE)
    inside = {*piece, *sizes}
    leaving: set[Node] = set()
    free: set[Node] = set()
    for node in reversed(piece):
        outside = [user for user in node.users if user not in inside]
        views = [user for user in node.users if user in leaving and is_view(user)]
        if outside or views:
            leaving.add(node)
        stays = all(user.op == "output" for user in outside)
        if stays and all(view.target is _WINDOW and view in free for view in views):
            free.add(node)
    return {cat.name for cat in cats if cat in free}
