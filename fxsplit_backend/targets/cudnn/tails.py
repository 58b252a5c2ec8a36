"""The operators that can follow a head inside its graph: one row for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend.graph.values import is_tensor, tensors_of, value_of
from fxsplit_backend.targets.cudnn.heads import per_channel
from fxsplit_backend.targets.cudnn.pattern import (
    Action,
    Derived,
    Link,
    Unfit,
    arguments,
    sizes,
    with_first_result,
)

aten = torch.ops.aten

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
BATCH_NORMS = (aten._native_batch_norm_legit_no_training.default, aten.cudnn_batch_norm.default)

#: From a node and the input that it continues, to the node's actions.
Rule = Callable[[Node, Node], list[Action]]


def tail(node: Node, source: Node) -> Link:
    """`node` as the next link of a pattern that ends in `source`. Raises `Unfit`."""
    if sum(arg is source for arg in node.args) != 1:
        raise Unfit("it uses the pattern's result twice")
    actions = TAILS[node.target](node, source)
    nodes = (node,) if is_tensor(node) else with_first_result(node)
    if value_of(nodes[-1]).dtype != value_of(source).dtype:
        raise Unfit("it changes the dtype of the pattern's result")
    if node.target not in RESHAPES and sizes(nodes[-1]) != sizes(source):
        raise Unfit("it broadcasts the pattern's result")
    if any(
        t.device != value_of(source).device for n in node.all_input_nodes for t in tensors_of(n)
    ):
        raise Unfit("its operands are on different devices")
    return Link(nodes, tuple(actions))


def _activation(kind: str, **attributes: float) -> Rule:
    return lambda node, source: [Action.of(kind, **attributes)]


def _gelu(node: Node, source: Node) -> list[Action]:
    return [Action.of("gelu_approx_tanh" if arguments(node)[1] == "tanh" else "gelu")]


def _leaky_relu(node: Node, source: Node) -> list[Action]:
    return [Action.of("leaky_relu", negative_slope=_number(arguments(node)[1]))]


def _clipped_relu(node: Node, source: Node) -> list[Action]:
    _, low, high = arguments(node)
    if low != 0 or (high is not None and not _number(high) > 0):
        raise Unfit("cuDNN clips from zero upwards only")
    return [Action.of("relu") if high is None else Action.of("relu", upper_clip=float(high))]


def _arithmetic(kind: str, *, commutes: bool) -> Rule:
    def rule(node: Node, source: Node) -> list[Action]:
        left, right, *alpha = arguments(node)
        if alpha not in ([], [1]):
            raise Unfit("it scales its second operand")
        if left is not source and not commutes:
            raise Unfit("cuDNN needs the pattern's result as the first operand")
        other = right if left is source else left
        if not isinstance(other, Node) or not is_tensor(other):
            return [Action.of(kind, _number(other))]
        if value_of(other).dtype not in DTYPES:
            raise Unfit(f"its other operand is of {value_of(other).dtype}")
        return [Action.of(kind, other)]

    return rule


def _number(value: Any) -> float:
    if not isinstance(value, int | float):
        raise Unfit("it takes a number that changes from call to call")
    return float(value)


def _batch_norm(node: Node, source: Node) -> list[Action]:
    """A scale and a shift: a fused engine computes nothing on the per-channel side."""
    x, weight, bias, mean, variance, *training, _, epsilon = arguments(node)
    if x is not source or any(training):
        raise Unfit("only a batch norm in eval mode is pointwise")
    spatial = value_of(x).dim() - 2
    scale = Derived(_scale, (weight, variance, _number(epsilon), spatial))
    shift = Derived(_shift, (weight, bias, mean, variance, _number(epsilon), spatial))
    return [Action.of("mul", scale), Action.of("add", shift)]


def _scale(weight: Any, variance: torch.Tensor, epsilon: float, spatial: int) -> torch.Tensor:
    scale = torch.rsqrt(variance.float() + epsilon)
    return per_channel(scale if weight is None else scale * weight, spatial)


def _shift(
    weight: Any, bias: Any, mean: torch.Tensor, variance: torch.Tensor, epsilon: float, spatial: int
) -> torch.Tensor:
    shift = -mean * _scale(weight, variance, epsilon, 0)
    return per_channel(shift if bias is None else shift + bias, spatial)


def _reshape(node: Node, source: Node) -> list[Action]:
    return [Action.of("reshape", *arguments(node)[1])]


def _clone(node: Node, source: Node) -> list[Action]:
    """What is left of dropout in eval mode."""
    if node.kwargs.get("memory_format") not in (None, torch.preserve_format):
        raise Unfit("it changes the layout")
    return []


TAILS: dict[Any, Rule] = {
    aten.relu.default: _activation("relu"),
    aten.sigmoid.default: _activation("sigmoid"),
    aten.tanh.default: _activation("tanh"),
    aten.silu.default: _activation("swish", swish_beta=1.0),
    aten.gelu.default: _gelu,
    aten.leaky_relu.default: _leaky_relu,
    aten.hardtanh.default: _clipped_relu,
    aten.clamp.default: _clipped_relu,
    aten.add.Tensor: _arithmetic("add", commutes=True),
    aten.mul.Tensor: _arithmetic("mul", commutes=True),
    aten.sub.Tensor: _arithmetic("sub", commutes=False),
    aten.div.Tensor: _arithmetic("div", commutes=False),
    aten.clone.default: _clone,
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    **dict.fromkeys(RESHAPES, _reshape),
}
