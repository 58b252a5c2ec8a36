"""Computes ratios of sizes, such as an interpolation's scale, from the graph's inputs.

Engines have no float64, so Python has to compute them. One that is read off a computed tensor would
cut the graph there. Every size that does not depend on data is an expression of the inputs' sizes,
and in that form it can be worked out before the first piece.
"""

import functools
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend._torch.symbolic import expression, last_step
from fxsplit_backend.graph.sizes import find_sizes, reads_shape
from fxsplit_backend.graph.values import is_call, value_of


def scales_from_inputs(module: GraphModule) -> None:
    graph, sizes = module.graph, find_sizes(module.graph)
    if not any(isinstance(value_of(node), torch.SymFloat) for node in sizes):
        return
    #: The sizes that wait for a computed tensor, and the others by their expressions.
    late: set[Node] = set()
    early: dict[Any, Node] = {}

    def from_inputs(term: Any, user: Node) -> Any:
        if isinstance(term, int) or term in early:
            return early.get(term, term)
        if (step := last_step(term)) is None:
            return None
        operands = [from_inputs(operand, user) for operand in step[1]]
        if None in operands:
            return None
        early[term] = functools.reduce(functools.partial(_call, step[0], user), operands)
        return early[term]

    for node in [each for each in graph.nodes if each in sizes]:
        if isinstance(value_of(node), torch.SymFloat):
            for source in [each for each in node.all_input_nodes if each in late]:
                if isinstance(found := from_inputs(expression(value_of(source)), node), Node):
                    node.replace_input_with(source, found)
                    _erase_if_unused(source, late)
        sources = node.all_input_nodes
        if (reads_shape(node) and is_call(sources[0])) or not late.isdisjoint(sources):
            late.add(node)
        elif not isinstance(term := expression(value_of(node)), int):
            early.setdefault(term, node)
    module.recompile()


def _call(function: Any, user: Node, *operands: Any) -> Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(function, operands)
    values = (value_of(each) if isinstance(each, Node) else each for each in operands)
    node.meta = {**user.meta, "val": function(*values)}
    return node


def _erase_if_unused(node: Node, late: set[Node]) -> None:
    if node in late and not node.users:
        late.remove(node)
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_if_unused(source, late)
