"""What the host calls in the place of operators that do not serve as a graph has them."""

import copy
import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from fxsplit_backend._torch import flex
from fxsplit_backend._torch.symbolic import expression, hint, is_dense

aten = torch.ops.aten
T = TypeVar("T")


def once_per_module(compute: Callable[[GraphModule], T]) -> Callable[[GraphModule], T]:
    """Caches a fact about a module that no longer changes, for as long as the module lives.

    The fact must hold no node, which would keep the module alive.
    """
    known = weakref.WeakKeyDictionary[GraphModule, T]()

    @functools.wraps(compute)
    def cached(module: GraphModule) -> T:
        if module not in known:
            known[module] = compute(module)
        return known[module]

    return cached


@once_per_module
def host_targets(module: GraphModule) -> list[Any]:
    """For each node, the target that the host calls."""
    orders: dict[Hashable, list[int] | None] = {}  # Asking a symbolic tensor takes long.
    targets = []
    for node in module.graph.nodes:
        target, order = _STAND_INS.get(node.target, node.target), None
        if _layout_matters(node):
            traced = node.meta["val"]
            if (layout := tuple(map(expression, (*traced.shape, *traced.stride())))) not in orders:
                orders[layout] = _order_of_axes(traced)
            order = orders[layout]
        targets.append(target if order is None else _laid_out_in(order, target))
    return targets


def for_the_host(module: GraphModule) -> GraphModule:
    """The same nodes, each with the target that the host calls. It is made once for a module."""
    return _with_the_hosts_targets(module) or module


@once_per_module
def _with_the_hosts_targets(module: GraphModule) -> GraphModule | None:
    """None for a module that serves as it is."""
    targets = host_targets(module)
    if targets == [node.target for node in module.graph.nodes]:
        return None
    graph = copy.deepcopy(module.graph)
    for node, target in zip(graph.nodes, targets, strict=True):
        node.target = target
    return GraphModule(module, graph)


def _layout_matters(node: Node) -> bool:
    """Whether it makes a new strided tensor, whose users may care about its layout."""
    maker: Any = node.args[0] if node.target is operator.getitem else node
    op, traced = getattr(maker, "target", None), node.meta.get("val")
    if not isinstance(op, OpOverload) or op.is_view or op._schema.is_mutable:
        return False
    if not isinstance(traced, Tensor) or traced.layout != torch.strided or traced.is_nested:
        return False
    return not all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users)


def _order_of_axes(traced: Tensor) -> list[int] | None:
    """From the outermost in memory, if the tensor is dense and could have another order."""
    sizes, strides = (list(map(expression, each)) for each in (traced.shape, traced.stride()))
    order = sorted(range(traced.dim()), key=lambda axis: -hint(traced.stride(axis)))
    long = [axis for axis in order if sizes[axis] != 1]
    # Proving it takes torch's solver milliseconds, so the plain case is seen first.
    inner = [math.prod(sizes[axis] for axis in long[i + 1 :]) for i in range(len(long))]
    is_plain = inner == [strides[axis] for axis in long]
    return order if len(long) > 1 and (is_plain or is_dense(traced)) else None


def _laid_out_in(order: list[int], target: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A kernel can choose another layout than tracing did, as by the stride of an axis of one
    element. The graph's views, and the copies that it leaves out, go by the traced one."""
    back = sorted(range(len(order)), key=order.__getitem__)

    def contiguous(*args: Any, **kwargs: Any) -> Tensor:
        return target(*args, **kwargs).contiguous()

    def permuted(*args: Any, **kwargs: Any) -> Tensor:
        result = target(*args, **kwargs)
        if (in_order := result.permute(order)).is_contiguous():
            return result
        return in_order.contiguous().permute(back).detach()

    return contiguous if order == sorted(order) else permuted


def _plainly_laid_out(x: Tensor) -> Tensor:
    """Tracing can give an axis of one element another stride than a real view does. It then leaves
    out a copy that eager makes, without which the kernel does not know a channels-last tensor."""
    if x.is_contiguous() or x.dim() not in (4, 5):
        return x
    return x.to(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


def _group_norm(x: Tensor, *args: Any) -> Any:
    return aten.native_group_norm.default(_plainly_laid_out(x), *args)


def _group_norm_backward(gradient: Tensor, x: Tensor, *args: Any) -> Any:
    return aten.native_group_norm_backward.default(*map(_plainly_laid_out, (gradient, x)), *args)


_STAND_INS: dict[Any, Any] = {
    **flex.WITHIN_MEMORY,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
}
