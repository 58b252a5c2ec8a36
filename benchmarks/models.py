"""The cases: a pretrained model, and the inputs that it is called with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    BertForSequenceClassification,
    BertModel,
    Dinov2Model,
    DistilBertModel,
    GPT2LMHeadModel,
    MobileNetV2Config,
    MobileNetV2ForImageClassification,
    PreTrainedModel,
    ResNetForImageClassification,
    ViTForImageClassification,
    Wav2Vec2ForCTC,
    WhisperModel,
)

Inputs = tuple[Tensor, ...]

TWENTY_SHAPES = (
    (2, 16), (4, 24), (1, 32), (3, 9), (8, 12), (1, 7), (5, 20), (2, 64), (6, 17), (1, 128),
    (7, 10), (4, 48), (3, 33), (1, 50), (2, 96), (8, 28), (5, 13), (6, 40), (3, 72), (1, 19),
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    name: str
    load: Callable[[], nn.Module]
    inputs: Callable[[], list[Inputs]]
    dynamic: bool = False
    """Whether the first two axes of every input change from call to call."""
    expected_split: tuple[str, ...] = ("acc",)


class Text(nn.Module):
    """Tensors in and one tensor out, which every exporter takes."""

    def __init__(self, model: nn.Module, **settings: object) -> None:
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **self.settings)[0]


class Signal(nn.Module):
    """A model of one image or sound."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, signal: Tensor) -> Tensor:
        return self.model(signal)[0]


@torch.library.custom_op("benchmarks::clip", mutates_args=())
def _clip(hidden: Tensor) -> Tensor:
    return torch.from_numpy(np.clip(hidden.numpy(), -3.0, 3.0))


@_clip.register_fake
def _(hidden: Tensor) -> Tensor:
    return torch.empty_like(hidden)


class _Clip(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        return _clip(hidden)


def _pretrained(architecture: type[PreTrainedModel], name: str) -> PreTrainedModel:
    return architecture.from_pretrained(name, dtype=torch.float32)


def _minilm() -> nn.Module:
    return Text(_pretrained(BertModel, "sentence-transformers/all-MiniLM-L6-v2"))


def _minilm_with_custom_op() -> nn.Module:
    model = _minilm()
    norm = "model.encoder.layer.2.output.LayerNorm"
    model.set_submodule(norm, nn.Sequential(model.get_submodule(norm), _Clip()))
    return model


def _bert_tiny() -> nn.Module:
    return Text(_pretrained(BertModel, "google/bert_uncased_L-2_H-128_A-2"))


def _reranker() -> nn.Module:
    return Text(_pretrained(BertForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2"))


def _distilbert() -> nn.Module:
    return Text(_pretrained(DistilBertModel, "distilbert/distilbert-base-uncased"))


def _distilgpt2() -> nn.Module:
    return Text(_pretrained(GPT2LMHeadModel, "distilbert/distilgpt2"), use_cache=False)


def _resnet(depth: int = 50) -> nn.Module:
    return Signal(_pretrained(ResNetForImageClassification, f"microsoft/resnet-{depth}"))


def _mobilenet() -> nn.Module:
    """Random weights. One batch sets the norms' statistics, so that values keep a usual size."""
    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1001))
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
    return Signal(model)


def _small_cnn() -> nn.Module:
    """Random weights, and a call of 2 to 3 ms."""
    torch.manual_seed(0)
    stages = (3, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 96, 2), (96, 96, 1)
    layers = [(nn.Conv2d(a, b, 3, step, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b, step in stages]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)
    return nn.Sequential(*(layer for stage in layers for layer in stage), *head)


def _dinov2() -> nn.Module:
    return Signal(_pretrained(Dinov2Model, "facebook/dinov2-small"))


def _vit() -> nn.Module:
    return Signal(_pretrained(ViTForImageClassification, "google/vit-base-patch16-224"))


def _wav2vec2() -> nn.Module:
    return Signal(_pretrained(Wav2Vec2ForCTC, "facebook/wav2vec2-base-960h"))


def _whisper_encoder() -> nn.Module:
    return Signal(_pretrained(WhisperModel, "openai/whisper-tiny").encoder)


def _tokens(*shapes: tuple[int, int]) -> list[Inputs]:
    """Padded as a tokenizer pads: the first row is full, and the others end earlier."""
    generator = torch.Generator().manual_seed(0)
    batches: list[Inputs] = []
    for batch, length in shapes:
        ids = torch.randint(1000, 30000, (batch, length), generator=generator)
        lengths = torch.randint(length // 2, length + 1, (batch, 1), generator=generator)
        lengths[0] = length
        batches.append((ids, (torch.arange(length) < lengths).long()))
    return batches


def _noise(*shape: int) -> list[Inputs]:
    return [(torch.randn(shape, generator=torch.Generator().manual_seed(0)),)]


_image = partial(_noise, 1, 3, 224, 224)


CASES = {
    case.name: case
    for case in (
        Case("minilm", _minilm, partial(_tokens, (1, 32))),
        Case("minilm-20-shapes", _minilm, partial(_tokens, *TWENTY_SHAPES), dynamic=True),
        Case("distilbert", _distilbert, partial(_tokens, (1, 128))),
        Case("resnet-50", _resnet, _image),
        Case("distilgpt2", _distilgpt2, partial(_tokens, (1, 64))),
        Case("dinov2-small", _dinov2, _image),
        Case(
            "minilm-custom-op",
            _minilm_with_custom_op,
            partial(_tokens, (1, 32)),
            expected_split=("acc", "host", "acc"),
        ),
    )
}
DEFAULT_CASES = tuple(CASES)
CASES |= {
    case.name: case
    for case in (
        Case("minilm-batch-32", _minilm, partial(_tokens, (32, 32))),
        Case("distilbert-20-shapes", _distilbert, partial(_tokens, *TWENTY_SHAPES), dynamic=True),
        Case("distilbert-batch-32", _distilbert, partial(_tokens, (32, 32))),
        Case("resnet-50-batch-32", _resnet, partial(_noise, 32, 3, 224, 224)),
        Case("whisper-encoder", _whisper_encoder, partial(_noise, 1, 80, 3000)),
        Case("vit-base", _vit, _image),
        Case("wav2vec2", _wav2vec2, partial(_noise, 1, 48000)),
        Case("bert-tiny", _bert_tiny, partial(_tokens, (1, 64))),
        Case("reranker", _reranker, partial(_tokens, (8, 64))),
        Case("resnet-18", partial(_resnet, 18), _image),
        Case("mobilenet-v2", _mobilenet, _image),
        Case("small-cnn", _small_cnn, partial(_noise, 1, 3, 160, 160)),
    )
}
