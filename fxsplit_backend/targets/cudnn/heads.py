"""The operators that a pattern can start with: one row for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend.graph.values import value_of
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


def _convolution(node: Node) -> Link:
    image, weight, bias, stride, padding, dilation, transposed, _, _ = arguments(node)
    spatial = value_of(image).dim() - 2
    if transposed or spatial not in (2, 3):
        raise Unfit("cuDNN's fused convolutions are 2-D or 3-D, and not transposed")
    window = {"padding": padding, "stride": stride, "dilation": dilation}
    if not all(isinstance(n, int) for numbers in window.values() for n in numbers):
        raise Unfit("its padding, stride or dilation changes from call to call")
    attributes = {name: tuple(ns) * (spatial // len(ns)) for name, ns in window.items()}
    actions = [Action.of("conv_fprop", image, Derived(_channels_last, (weight,)), **attributes)]
    if bias is not None:
        actions.append(Action.of("add", Derived(per_channel, (bias, spatial))))
    return Link((node,), tuple(actions))


def _channels_last(weight: torch.Tensor) -> torch.Tensor:
    return weight.movedim(1, -1).contiguous().movedim(-1, 1)


def per_channel(vector: torch.Tensor, spatial: int) -> torch.Tensor:
    return vector.view(-1, *[1] * spatial)


def _product(node: Node) -> Link:
    return Link((node,), (Action.of("matmul", *node.args),))


def _product_and_bias(node: Node) -> Link:
    bias, left, right, beta, alpha = arguments(node)
    if beta != 1 or not isinstance(alpha, int | float):
        raise Unfit("it scales its bias, or has a factor that changes from call to call")
    scaling = [] if alpha == 1 else [Action.of("mul", alpha)]
    return Link((node,), (Action.of("matmul", left, right), *scaling, Action.of("add", bias)))


def _layer_norm(node: Node) -> Link:
    x, _, weight, bias, epsilon = arguments(node)
    bias = bias or Derived(torch.zeros_like, (weight,))
    return Link(with_first_result(node), (norm("layernorm", x, weight, bias, epsilon=epsilon),))


def _rms_norm(node: Node) -> Link:
    x, _, weight, epsilon = arguments(node)
    if epsilon is None:
        epsilon = torch.finfo(torch.float32).eps  # That of the dtype which torch computes it in.
    return Link(with_first_result(node), (norm("rmsnorm", x, weight, epsilon=epsilon),))


def norm(kind: str, x: Node, weight: Node | None, *bias: Any, epsilon: Any) -> Action:
    if weight is None:
        raise Unfit("it has no weight, from which cuDNN learns what to normalise over")
    if not isinstance(epsilon, int | float):
        raise Unfit("its epsilon changes from call to call")
    return Action.of(kind, x, weight, *bias, epsilon=epsilon)


def _flash_attention(node: Node) -> Link:
    query, key, value, dropout, causal, _, scale = arguments(node)
    if causal and sizes(query)[2] != sizes(key)[2]:
        raise Unfit("its causal mask starts from the bottom right corner")
    action = attention(query, key, value, None, dropout, causal, scale)
    return Link(with_first_result(node), (action,))


def _attention_with_bias(node: Node) -> Link:
    query, key, value, bias, _, dropout, causal, *_, scale = arguments(node)
    action = attention(query, key, value, bias, dropout, causal, scale)
    return Link(with_first_result(node), (action,))


def attention(
    query: Node, key: Node, value: Node, bias: Node | None, dropout: Any, causal: bool, scale: Any
) -> Action:
    if dropout != 0:
        raise Unfit("cuDNN's dropout would draw other numbers than PyTorch's")
    if any(len(sizes(operand)) != 4 for operand in (query, key, value)):
        raise Unfit("cuDNN's attention takes tensors of four dimensions")
    if len({sizes(operand)[0] for operand in (query, key, value)}) > 1:
        raise Unfit("cuDNN's attention does not broadcast over the batch")
    if any(isinstance(size := sizes(each)[3], int) and size % 8 for each in (query, value)):
        raise Unfit("cuDNN's attention needs a head size that is divisible by 8")
    if sizes(key)[2] == 1:
        raise Unfit("cuDNN's attention needs more than one key")
    if not isinstance(scale, int | float | None):
        raise Unfit("its scale changes from call to call")
    operands = (query, key, value) if bias is None else (query, key, value, bias)
    return Action.of("sdpa", *operands, attn_scale=scale, use_causal_mask=causal)


HEADS: dict[Any, Callable[[Node], Link]] = {
    aten.convolution.default: _convolution,
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _product_and_bias,
    aten.baddbmm.default: _product_and_bias,
    aten.native_layer_norm.default: _layer_norm,
    aten._fused_rms_norm.default: _rms_norm,
    aten._scaled_dot_product_flash_attention.default: _flash_attention,
    aten._scaled_dot_product_efficient_attention.default: _attention_with_bias,
    aten._scaled_dot_product_cudnn_attention.default: _attention_with_bias,
}
