"""What a node computes, read from its operator and from the traced value in `meta["val"]`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.random import draws

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

#: Each row is multiplied by one expert's matrix. transformers traces the second for the first.
GROUPED_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")

#: The key in `meta` that marks a placeholder as a weight.
WEIGHT = "fxsplit_weight"

#: The key in `meta` that marks a placeholder as a KV cache, whose memory its extension may share.
CACHE = "fxsplit_cache"

#: The key in `meta` that marks a placeholder of a backward graph. It is True if no one else holds
#: the tensor, and False for an input of the forward graph, or a view of one.
SAVED = "fxsplit_saved"

#: The key in `meta` for the names of the ATen operators that a plain FX node was seen to call.
OPERATORS = "fxsplit_operators"


def all_nodes(module: GraphModule) -> list[Node]:
    """With those of the graphs that its higher-order operators call."""
    return [
        n for part in module.modules() if isinstance(part, GraphModule) for n in part.graph.nodes
    ]


def is_call(node: Node) -> bool:
    return node.op in ("call_function", "call_method", "call_module")


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The tensors in a node's value, which may be a tuple."""
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_weight(node: Node) -> bool:
    return node.op == "get_attr" or (node.op == "placeholder" and WEIGHT in node.meta)


def has_fixed_layout(node: Node) -> bool:
    """Whether Dynamo guards the whole layout, so that only the address is left to watch."""
    value = value_of(node)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return all(isinstance(_torch.expression(n), int) for n in (*value.shape, *value.stride()))


def unpacked_from(node: Node) -> Node | None:
    """The node whose tuple this `getitem` unpacks, or None for any other node."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return None
    return node.args[0] if isinstance(value_of(node.args[0]), tuple | list) else None


def is_view(node: Node) -> bool:
    """Whether an ATen node only gives another look at its first argument's memory."""
    return makes_view((unpacked_from(node) or node).target)


def makes_view(op: Any) -> bool:
    return isinstance(op, _torch.OpOverload) and (op.is_view or op in _UNMARKED_VIEWS)


_UNMARKED_VIEWS = (torch.ops.aten._unsafe_view.default, torch.ops.aten.unsafe_split.Tensor)


def is_random(node: Node) -> bool:
    """Whether the node draws from torch's generator."""
    return draws(node.target, node.args, node.kwargs)


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in op._schema.arguments]
    return dict(zip(names, _torch.all_arguments(op, args, kwargs), strict=True))


def is_read_beyond(node: Node, count: int) -> bool:
    """Whether the graph may read any but the first `count` of the node's results."""
    return not all(unpacked_from(user) and user.args[1] in range(count) for user in node.users)


def is_custom(node: Node) -> bool:
    """Whether it is a custom, collective or higher-order operator."""
    if isinstance(node.target, _torch.OpOverload):
        return node.target.namespace not in ("aten", "prims")
    return isinstance(node.target, _torch.HigherOrderOperator)


def is_opaque(node: Node) -> bool:
    """Whether it is a custom operator of which fxsplit does not know what it does."""
    return is_custom(node) and str(node.target) not in GROUPED_PRODUCTS


def why_opaque(node: Node) -> str | None:
    """For a higher-order operator, why its insides stay with PyTorch, and what to do about it."""
    name = op_name(node)
    if not name.startswith("higher_order."):
        return None
    name = name.removeprefix("higher_order.")
    found = (reason for starts, reason in _HIGHER_ORDER.items() if name.startswith(starts))
    return next(found, f"{name} is a higher-order operator, and PyTorch runs all that is inside it")


_HIGHER_ORDER = {
    ("cond", "switch"): (
        "it chooses its branch at run time, so PyTorch runs the branches; with torch.where, or a "
        "plain `if`, they reach the engine"
    ),
    ("while_loop", "scan", "associative_scan", "map_impl"): (
        "it is a loop, whose body PyTorch runs; the body of a Python loop reaches the engine"
    ),
    ("flex_attention",): "only Inductor compiles FlexAttention; add 'inductor' to targets",
    ("invoke_subgraph",): (
        "this nested_compile_region writes to an input or has a data-dependent shape; without the "
        "decorator, its operators reach the engine"
    ),
    ("triton_kernel",): "only Inductor compiles a Triton kernel",
}


def acts_on_the_world(node: Node) -> bool:
    """Whether running the node a second time would show: it prints, communicates or mutates."""
    name = _torch.operator_name(node.target) or ""
    return _torch.mutates(node.target) or "c10d" in name or name == "higher_order.with_effects"


def op_name(node: Node) -> str:
    """As in "aten.gelu.default". A wrapped custom operator goes by its own name."""
    if node.op == "call_module":
        assert node.graph.owning_module is not None
        return type(node.graph.owning_module.get_submodule(str(node.target))).__name__
    if isinstance(node.target, _torch.HigherOrderOperator):
        wrapped = list(filter(None, map(_torch.operator_name, node.args[:2])))
        if wrapped:
            return wrapped[0]
    if isinstance(node.target, str):
        return f"Tensor.{node.target}" if node.op == "call_method" else node.target
    module = (getattr(node.target, "__module__", None) or "").lstrip("_")
    name = getattr(node.target, "__name__", type(node.target).__name__)
    return _torch.operator_name(node.target) or f"{module}.{name}".lstrip(".")


def memory_order(tensor: torch.Tensor) -> list[int]:
    """A traced tensor's dimensions from outermost to innermost in memory."""

    def key(dim: int) -> tuple[int, bool]:
        size, stride = tensor.shape[dim], tensor.stride(dim)
        return -_torch.hint(stride), _torch.expression(size) == 1

    return sorted(range(tensor.dim()), key=key)
