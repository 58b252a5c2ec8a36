"""Programs for what models do and `op_db` does not: writes to views, sums of sizes, gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxsplit_backend._torch.samples import Sample, sample_of

aten = torch.ops.aten
_FLOAT, _NUMBERS, _ALL = ("float32",), ("float32", "int64"), ("float32", "int64", "bool")
_ACTIVATIONS = (
    "relu",
    "gelu",
    "silu",
    "tanh",
    "sigmoid",
    "leaky_relu",
    "relu6",
    "hardswish",
    "elu",
)


def _written(write: Callable[[Tensor, Tensor], Any]) -> Callable[[Tensor], Tensor]:
    def program(x: Tensor) -> Tensor:
        copy = x.clone()
        write(copy, x.flip(0))
        return copy

    return program


def _rows(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0] - 1, -1, -2)


def _asserted(x: Tensor) -> Tensor:
    torch._assert_async((x == x).any(), "something is a number")
    return x.clone()


def _routed(x: Tensor) -> Any:
    weights, experts = x.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), functional.one_hot(experts, x.shape[-1])


def _attended(x: Tensor) -> Any:
    q, kv = torch.stack([x, x.sin()], 1).flatten(1, 2)[:, :, None], x[:, :, None]
    attention: Any = functional.scaled_dot_product_attention
    return attention(q, kv, kv, enable_gqa=True), attention(*[x[None]] * 3, is_causal=True)


def _encoded(x: Tensor) -> Any:
    """The kernel behind `nn.TransformerEncoderLayer` in inference."""
    x = x[..., :1].expand(-1, -1, 4) * torch.arange(4).cos()
    w = torch.arange(48.0).sin().view(12, 4)
    square, row = w[:4], w[5]
    attention, rest = (4, 2, w, w[:, 0], square, row), (1e-2, *[row] * 4, w, w[:, 1], w.t(), row)
    padding = (torch.arange(x.shape[1]) > torch.arange(x.shape[0])[:, None]), 1
    layer = aten._transformer_encoder_layer_fwd
    return layer(x, *attention, True, True, *rest), layer(
        x, *attention, False, False, *rest, *padding
    )


def _recurrent(x: Tensor) -> Any:
    """Two layers in both directions, of each kind."""
    state, results = x.new_ones(4, x.shape[0], 2) / 2, []
    for cell, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)):
        w = torch.arange(gates * 14.0).sin().view(-1, 7) / 4
        weights = [t for n in (7, 7, 4, 4) for t in (w[:, -n:], w[:, :2], w[:, 2], w[:, 3])]
        first = (state, -state) if cell == "lstm" else state
        seven = x[..., :1].expand(-1, -1, 7) * torch.arange(7).cos()
        results += getattr(torch, cell)(seven, first, weights, True, 2, 0.0, False, True, True)
    return results


def _experts(x: Tensor) -> Any:
    """Two of the four get no row. torch traces it in bfloat16 alone, where signs are exact."""
    rows = (x[..., :1] > torch.arange(8)).flatten(0, 1).bfloat16()
    counts = torch.histc(torch.arange(rows.shape[0]).float() % 2 * 2, 4, 0, 3)
    weights = torch.arange(128.0).sin().sign().view(2, 8, 8).repeat(2, 1, 1).bfloat16()
    return aten._grouped_mm(rows, weights, counts.cumsum(0, dtype=torch.int32))


def _resized(x: Tensor, mode: str) -> Any:
    larger = functional.interpolate(x[None], scale_factor=2, mode=mode)
    return larger, functional.interpolate(x[None], (x.shape[1] + 3, 4), mode=mode)


#: Each takes one tensor with three axes.
IDIOMS: dict[str, tuple[Callable[[Tensor], Any], Sequence[str]]] = {
    "write to a slice": (_written(lambda x, y: x[:, 1:-1].copy_(y[:, 2:])), _ALL),
    "write to every other": (_written(lambda x, y: x[..., ::2].fill_(1)), _ALL),
    "write to a row": (_written(lambda x, y: x[-1].zero_()), _ALL),
    "write to a transpose": (_written(lambda x, y: x.mT[:, 1].copy_(y[..., 0])), _ALL),
    "write under a mask": (_written(lambda x, y: x.__setitem__(y == x, 1)), _ALL),
    "write at indices": (_written(lambda x, y: x.__setitem__(_rows(x), y[0])), _ALL),
    "alias": (lambda x: aten.alias(x.detach())[...].flip(0), _ALL),
    "reshape of a transpose": (lambda x: x.mT.reshape(-1, x.shape[1]).flip(0), _ALL),
    "merged and split axes": (lambda x: x.flatten(0, 1).flip(0).view(x.shape[1], -1), _ALL),
    "literal": (lambda x: torch.cat([x[0, 0], torch.tensor([1, 0], dtype=x.dtype)]), _ALL),
    "cast": (lambda x: torch.ops.prims.convert_element_type(x, torch.float32) + 1, _ALL),
    "unchecked index": (lambda x: aten._unsafe_index(x, [_rows(x)]), _ALL),
    "filled by size": (lambda x: (x.new_ones(x.shape[1] + 1), x.new_full(x.shape, 1)), _ALL),
    "made by size": (lambda x: torch.full((x.shape[0], 2), x.shape[1], dtype=x.dtype), _NUMBERS),
    "counted by size": (lambda x: torch.arange(2, x.shape[2] * 3, 2, dtype=x.dtype), _NUMBERS),
    "padded to a multiple": (lambda x: functional.pad(x, (0, -x.shape[2] % 4, -1, 2)), _ALL),
    "halves": (lambda x: torch.cat([x[..., x.shape[2] // 2 :], *x.chunk(2, 2)], 2), _ALL),
    "repeated by size": (lambda x: x[:1].repeat(x.shape[1], 2, 1).expand(2, -1, -1, -1) * 1, _ALL),
    "last by size": (lambda x: x[:, x.shape[1] - 1].roll(x.shape[0], 1), _ALL),
    "divided by size": (lambda x: (x / x.shape[1], torch.true_divide(x, x.numel())), _NUMBERS),
    "filled like": (lambda x: torch.full_like(x, 1), _ALL),
    "running count": (lambda x: x.cumsum(1), _ALL),
    "looked up": (lambda x: functional.embedding(_rows(x), x[:, 0]), ("int64", "bool")),
    "copied parts": (lambda x: aten.select_copy(aten.slice_copy(x, 1, 1), 0, 1), _ALL),
    "causal mask": (lambda x: x.new_ones(x.shape[1], x.shape[2]).triu(1), _ALL),
    "assertion": (_asserted, _ALL),
    "bits": (lambda x: (x & 7, x | x.flip(0), x ^ 5, ~x, x << 3, x >> 1), ("int64",)),
    "product of bytes": (lambda x: aten._int_mm(x[0].char(), x[1].T.char()), ("int64",)),
    "powers": (lambda x: (x**0, x**5, 2 ** x.abs()), ("int64",)),
    "quotients": (lambda x: (x // 2, x % 1, x % -0.5, x.fmod(4), (x * 41 / 41).floor()), _FLOAT),
    "routing": (_routed, _FLOAT),
    "recurrent layers": (_recurrent, _FLOAT),
    "experts": (_experts, _FLOAT),
    "attention": (_attended, _FLOAT),
    "encoder layer": (_encoded, _FLOAT),
    "nearest": (lambda x: _resized(x, "nearest"), _FLOAT),
    "bilinear": (lambda x: _resized(x, "bilinear"), _FLOAT),
    "pooled": (lambda x: functional.adaptive_avg_pool2d(x, (3, 2)), _FLOAT),
    "pooled to one": (lambda x: functional.adaptive_avg_pool1d(x.mT, 1).flatten(1) * 2, _FLOAT),
    "pooled upwards": (lambda x: functional.max_pool2d(x, 3, 2, ceil_mode=True), _FLOAT),
    "sampled": (
        lambda x: functional.grid_sample(x[:, None], x[:, None, :, :2] / 8, align_corners=False),
        _FLOAT,
    ),
    "embedded": (lambda x: functional.embedding(_rows(x), x[:, 0]), _FLOAT),
    "activations": (lambda x: sum(getattr(functional, name)(x) for name in _ACTIVATIONS), _FLOAT),
    "classified": (lambda x: functional.cross_entropy(x[0], torch.arange(x.shape[1]) % 2), _FLOAT),
    "norms": (
        lambda x: functional.layer_norm(x, [7], x[0, 0], x[1, 1]) * functional.group_norm(x, 1),
        _FLOAT,
    ),
    "weight norm": (lambda x: aten._weight_norm_interface(x, x[:1, :1].clone(), 2)[0], _FLOAT),
    "normalized": (lambda x: functional.normalize(x, dim=1) * x.var(1, keepdim=True), _FLOAT),
}


def idiom_samples(name: str, dtype: torch.dtype) -> list[Sample]:
    x = torch.testing.make_tensor(3, 5, 7, dtype=dtype, device="cpu")
    return [sample_of(IDIOMS[name][0], x)]
