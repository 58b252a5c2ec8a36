"""The layers that models are made of."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fxsplit_backend.testing.run import Run, Scenarios

scenarios = Scenarios()


@scenarios.add
def convolutional_classifier(run: Run) -> None:
    features = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8), nn.Softmax(-1)
    model = nn.Sequential(*features, *head)
    compiled = run.compile(model.to(memory_format=torch.channels_last).eval())  # type: ignore[call-overload]
    for _ in range(2):
        compiled(run.randn(2, 8, 8, 8).contiguous(memory_format=torch.channels_last))


@scenarios.add
def text_model(run: Run) -> None:
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
    compiled = run.compile(model)
    for _ in range(2):
        compiled(run.randint(9, 2, 5))


@scenarios.on_randn((2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8))
def grouped_causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Any:
    heads = functional.scaled_dot_product_attention(q * 2, k, v, is_causal=True, enable_gqa=True)
    return heads.transpose(1, 2).reshape(2, 5, 32) + 1


@scenarios.on_randn((1, 4, 5, 5), (4, 2, 2, 2))
def upsampling(x: Tensor, weight: Tensor) -> Any:
    y = functional.silu(functional.group_norm(functional.conv_transpose2d(x, weight, stride=2), 2))
    return functional.interpolate(y, scale_factor=1.5, mode="bilinear")


@scenarios.on_randn((4, 6))
def indexing(x: Tensor) -> Any:
    best = (x * 2).topk(2).indices
    return x.gather(1, best) + 1, x[best[0] % 4], x.scatter(1, best, 0.0).cumsum(1)


@scenarios.on_randn((4, 12))
def several_orderings_of_one_tensor(x: Tensor) -> Any:
    best = [x.topk(k).values.sum(1) for k in (2, 5)]
    return *best, x.sort(descending=True, stable=True).values.mean(1)


@scenarios.on_randn((2, 2, 70, 192), (2, 1, 70, 70), (2, 1, 70, 1))
def gated_attention_with_wide_heads(x: Tensor, mask: Tensor, gate: Tensor) -> Any:
    return functional.scaled_dot_product_attention(x / 16, x, x, mask) * gate
