"""Gives threads that compiled the same graph at once a single compiled graph.

Each thread that misses Dynamo's cache compiles, even if another filled the cache while it waited
for the lock. Eight first requests would otherwise cost eight engines, seven of them idle, and use
up Dynamo's recompile limit, after which every new shape runs in eager.
"""

import operator
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.dynamo_cache import spare_one_recompile
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.graph.origin import modules_of
from fxsplit_backend.graph.values import is_weight, value_of

Compiled = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class _Origin:
    """Each of `racers` may have been waiting for the lock, once. A later miss is no race."""

    thread: int
    racers: set[int]
    circumstances: tuple[Any, ...]
    graph: GraphModule


_origins: weakref.WeakKeyDictionary[Compiled, _Origin] = weakref.WeakKeyDictionary()


def compile_once(graph: GraphModule, compile_graph: Callable[[], Compiled]) -> Compiled:
    """What another thread made of an equal graph, or else `compile_graph()`."""
    context = _torch.compile_context()
    if context is None:
        return compile_graph()
    circumstances = weakref.ref(context), torch.get_num_threads(), _torch.size_assumptions()
    thread = threading.get_ident()
    for compiled, origin in list(_origins.items()):
        rival = origin.thread != thread and origin.circumstances == circumstances
        if rival and _description(origin.graph) == _description(graph):
            if thread in origin.racers:
                origin.racers.remove(thread)
                spare_one_recompile()
            return compiled
    compiled = compile_graph()
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("fxsplit-")}
    _origins[compiled] = _Origin(thread, sys._current_frames().keys() - ours, circumstances, graph)
    return compiled


def _description(graph: GraphModule) -> list[Any]:
    return [
        (
            node.format_node(),
            node.stack_trace,
            modules_of(node),
            is_weight(node),
            _data(graph, node),
        )
        for node in graph.graph.nodes
    ]


def _data(graph: GraphModule, node: Node) -> Any:
    if node.op != "get_attr":
        return _torch.tree_map(_traits, value_of(node))
    attribute = operator.attrgetter(str(node.target))(graph)
    if isinstance(attribute, GraphModule):
        return _description(attribute)
    if type(attribute) is not torch.Tensor:
        return id(attribute)
    with without_modes():  # The backend runs under a fake mode.
        return _traits(attribute), str(attribute.tolist())


def _traits(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return str((value.dtype, value.device, value.shape, value.stride(), value.storage_offset()))
    return str(value)
