"""A layer's marker: the text of a dict, in the form of vLLM's layer-wise NVTX markers."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)


def marker(
    name: str,
    module: nn.Module | None,
    inputs: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    outputs: Any = None,
) -> str:
    """A key with nothing to say is left out. `ast.literal_eval` reads the result."""
    parameters = () if module is None else module.named_parameters(recurse=False)
    fields: dict[str, Any] = {
        "Module": name,
        "TrainableParams": {key: _shape(p) for key, p in parameters if not nn.parameter.is_lazy(p)},
        "Inputs": _shapes(inputs),
        "Outputs": _shapes(outputs),
    }
    for key, value in (kwargs or {}).items():
        fields.setdefault(key, _shapes(value))
    fields["StaticParams"] = None if module is None else _literal(_static_params(module))
    return str({key: value for key, value in fields.items() if value or key == "Module"})


def register_layer(kind: type[nn.Module], describe: Callable[[Any], Mapping[str, Any]]) -> None:
    """Have `describe(module)` give the `StaticParams` of a class and of its subclasses."""
    if not (isinstance(kind, type) and issubclass(kind, nn.Module) and callable(describe)):
        raise TypeError(f"expected a module's class and a function, got {kind!r} and {describe!r}")
    _static_params.register(kind, describe)


def _shapes(value: Any, around: tuple[int, ...] = ()) -> list[list[int]]:
    if isinstance(value, torch.Tensor):
        return [_shape(value)]
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = list(value)
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return []
    around = (*around, id(value))  # A container may hold itself.
    return [shape for item in items if id(item) not in around for shape in _shapes(item, around)]


def _shape(tensor: torch.Tensor) -> list[int]:
    """-1 stands for a size that is ragged or symbolic."""
    if tensor.is_nested and tensor.layout == torch.strided:
        return [tensor.size(0)] + [-1] * (tensor.dim() - 1)
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


def _literal(value: Any) -> Any:
    """`value` in types whose text Python can read back."""
    if isinstance(value, Mapping):
        return {str(key): _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_literal, value))
    if isinstance(value, bool | None):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else str(value)


@functools.singledispatch
def _static_params(module: nn.Module) -> Mapping[str, Any]:
    """Model libraries write their own norms and attention, which only their names give away."""
    kind, own = type(module).__name__, vars(module)
    for ending, spellings in _BY_NAME.items():
        if kind.endswith(ending):
            found = ((key, own.get(name)) for key, names in spellings.items() for name in names)
            return {key: value for key, value in found if isinstance(value, int | float)}
    return {}


def _attributes(*same: str, **renamed: str) -> Callable[[nn.Module], dict[str, Any]]:
    names = {name: name for name in same} | renamed
    return lambda module: {key: getattr(module, name) for key, name in names.items()}


def _per_axis(axes: int, describe: Callable[[nn.Module], dict[str, Any]]) -> Callable[..., Any]:
    """Pooling layers keep a size as it was given: one for all axes, or one for each."""

    def expand(value: Any) -> Any:
        if isinstance(value, bool):
            return value
        sizes = list(value) if isinstance(value, list | tuple) else [value]
        return sizes * axes if len(sizes) == 1 else sizes

    return lambda module: {key: expand(value) for key, value in describe(module).items()}


_EPSILON: dict[str, tuple[str, ...]] = {"epsilon": ("eps", "variance_epsilon")}
_BY_NAME: dict[str, dict[str, tuple[str, ...]]] = {
    "RMSNorm": _EPSILON,
    "LayerNorm": _EPSILON,
    "Attention": {
        "embed_dim": ("dim", "d_model", "hidden_size", "embed_dim"),
        "num_heads": ("n_heads", "num_attention_heads", "num_heads"),
        "head_dim": ("attention_head_size", "head_dim"),
        "num_key_value_groups": ("num_key_value_groups",),
        "is_causal": ("is_causal",),
    },
}

_CONVOLUTION = _attributes(
    in_chan="in_channels",
    out_chan="out_channels",
    filter_dim="kernel_size",
    stride="stride",
    padding="padding",
    dilation="dilation",
    transposed="transposed",
    output_padding="output_padding",
    groups="groups",
    padding_mode="padding_mode",
)
_WINDOW = {"filter_dim": "kernel_size", "stride": "stride", "padding": "padding"}
_MAX_POOL = _attributes(**_WINDOW, dilation="dilation")
_AVERAGE_POOL = _attributes(**_WINDOW, ceil_mode="ceil_mode", count_include_pad="count_include_pad")
_ADAPTIVE_POOL = _attributes("output_size")

_LAYERS: dict[tuple[type[nn.Module], ...], Callable[[Any], Mapping[str, Any]]] = {
    (nn.Conv1d, nn.Conv2d, nn.Conv3d): _CONVOLUTION,
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): _CONVOLUTION,
    (nn.MaxPool1d,): _per_axis(1, _MAX_POOL),
    (nn.MaxPool2d,): _per_axis(2, _MAX_POOL),
    (nn.MaxPool3d,): _per_axis(3, _MAX_POOL),
    (nn.AvgPool1d,): _per_axis(1, _AVERAGE_POOL),
    (nn.AvgPool2d,): _per_axis(2, _AVERAGE_POOL),
    (nn.AvgPool3d,): _per_axis(3, _AVERAGE_POOL),
    (nn.AdaptiveAvgPool1d,): _per_axis(1, _ADAPTIVE_POOL),
    (nn.AdaptiveAvgPool2d,): _per_axis(2, _ADAPTIVE_POOL),
    (nn.AdaptiveAvgPool3d,): _per_axis(3, _ADAPTIVE_POOL),
    (nn.Linear,): _attributes("in_features", "out_features"),
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm): _attributes(
        "num_features", epsilon="eps", momentum="momentum"
    ),
    (nn.ReLU,): _attributes(in_place="inplace"),
    DROPOUTS: _attributes("p", in_place="inplace"),
    (nn.Embedding,): _attributes("num_embeddings", "embedding_dim"),
    (nn.Upsample,): _attributes("scale_factor"),
    (nn.LayerNorm, nn.RMSNorm): _attributes(
        "normalized_shape", "elementwise_affine", epsilon="eps"
    ),
    (nn.GroupNorm,): _attributes("num_groups", "num_channels", "affine", epsilon="eps"),
    (nn.MultiheadAttention,): _attributes(
        "embed_dim", "num_heads", "head_dim", "dropout", "batch_first"
    ),
}
for _kinds, _describe in _LAYERS.items():
    for _kind in _kinds:
        register_layer(_kind, _describe)
