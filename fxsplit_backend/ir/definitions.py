"""torch's own definitions, in simpler operators, of the operators that have no rule.

Tracing a definition may add guards, so it has to happen during planning, while Dynamo still takes
them. Lowering sees a copy of the node, and finds the definition again by the node's signature.
"""

import copy
import weakref
from collections.abc import Callable, Hashable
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
_operators: set[Any] = set()
#: The key in `meta` for a node's definition, where its signature would not find that.
_ATTACHED = "fxsplit_definition"


def attach_definitions(graph: Graph) -> None:
    """Puts the known definitions into the nodes' `meta`, so that a copy or a file has them too."""
    for node in graph.nodes:
        if node.target in _operators and _ATTACHED not in node.meta:
            definition = _by_signature.get(_signature(node))
            if definition and definition.module:
                attach_definitions(definition.module.graph)
                node.meta = {**node.meta, _ATTACHED: definition.module}


def change_values(graph: Graph, change: Callable[[Any], Any]) -> None:
    """Changes each traced value, also in the definitions, so that none has to be traced anew."""
    attach_definitions(graph)
    changed: dict[GraphModule, GraphModule] = {}
    values = {id(value_of(node)): value_of(node) for node in graph.nodes}  # Like layers share them.
    new = {number: _torch.tree_map(change, value) for number, value in values.items()}
    for node in graph.nodes:
        node.meta = {**node.meta, "val": new[id(value_of(node))]}
        if module := node.meta.get(_ATTACHED):
            if module not in changed:
                changed[module] = copy.deepcopy(module)
                change_values(changed[module].graph, change)
            node.meta[_ATTACHED] = changed[module]


def definition_of(node: Node) -> GraphModule | None:
    """Traced once for all nodes like this one."""
    attached: GraphModule | None = node.meta.get(_ATTACHED)
    # A cut may have merged two sizes that were arguments of their own.
    if attached and len(attached.graph.find_nodes(op="placeholder")) == len(node.all_input_nodes):
        return attached
    signature = _signature(node)
    definition = _by_signature.get(signature)
    if definition is None:
        try:
            definition = _Definition(_torch.decompose(node))
        except Exception:  # A definition may reject arguments in any way it likes.
            definition = _Definition(None)
        _by_signature[signature] = definition
        _operators.add(node.target)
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
