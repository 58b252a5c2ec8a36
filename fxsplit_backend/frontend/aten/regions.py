"""Puts a copy of each `nested_compile_region` where it is called.

Dynamo and AOTAutograd have then traced it once, and an engine still sees the whole model.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch

_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


def inline_regions(module: GraphModule) -> None:
    calls: dict[Any, list[Node]] = defaultdict(list)
    for node in module.graph.nodes:
        if _torch.operator_name(node.target) == "higher_order.invoke_subgraph":
            calls[module.get_submodule(node.args[0].target)].append(node)
    for region, its_calls in calls.items():
        inline_regions(region)
        # A size that is read from data has one symbol in the region, and another for each call.
        if not any(node.meta.get("unbacked_bindings") for node in region.graph.nodes):
            around = {key for c in its_calls for name in _STACKS for key in c.meta.get(name, ())}
            for call in its_calls:
                _inline(module, call, region, around)
    if calls:
        module.delete_all_unused_submodules()
        module.recompile()


def _inline(module: GraphModule, call: Node, region: GraphModule, around: set[str]) -> None:
    graph = module.graph
    holder: Any = call.args[0]
    copies: dict[Node, Any] = dict(
        zip(region.graph.find_nodes(op="placeholder"), call.args[2:], strict=True)
    )
    with graph.inserting_before(call):
        for node in region.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
                for name in filter(node.meta.__contains__, _STACKS):
                    copy.meta[name] = _moved(node.meta[name], call.meta.get(name, {}), around)
                if node.op == "get_attr":
                    copy.target = f"{holder.target}_{node.target}".replace(".", "_")
                    _adopt(module, copy.target, operator.attrgetter(node.target)(region))
    results: Any = torch.fx.map_arg(region.graph.output_node().args[0], copies.__getitem__)
    items = {item: results[item.args[1]] for item in call.users}  # Some are numbers, or None.
    for user in [user for item in items for user in item.users]:
        user.args, user.kwargs = torch.fx.map_arg(
            (user.args, user.kwargs), lambda n: items.get(n, n)
        )
    for node in (*items, call):
        graph.erase_node(node)
    if not holder.users:
        graph.erase_node(holder)


def _adopt(module: GraphModule, name: str, attribute: Any) -> None:
    if isinstance(attribute, torch.Tensor):
        module.register_buffer(name, attribute)
    else:
        setattr(module, name, attribute)


def _moved(stack: dict[str, Any], of_call: dict[str, Any], around: set[str]) -> dict[str, Any]:
    """The region's nodes name the modules of the call that was traced: "layers.0.mlp" for all."""
    traced, actual = (
        next((path for key, (path, _) in reversed(each.items()) if key in around), "")
        for each in (stack, of_call)
    )
    if traced == actual:
        return stack
    inner = {key: entry for key, entry in stack.items() if key not in around}
    return of_call | {
        f"{actual}:{key}": (actual + path[len(traced) :], kind)
        if path.startswith(f"{traced}.")
        else (path, kind)
        for key, (path, kind) in inner.items()
    }
