"""Narrow models of any depth, one for each kind of block that a walk over a graph could trip on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_BATCH, _LENGTH, _HEADS, _WIDTH = 2, 6, 4, 64


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (_HEADS, -1)).transpose(1, 2)


class _Attention(nn.Module):
    """Attention, its norm and a GELU, all written out."""

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(_WIDTH, _WIDTH) for _ in range(3))

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        scores = _heads(self.q(x)) @ _heads(self.k(x)).mT / 4 + bias
        y = (scores.softmax(-1) @ _heads(self.v(x))).transpose(1, 2).flatten(2)
        x = x + y * 0.5 * (1 + torch.erf(y * 0.5**0.5))
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class _Encoder(nn.Module):
    """Its layers share a bias by buckets of distance, as MPNet's do."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.buckets = nn.Embedding(8, _HEADS)
        self.layers = nn.ModuleList(_Attention() for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        places = torch.arange(x.shape[1])
        distance = (places[:, None] - places).abs() + 1
        bias = self.buckets(distance.float().log().long()).permute(2, 0, 1)
        for layer in self.layers:
            x = layer(x, bias)
        return x


class _DecoderStep(nn.Module):
    """Each layer extends a KV cache by one position."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, 3 * _WIDTH) for _ in range(depth))

    def forward(self, x: Tensor, caches: list[Any]) -> Any:
        extended = []
        for layer, (keys, values) in zip(self.layers, caches, strict=True):
            q, k, v = map(_heads, layer(x).chunk(3, -1))
            extended.append((torch.cat([keys, k], 2), torch.cat([values, v], 2)))
            y = functional.scaled_dot_product_attention(q, *extended[-1])
            x = x + y.transpose(1, 2).flatten(2)
        return x, extended


class _StaticDecoderStep(_DecoderStep):
    """Each layer writes one position of a static KV cache."""

    def forward(self, x: Tensor, caches: list[Any]) -> Any:
        place = torch.ones(1, dtype=torch.int64)
        for layer, (keys, values) in zip(self.layers, caches, strict=True):
            q, k, v = map(_heads, layer(x).chunk(3, -1))
            keys.index_copy_(2, place, k)
            values.index_copy_(2, place, v)
            y = functional.scaled_dot_product_attention(q, keys, values)
            x = x + y.transpose(1, 2).flatten(2)
        return x


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, then: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.body, self.then = nn.Sequential(*layers), then

    def forward(self, x: Tensor) -> Tensor:
        return x + self.then(self.body(x))


def _convolutions() -> nn.Module:
    return _Residual(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), then=torch.relu)


def _bare_attention() -> nn.Module:
    def attend(x: Tensor) -> Tensor:
        heads = x.transpose(1, 2)
        return ((heads @ heads.mT / 1e3).softmax(-1) @ heads).transpose(1, 2).tanh()

    return _Residual(then=attend)


def _host_cut() -> nn.Module:
    """No engine has a cumulative maximum."""
    return _Residual(nn.Linear(_WIDTH, _WIDTH), then=lambda y: y.cummax(1).values.tanh())


def _stack(block: Callable[[], nn.Module]) -> Callable[[int], nn.Module]:
    return lambda depth: nn.Sequential(*(block() for _ in range(depth)))


def _text(depth: int) -> tuple[Any, ...]:
    return (torch.randn(_BATCH, _LENGTH, _WIDTH),)


def _step(depth: int) -> tuple[Any, ...]:
    shape = _BATCH, _HEADS, _LENGTH, _WIDTH // _HEADS
    caches = [(torch.randn(shape), torch.randn(shape)) for _ in range(depth)]
    return torch.randn(_BATCH, 1, _WIDTH), caches


#: From a depth, the model and the arguments of a call.
KINDS: dict[str, tuple[Callable[[int], nn.Module], Callable[[int], tuple[Any, ...]]]] = {
    "attention": (_Encoder, _text),
    "bare-attention": (
        _stack(_bare_attention),
        lambda depth: (torch.randn(_BATCH, _LENGTH, _HEADS, 8),),
    ),
    "kv-cache": (_DecoderStep, _step),
    "static-cache": (_StaticDecoderStep, _step),
    "convolutions": (_stack(_convolutions), lambda depth: (torch.randn(_BATCH, 8, 10, 10),)),
    "host-cuts": (_stack(_host_cut), _text),
}


def build(kind: str, depth: int) -> tuple[nn.Module, tuple[Any, ...]]:
    torch.manual_seed(0)
    model, arguments = KINDS[kind]
    return model(depth).eval(), arguments(depth)
