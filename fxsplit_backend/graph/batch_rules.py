"""For each operator, the axes along which it treats every position alike and on its own.

A rule labels the axes of one operand, as `einsum` does. Axes with the same label go together,
position by position. An axis that the operator reduces, reorders or indexes has the label None.
Reshapes, `index` and the operators that make a tensor from sizes are in `batch.py`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch

Labels = Sequence[Hashable]
#: From the name of an operand, its shape, and all the arguments by name.
Rule = Callable[[str, Sequence[Any], Mapping[str, Any]], Labels]


def rule_for(op: Any) -> Rule | None:
    if not isinstance(op, _torch.OpOverload) or op.namespace != "aten":
        return None
    return broadcast if torch.Tag.pointwise in op.tags else _RULES.get(op.overloadpacket.__name__)


def broadcast(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
    return [None if size == 1 else axis - len(shape) for axis, size in enumerate(shape)]


def _along(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
    """It works along the axes that an argument names, or else along all of them."""
    dims = next((arguments[key] for key in ("dim", "dims", "dimension") if key in arguments), None)
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    return [None if i in dims or i - len(shape) in dims else i for i in range(len(shape))]


def _stack(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
    return range(len(shape))


def _by_index(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
    """One list of positions serves all the other axes."""
    return [None] * len(shape) if name == "index" else _along(name, shape, arguments)


def _index_select(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
    return ["index"] * len(shape) if name == "index" else _along(name, shape, arguments)


def _but_last(count: int | Callable[[Mapping[str, Any]], int]) -> Rule:
    """It works on the last axes of its first operand. The others are parameters."""

    def rule(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
        last = count if isinstance(count, int) else count(arguments)
        free = len(shape) - last if name == next(iter(arguments)) else 0
        return [axis if axis < free else None for axis in range(len(shape))]

    return rule


def _first_of(*names: str) -> Rule:
    """These operands have the batch as their first axis."""

    def rule(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
        return [0 if name in names and not axis else None for axis in range(len(shape))]

    return rule


def _embedding(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
    return range(len(shape)) if name == "indices" else [None] * len(shape)


def _matmul(left: str, right: str) -> Rule:
    """The labels are the result's axes from the end, against which a bias is broadcast."""

    def rule(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
        if name in (left, right):
            return ((-3, -2, None) if name == left else (-3, None, -1))[-len(shape) :]
        return broadcast(name, shape, arguments)

    return rule


def _attention(name: str, shape: Sequence[Any], arguments: Mapping[str, Any]) -> Labels:
    return [label if label == -4 else None for label in broadcast(name, shape, arguments)]


_TABLE: dict[str, Rule] = {
    "_to_copy alias clone copy detach fill masked_fill where zero _prelu_kernel": broadcast,
    "empty_like full_like ones_like zeros_like floor_divide rsub": broadcast,
    "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish softplus threshold": broadcast,
    # The batch keeps its size, so none of these has repeated it.
    "expand permute repeat t transpose unsqueeze": _but_last(0),
    "all amax amin aminmax any argmax argmin count_nonzero linalg_vector_norm logsumexp": _along,
    "max mean min nansum norm prod std std_mean sum var var_mean": _along,
    "_log_softmax _safe_softmax _softmax cummax cummin cumprod cumsum logcumsumexp": _along,
    "flip glu roll sort topk unfold gather scatter scatter_add scatter_reduce": _along,
    "cat select slice slice_scatter split split_with_sizes squeeze unbind": _along,
    "stack": _stack,
    "index_add index_copy index_fill": _by_index,
    "index_select": _index_select,
    "embedding": _embedding,
    "native_layer_norm": _but_last(lambda arguments: len(arguments["normalized_shape"])),
    "constant_pad_nd": _but_last(lambda arguments: len(arguments["pad"]) // 2),
    "mv reflection_pad1d replication_pad1d upsample_linear1d upsample_nearest1d": _but_last(1),
    "tril triu reflection_pad2d replication_pad2d": _but_last(2),
    "_adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d_with_indices": _but_last(2),
    "upsample_bicubic2d upsample_bilinear2d upsample_nearest2d": _but_last(2),
    "_adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d_with_indices": _but_last(3),
    "im2col pixel_shuffle pixel_unshuffle reflection_pad3d replication_pad3d": _but_last(3),
    "convolution native_group_norm _native_batch_norm_legit_no_training": _first_of("input"),
    "grid_sampler_2d": _first_of("input", "grid"),
    "mm bmm _int_mm": _matmul("self", "mat2"),
    "addmm": _matmul("mat1", "mat2"),
    "baddbmm": _matmul("batch1", "batch2"),
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _attention,
}
_RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
