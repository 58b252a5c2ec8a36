"""Models that are neither a plain transformer nor a plain CNN, with random weights.

Each one's `inputs(step)` gives new values on each call, and a larger batch for a larger step.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models import Inputs


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        for layer in self.layers:
            x = (x + torch.zeros_like(x).index_add_(0, target, layer(x)[source]) / 10).relu()
        return x

    def inputs(self, step: int = 0) -> Inputs:
        return torch.randn(5000 + step, 64), torch.randint(5000, (2, 50_000 + step))


class GraphAttention(GraphNetwork):
    """A softmax over each node's edges, as PyTorch Geometric spells it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        self.scores = nn.ModuleList(nn.Linear(64, 2) for _ in range(2))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        for layer, score in zip(self.layers, self.scores, strict=True):
            ends = score(h := layer(x))
            logit = functional.leaky_relu(ends[source, 0] + ends[target, 1], 0.2)
            most = x.new_zeros(len(x)).scatter_reduce(0, target, logit, "amax", include_self=False)
            weight = (logit - most[target]).exp()
            weight = weight / x.new_zeros(len(x)).scatter_add(0, target, weight)[target]
            messages = h.index_select(0, source) * weight[:, None]
            index = target[:, None].expand_as(messages)
            x = functional.elu(torch.zeros_like(h).scatter_add(0, index, messages))
        return x


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50_000, 32, mode="sum") for _ in range(12))
        self.bottom, self.top = _mlp(13, 128, 32), _mlp(13 * 32, 256, 64, 1)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        pooled = [bag(ids[:, field] % 50_000) for field, bag in enumerate(self.bags)]
        return self.top(torch.cat([self.bottom(dense), *pooled], 1)).sigmoid()

    def inputs(self, step: int = 0) -> Inputs:
        return torch.randn(256 + step, 13), torch.randint(2**40, (256 + step, 12, 10))


class HashedIds(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.mlp = nn.Embedding(100_000, 32), _mlp(16 * 32, 512, 256, 1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.mlp(self.table(ids % 100_000).flatten(1))

    def inputs(self, step: int = 0) -> Inputs:
        return (torch.randint(10**8, (256 + step, 16)),)


class Spectrogram(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("mel", torch.rand(80, 201))
        layers = [(nn.Conv1d(a, b, 3, padding=1), nn.GELU()) for a, b in pairwise([80, *[128] * 3])]
        self.layers = nn.Sequential(*(layer for pair in layers for layer in pair))

    def forward(self, sound: Tensor) -> Tensor:
        power = torch.stft(sound, 400, 160, window=self.window, return_complex=True).abs() ** 2
        return self.layers((self.mel @ power).clamp_min(1e-10).log10()).mean(-1)

    def inputs(self, step: int = 0) -> Inputs:
        return (torch.randn(2 + step, 48_000),)


class FourierOperator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lift, self.head = nn.Linear(2, 64), _mlp(64, 128, 1)
        self.modes = nn.Parameter(torch.randn(4, 64, 64, 16, dtype=torch.cfloat) / 64)
        self.local = nn.ModuleList(nn.Conv1d(64, 64, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x).transpose(1, 2)
        for modes, local in zip(self.modes, self.local, strict=True):
            mixed = torch.einsum("bix,iox->box", torch.fft.rfft(x)[..., :16], modes)
            x = functional.gelu(torch.fft.irfft(mixed, x.shape[-1]) + local(x))
        return self.head(x.transpose(1, 2))

    def inputs(self, step: int = 0) -> Inputs:
        return (torch.randn(8 + step, 256, 2),)


class _Words(nn.Module):
    def inputs(self, step: int = 0) -> Inputs:
        return (torch.randint(1000, (2 + step, 64)),)


class _LanguageModel(_Words):
    def __init__(self, config: transformers.PretrainedConfig) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False).logits


_SMALL = {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 2}


def mixtral() -> nn.Module:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return _LanguageModel(transformers.MixtralConfig(intermediate_size=512, **heads, **_SMALL))


def mamba() -> nn.Module:
    return _LanguageModel(transformers.MambaConfig(**_SMALL))


class LoopedExperts(_Words):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.router = nn.Embedding(1000, 256), nn.Linear(256, 4)
        self.experts = nn.ModuleList(_mlp(256, 1024, 256) for _ in range(4))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.table(ids).flatten(0, 1)
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            if len(rows):
                result.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return result


class Tagger(_Words):
    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(1000, 128), nn.Linear(256, 20)
        self.recurrent = kind(128, 128, 2, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.recurrent(self.table(ids))[0]).log_softmax(-1)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.SiLU())
            for a, b in pairwise([3, 32, 64, 128, 128])
        ]
        self.backbone, self.head = nn.Sequential(*stages), nn.Conv2d(128, 5, 1)

    def forward(self, image: Tensor) -> Tensor:
        found = self.head(self.backbone(image))[0].flatten(1).T * 100
        corners = found[:, :2].sigmoid() * 256
        boxes = torch.cat([corners, corners + found[:, 2:4].sigmoid() * 64], 1)
        order, kept = found[:, 4].argsort(descending=True), []
        while len(order) and len(kept) < 10:
            kept.append(best := boxes[order[0]])
            rest = boxes[order[1:]]
            sides = torch.minimum(best[2:], rest[:, 2:]) - torch.maximum(best[:2], rest[:, :2])
            area = (rest[:, 2:] - rest[:, :2]).prod(1)
            order = order[1:][sides.clamp_min(0).prod(1) < 0.9 * area]
        return torch.stack(kept)

    def inputs(self, step: int = 0) -> Inputs:
        return (torch.randn(1 + step, 3, 256, 256),)


class Diffusion(nn.Module):
    def __init__(self) -> None:
        import diffusers

        super().__init__()
        self.unet = diffusers.UNet2DModel(
            block_out_channels=(32, 64),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )

    def forward(self, image: Tensor, time: Tensor) -> Tensor:
        return self.unet(image, time).sample

    def inputs(self, step: int = 0) -> Inputs:
        return torch.randn(1 + step, 3, 32, 32), torch.randint(1000, (1 + step,))


class Tabular(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(100, 8) for _ in range(20))
        self.norm = nn.BatchNorm1d(10)
        self.cross = nn.ModuleList(nn.Linear(170, 170) for _ in range(3))
        self.deep = _mlp(170, 256, 128, 2)

    def forward(self, categories: Tensor, numbers: Tensor) -> Tensor:
        columns = [table(categories[:, i]) for i, table in enumerate(self.tables)]
        x = first = torch.cat([*columns, self.norm(numbers)], 1)
        for layer in self.cross:
            x = first * layer(x) + x
        return self.deep(x).softmax(-1)

    def inputs(self, step: int = 0) -> Inputs:
        return torch.randint(100, (512 + step, 20)), torch.randn(512 + step, 10)


class Vocoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        settings = {"upsample_initial_channel": 128, "initializer_range": 0.05}
        self.model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(**settings))

    def forward(self, mel: Tensor) -> Tensor:
        return self.model(mel)

    def inputs(self, step: int = 0) -> Inputs:
        return (torch.randn(1 + step, 32, 80),)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "graph-network": GraphNetwork,
    "graph-attention": GraphAttention,
    "recommender": Recommender,
    "hashed-ids": HashedIds,
    "spectrogram": Spectrogram,
    "fourier-operator": FourierOperator,
    "mixtral": mixtral,
    "looped-experts": LoopedExperts,
    "lstm": lambda: Tagger(nn.LSTM),
    "gru": lambda: Tagger(nn.GRU),
    "detector": Detector,
    "diffusion": Diffusion,
    "mamba": mamba,
    "tabular": Tabular,
    "vocoder": Vocoder,
}
