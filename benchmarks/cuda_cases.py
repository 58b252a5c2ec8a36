"""The GPU benchmark's cases. Weights are random, so nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

#: A float32 module in eval mode on the CPU, and its arguments.
Program = tuple[nn.Module, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Program]
    batch: int | None = None
    synchronises: bool = False


# Inductor partitions its CUDA graph around an operator that has this tag.
@torch.library.custom_op("benchmarks::finite", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _finite(hidden: Tensor) -> Tensor:
    if not hidden.isfinite().all():  # The host waits here.
        raise FloatingPointError("a block's result is not finite")
    return hidden.clone()


_finite.register_fake(torch.empty_like)


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *modules: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *args: Tensor) -> Tensor:
        return self.function(*self.parts, *args)


def _synchronising(blocks: list[nn.Module], synchronises: bool) -> None:
    for block in blocks if synchronises else ():
        block.register_forward_hook(lambda module, args, hidden: _finite(hidden))


def _image(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def resnet(batch: int, synchronises: bool, side: int = 224, **config: Any) -> Program:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**config))
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():  # Without real statistics, activations outgrow float16.
        model.train()(_image(4, 3, side, side))
    stages = model.resnet.encoder.stages
    _synchronising([block for stage in stages for block in stage.layers], synchronises)
    model.to(memory_format=torch.channels_last)
    return _Call(lambda m, x: m(x).logits, model).eval(), (_image(batch, 3, side, side),)


def bert(batch: int, synchronises: bool, length: int = 128, **config: Any) -> Program:
    model = transformers.BertModel(transformers.BertConfig(**config))
    _synchronising(list(model.encoder.layer), synchronises)
    ids = torch.randint(model.config.vocab_size, (batch, length))
    return _Call(lambda m, ids: m(ids).last_hidden_state, model).eval(), (ids,)


def _decode(model: nn.Module, token: Tensor, *past: Tensor) -> Tensor:
    cache = transformers.DynamicCache(config=model.config)
    for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
        layer.keys, layer.values, layer.is_initialized = keys, values, True  # `update` would copy.
    return model(token, past_key_values=cache, use_cache=True).logits


def gpt2_step(batch: int, synchronises: bool, length: int = 128, **config: Any) -> Program:
    """The token at position `length`, with the earlier ones' keys and values given."""
    settings = transformers.GPT2Config(**config)
    model = transformers.GPT2LMHeadModel(settings)
    _synchronising([block.mlp for block in model.transformer.h], synchronises)
    shape = batch, settings.n_head, length - 1, settings.n_embd // settings.n_head
    past = [torch.randn(shape) for _ in range(2 * settings.n_layer)]
    return _Call(_decode, model).eval(), (torch.randint(settings.vocab_size, (batch, 1)), *past)


MODELS = [
    Case(
        f"{name}-{batch}{'-sync' * synchronises}",
        partial(make, batch, synchronises),
        batch,
        synchronises,
    )
    for name, make in {"resnet-50": resnet, "bert": bert, "gpt2-step": gpt2_step}.items()
    for batch in (1, 32)
    for synchronises in (False, True)
]


def _pattern(
    name: str,
    function: Callable[..., Tensor],
    modules: Callable[[], list[nn.Module]],
    *shapes: tuple[int, ...],
) -> Case:
    def make() -> Program:
        module = _Call(function, *modules()).to(memory_format=torch.channels_last).eval()
        images = any(isinstance(part, nn.Conv2d) for part in module.parts)
        return module, tuple((_image if images else torch.randn)(*shape) for shape in shapes)

    return Case(name, make)


_MAPS, _TOKENS, _HEADS = (32, 128, 28, 28), (32, 128, 768), (32, 12, 512, 64)

PATTERNS = [
    _pattern(
        "conv-bias-relu",
        lambda conv, x: conv(x).relu(),
        lambda: [nn.Conv2d(128, 128, 3, padding=1)],
        _MAPS,
    ),
    _pattern(
        "conv-norm-residual-relu",
        lambda conv, norm, x: (norm(conv(x)) + x).relu(),
        lambda: [nn.Conv2d(128, 128, 1, bias=False), nn.BatchNorm2d(128)],
        _MAPS,
    ),
    _pattern(
        "linear-gelu",
        lambda linear, x: functional.gelu(linear(x)),
        lambda: [nn.Linear(768, 3072)],
        _TOKENS,
    ),
    _pattern(
        "linear-residual", lambda linear, x: linear(x) + x, lambda: [nn.Linear(768, 768)], _TOKENS
    ),
    _pattern(
        "layer-norm-relu", lambda norm, x: norm(x).relu(), lambda: [nn.LayerNorm(768)], _TOKENS
    ),
    _pattern("rms-norm", lambda norm, x: norm(x), lambda: [nn.RMSNorm(768)], _TOKENS),
    _pattern(
        "causal-attention",
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        list,
        *[_HEADS] * 3,
    ),
]
