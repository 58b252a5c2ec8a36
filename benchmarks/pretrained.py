"""Pretrained models of unlike kinds, and calls of each at more than one shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

#: The keyword arguments of a call, from a model's name and which of `SHAPES` calls it is.
Inputs = Callable[[str, int], dict[str, Any]]

SHAPES = 3

_TEXTS = (
    ["The ferry leaves at noon.", "Bring a coat, since the wind on the upper deck is cold."],
    [
        "Nobody had watered the tomatoes.",
        "The bridge was closed for repairs, so the bus took the long road through the hills.",
        "What a fine morning!",
    ],
    [
        "She checked the figures twice, found that the second column had been copied from last "
        "year's report, and sent the whole thing back with a note.",
        "It rained.",
        "The library opens late on Thursdays.",
        "Is there any soup left?",
    ],
)
_RATE = 16_000
_GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}


@dataclass(frozen=True)
class Pretrained:
    """`loader` is a class of transformers, and `settings` are for its `from_pretrained`."""

    name: str
    loader: str
    inputs: Inputs
    settings: Callable[[str], dict[str, Any]] = field(default=lambda name: {})
    generates: bool = False

    def load(self) -> nn.Module:
        model, notes = getattr(transformers, self.loader).from_pretrained(
            self.name, output_loading_info=True, **self.settings(self.name)
        )
        if missing := [key for key in notes["missing_keys"] if "masked_spec_embed" not in key]:
            raise ValueError(f"{self.name} has no weights for {sorted(missing)}")
        return model.eval()

    def call(self, model: Any, inputs: dict[str, Any]) -> Any:
        if not self.generates:
            return model(**inputs)
        made = model.generate(**inputs, **_GREEDY, return_dict_in_generate=True, output_logits=True)
        return made.sequences, made.logits


def _tokenized(name: str, *texts: list[str], **settings: Any) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **settings)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(*texts, padding=True, return_tensors="pt"))


def _text(name: str, step: int) -> dict[str, Any]:
    return _tokenized(name, _TEXTS[step])


def _pairs(name: str, step: int) -> dict[str, Any]:
    return _tokenized(name, ["When does the boat go?"] * len(_TEXTS[step]), _TEXTS[step])


def _prompts(name: str, step: int) -> dict[str, Any]:
    return _tokenized(name, _TEXTS[step], padding_side="left")


def _translation(name: str, step: int) -> dict[str, Any]:
    return _tokenized(name, [f"translate English to German: {text}" for text in _TEXTS[step]])


def _photographs(name: str, step: int) -> dict[str, Any]:
    """Crops of scikit-learn's two, in a batch that grows."""
    from sklearn.datasets import load_sample_images

    photographs = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    crops = torch.stack([photographs[i % 2][:, :400, 60 * i :][..., :400] for i in range(2 + step)])
    pixels = functional.interpolate((crops / 255 - 0.45) / 0.225, 224, mode="area")
    return {"pixel_values": pixels.contiguous()}


def _sound(step: int) -> torch.Tensor:
    """Hums that swell and fade, over a little noise."""
    time = torch.arange(_RATE + 3000 * step) / _RATE
    pitches = 110.0 + 40 * torch.arange(2 + step)[:, None]
    hums = sum(torch.sin(math.tau * n * pitches * time) / n for n in range(1, 9))
    return 0.2 * hums * torch.sin(math.tau * 2 * time) + 0.01 * torch.randn(len(time))


def _waveform(name: str, step: int) -> dict[str, Any]:
    return {"input_values": functional.layer_norm(sound := _sound(step), sound.shape[1:])}


def _dictation(name: str, step: int) -> dict[str, Any]:
    """With the first tokens of a transcript, which ask for English and no timestamps."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(list(_sound(0).numpy()), sampling_rate=_RATE, return_tensors="pt")
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 440][: 3 + step]] * 2)
    return {**features, "decoder_input_ids": tokens}


def _eager_attention(name: str) -> dict[str, Any]:
    return {"attn_implementation": "eager"}


def _without_timm(name: str) -> dict[str, Any]:
    """DETR's backbone as transformers' own ResNet, which has other names for the same weights."""
    settings, _ = transformers.DetrConfig.get_config_dict(name)
    del settings["backbone"]
    backbone = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage, depth in enumerate(backbone.depths):
        for block in range(depth):
            old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            names[f"{old}.downsample.0"] = f"{new}.shortcut.convolution"
            names[f"{old}.downsample.1"] = f"{new}.shortcut.normalization"
            for n in range(3):
                names[f"{old}.conv{n + 1}"] = f"{new}.layer.{n}.convolution"
                names[f"{old}.bn{n + 1}"] = f"{new}.layer.{n}.normalization"
    return {
        "config": transformers.DetrConfig(**settings, backbone_config=backbone),
        "key_mapping": {f"conv_encoder.model.{a}": f"model.{b}" for a, b in names.items()},
    }


_CLASSIFIER = "AutoModelForSequenceClassification"

#: The slowest come first, so that no core is left waiting for one of them at the end.
MODELS = {
    "t5": Pretrained("google-t5/t5-small", "AutoModelForSeq2SeqLM", _translation, generates=True),
    "detr": Pretrained(
        "facebook/detr-resnet-50", "DetrForObjectDetection", _photographs, _without_timm
    ),
    "gpt2": Pretrained("distilbert/distilgpt2", "AutoModelForCausalLM", _prompts, generates=True),
    "wav2vec2": Pretrained("facebook/wav2vec2-base-960h", "AutoModelForCTC", _waveform),
    "mpnet": Pretrained("sentence-transformers/all-mpnet-base-v2", "AutoModel", _text),
    "whisper": Pretrained("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _dictation),
    "e5-eager": Pretrained("intfloat/e5-small-v2", "AutoModel", _text, _eager_attention),
    "dinov2": Pretrained("facebook/dinov2-small", "AutoModel", _photographs),
    "resnet": Pretrained("microsoft/resnet-50", "AutoModelForImageClassification", _photographs),
    "distilbert": Pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", _CLASSIFIER, _text
    ),
    "reranker": Pretrained("cross-encoder/ms-marco-MiniLM-L6-v2", _CLASSIFIER, _pairs),
    "minilm": Pretrained("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", _text),
}
