"""Rules for attention, and for the fused layer of `nn.TransformerEncoder`."""

import math
from typing import Any

from torch.fx import Node

from fxsplit_backend.ir import shapes
from fxsplit_backend.ir.rules.layers import layer_norm, matmul
from fxsplit_backend.ir.rules.table import aten, rule, unavailable
from fxsplit_backend.ir.shapes import reduce, reshape, unsqueeze
from fxsplit_backend.ir.value import (
    BOOL,
    FLOAT,
    INT,
    Size,
    Unsupported,
    Value,
    array_of,
    cast,
    elementwise,
    where,
)

_KEY_PADDING = 1


def _attend(q: Value, k: Value, v: Value, scale: Any, mask: Value | None) -> Value:
    scale = 1 / elementwise("sqrt", q.shape[-1]) if scale is None else cast(scale, FLOAT)
    inputs = [q, k, v, scale] if mask is None else [q, k, v, scale, mask]
    return Value("attention", inputs, FLOAT, [*q.shape[:-1], v.shape[-1]])


def _with_blind_rows(result: Value, mask: Value, fill: float) -> Value:
    """`fill` stands in each row that may attend to nothing."""
    blind = reduce("amin", elementwise("eq", mask, -math.inf), [-1], keep=True)
    known = array_of(blind)
    return where(blind, fill, result) if known is None or known.any() else result


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(node: Node, q: Value, k: Value, v: Value, *settings: Any) -> tuple[Value, Value]:
    _dropout, causal, mask, scale = settings
    if shapes.is_fixed([k.shape[2], v.shape[2]]) and k.shape[2] != v.shape[2]:
        raise Unsupported("it has more keys than values, or fewer")
    if mask is not None and mask.op == "expand" and mask.inputs[0].shape[1:] == mask.shape[1:]:
        mask = mask.inputs[0]
    given, shape = mask, [*q.shape[:-1], v.shape[-1]]
    if causal:
        rows, columns = unsqueeze(shapes.count_to(q.shape[2]), 1), shapes.count_to(k.shape[2])
        mask = where(columns <= rows, 0.0 if mask is None else mask, -math.inf)
    if mask is not None:
        mask = reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    if k.shape[1] != q.shape[1]:
        group = q.shape[1] // k.shape[1]
        if q.shape[2] == 1 and (mask is None or mask.shape[1] == 1):
            # The heads that share a key are as rows of one query, which saves copying the keys.
            q = reshape(q, [q.shape[0], k.shape[1], group, q.shape[3]])
        else:
            k, v = (_repeat_heads(x, group, q.shape[1]) for x in (k, v))
    result = reshape(_attend(q, k, v, scale, mask), shape)
    if given is not None:
        result = _with_blind_rows(result, mask, 0.0)
    return result, unavailable("the engine does not give attention's log-sum-exp")


def _repeat_heads(x: Value, group: Size, heads: Size) -> Value:
    copies = shapes.expand(unsqueeze(x, 2), [*x.shape[:2], group, *x.shape[2:]])
    return reshape(copies, [x.shape[0], heads, *x.shape[2:]])


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    return matmul(x, shapes.transpose(weight)) + bias


def _self_attention(x: Value, heads: Size, weights: Any, mask: Value | None) -> Value:
    batch, length, width = x.shape
    packed = reshape(_linear(x, *weights[:2]), [batch, length, 3, heads, width // heads])
    q, k, v = (shapes.transpose(shapes.take(packed, cast(i, INT), 2), 1, 2) for i in range(3))
    mixed = _attend(q, k, v, None, mask)
    mixed = mixed if mask is None else _with_blind_rows(mixed, mask, math.nan)
    return _linear(reshape(shapes.transpose(mixed, 1, 2), x.shape), *weights[2:])


@rule(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(node: Node, x: Value, _width: int, heads: int, *rest: Any) -> Value:
    attention, (gelu, norm_first, eps), norms, feed = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = rest[15:]
    if mask is not None:  # PyTorch's kernel reads every mask as a bool, a float one too.
        mask = where(cast(mask, BOOL), -math.inf, 0.0)
        if mask_type == _KEY_PADDING and mask.rank == 2:
            mask = unsqueeze(unsqueeze(mask, 1), 1)
        mask = reshape(mask, (1,) * (4 - mask.rank) + mask.shape)

    def feed_forward(y: Value) -> Value:
        return _linear(elementwise("gelu" if gelu else "relu", _linear(y, *feed[:2])), *feed[2:])

    blocks = (lambda y: _self_attention(y, heads, attention, mask), feed_forward)
    for block, norm in zip(blocks, (norms[:2], norms[2:]), strict=True):
        if norm_first:
            x = x + block(layer_norm(node, x, x.shape[-1:], *norm, eps)[0])
        else:
            x = layer_norm(node, x + block(x), x.shape[-1:], *norm, eps)[0]
    return x
