"""What the host calls in the place of operators that do not serve as a graph has them."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxsplit_backend._torch import flex

aten = torch.ops.aten


def on_the_host(operator: Any) -> Any:
    return _STAND_INS.get(operator, operator)


def for_the_host(module: GraphModule) -> GraphModule:
    if not any(node.target in _STAND_INS for node in module.graph.nodes):
        return module
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.target = on_the_host(node.target)
    return GraphModule(module, graph)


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
