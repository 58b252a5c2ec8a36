"""torch's own definitions, in simpler operators, of the operators that have no rule.

Tracing a definition may add guards, so it has to happen during planning, while Dynamo still takes
them. Lowering sees a copy of the node, and finds the definition again by the node's signature.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import SYMBOLIC, value_of


@dataclass(frozen=True, eq=False)
class _Definition:
    module: GraphModule | None


#: A definition lives as long as any graph that has asked for it.
_by_signature: weakref.WeakValueDictionary[Hashable, _Definition] = weakref.WeakValueDictionary()
_by_graph: weakref.WeakKeyDictionary[Graph, set[_Definition]] = weakref.WeakKeyDictionary()


def definition_of(node: Node) -> GraphModule | None:
    """Traced once for all nodes like this one."""
    signature = _signature(node)
    definition = _by_signature.get(signature)
    if definition is None:
        try:
            definition = _Definition(_torch.decompose(node))
        except Exception:  # A definition may reject arguments in any way it likes.
            definition = _Definition(None)
        _by_signature[signature] = definition
    _by_graph.setdefault(node.graph, set()).add(definition)
    return definition.module


def _signature(node: Node) -> Hashable:
    """A symbol means something only within one trace, which its fake mode stands for."""
    inputs = node.all_input_nodes

    def describe(source: Node) -> Any:
        value = value_of(source)
        if isinstance(value, torch.Tensor):
            value = value.dtype, value.shape, value.stride(), value.storage_offset()
        return inputs.index(source), value, isinstance(value, SYMBOLIC)

    arguments = repr(map_arg((node.args, dict(node.kwargs)), describe))
    return _torch.fake_mode_of(node), node.target, arguments
