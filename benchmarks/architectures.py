"""Small models with random weights, and inputs for them at more than one size."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks import irregular_models

#: The keyword arguments of a call. A larger `step` gives a larger batch and a longer sequence.
Inputs = Callable[[int], dict[str, Any]]

_VOCABULARY = 500


@dataclass(frozen=True)
class Architecture:
    kind: str
    make: Callable[[], nn.Module]
    inputs: Inputs

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make().eval()


def _configured(name: str, settings: dict[str, Any]) -> nn.Module:
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings))


def _own_inputs(name: str, step: int) -> dict[str, Any]:
    model = irregular_models.MODELS[name]()
    return dict(zip(inspect.signature(model.forward).parameters, model.inputs(step), strict=True))


def _tokens(step: int, length: int = 16) -> Tensor:
    return torch.randint(4, _VOCABULARY, (2 + step, length + 21 * step))


def _text(step: int) -> dict[str, Any]:
    """The first row is padded."""
    ids = _tokens(step)
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _translation(step: int) -> dict[str, Any]:
    return {**_text(step), "decoder_input_ids": _tokens(step, 7)}


def _image(step: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(2 + step, 3, 64, 64)}


def _waveform(step: int) -> dict[str, Any]:
    return {"input_values": torch.randn(2 + step, 800 + 130 * step)}


def _spectrogram(step: int) -> dict[str, Any]:
    return {"input_features": torch.randn(2 + step, 20, 60), "decoder_input_ids": _tokens(step, 7)}


def _series(step: int) -> dict[str, Any]:
    return {"past_values": torch.randn(2 + step, 64, 5)}


_WIDTHS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_WORDS = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_WIDTHS, **_WORDS}
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = {**_GROUPED, "num_experts_per_tok": 2}
_GPT = {**_WORDS, "n_embd": 128, "n_layer": 2, "n_head": 4}
_T5 = {**_WORDS, "d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 2, "num_heads": 4}
_TWO_STACKS = {"d_model": 128} | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 256}.items()
}
_BART = {**_TWO_STACKS, **_WORDS, "decoder_start_token_id": 1}
_PATCHES = {**_WIDTHS, "image_size": 64, "patch_size": 16}
_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64, 64, 128], "depths": [1, 1, 1, 1]}
_STAGES = {"hidden_sizes": [64, 128], "depths": [1, 1]}
_WAVES = {
    **_WIDTHS,
    "conv_dim": (64, 64),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
_SERIES = {"num_input_channels": 5, "context_length": 64, "patch_length": 8, "patch_stride": 8}


def _backbone(*stages: int) -> dict[str, Any]:
    return {"backbone_config": {"model_type": "resnet", **_RESNET, "out_indices": list(stages)}}


_TABLE: dict[str, dict[str, tuple[Inputs, dict[str, Any]]]] = {
    "text encoder": {
        "BertModel": (_text, _TEXT),
        "RobertaModel": (_text, _TEXT),
        "AlbertModel": (_text, _TEXT),
        "DebertaV2Model": (
            _text,
            _TEXT | {"relative_attention": True, "position_buckets": 8, "pos_att_type": "p2c|c2p"},
        ),
        "MPNetModel": (_text, _TEXT),
        "ModernBertModel": (
            _text,
            _TEXT | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
        ),
    },
    "text decoder": {
        "GPT2LMHeadModel": (_text, _GPT),
        "LlamaForCausalLM": (_text, _GROUPED),
        "Qwen3ForCausalLM": (_text, _GROUPED),
        "Gemma2ForCausalLM": (_text, _GROUPED | {"sliding_window": 8}),
        "GPTNeoXForCausalLM": (_text, _TEXT),
        "OPTForCausalLM": (_text, _TEXT | {"ffn_dim": 256}),
        "BloomForCausalLM": (_text, _WORDS | {"hidden_size": 128, "n_layer": 2, "n_head": 4}),
        "FalconForCausalLM": (_text, _TEXT),
    },
    "encoder-decoder": {
        "T5ForConditionalGeneration": (_translation, _T5),
        "BartForConditionalGeneration": (_translation, _BART),
        "M2M100ForConditionalGeneration": (_translation, _BART),
    },
    "mixture of experts": {
        "MixtralForCausalLM": (_text, _EXPERTS | {"num_local_experts": 4}),
        "Qwen3MoeForCausalLM": (_text, _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 64}),
    },
    "vision": {
        "ViTModel": (_image, _PATCHES),
        "CLIPVisionModel": (_image, _PATCHES),
        "SwinModel": (
            _image,
            {"image_size": 64, "embed_dim": 64, "depths": [2, 1], "num_heads": [2, 4]}
            | {"window_size": 4},
        ),
        "ResNetModel": (_image, _RESNET),
        "ConvNextModel": (_image, _STAGES | {"num_stages": 2}),
        "MobileNetV2Model": (_image, {"depth_multiplier": 0.35, "initializer_range": 0.2}),
        "SegformerForSemanticSegmentation": (
            _image,
            _STAGES
            | {"num_encoder_blocks": 2, "sr_ratios": [4, 2], "patch_sizes": [7, 3]}
            | {"strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [4, 4]},
        ),
    },
    "detection": {
        "YolosForObjectDetection": (_image, _PATCHES | {"image_size": [96, 96]}),
        "DetrForObjectDetection": (_image, _TWO_STACKS | _backbone(4) | {"num_queries": 10}),
        "DeformableDetrModel": (
            _image,
            _TWO_STACKS | _backbone(2, 3) | {"num_queries": 10, "num_feature_levels": 2},
        ),
    },
    "speech": {
        "Wav2Vec2Model": (_waveform, _WAVES),
        "WavLMModel": (_waveform, _WAVES),
        "WhisperModel": (_spectrogram, _BART | {"num_mel_bins": 20, "max_source_positions": 30}),
    },
    "time series": {
        "PatchTSTForPrediction": (_series, _SERIES | {"num_hidden_layers": 2, "d_model": 128}),
        "PatchTSMixerForPrediction": (_series, _SERIES | {"num_layers": 2, "d_model": 128}),
    },
}

#: The others of `irregular_models` make no graph, or trip a guard by design.
_IRREGULAR = {
    "graph-network": "graph",
    "graph-attention": "graph",
    "spectrogram": "signal",
    "fourier-operator": "signal",
    "vocoder": "signal",
    "diffusion": "image generation",
    "tabular": "tabular",
}

ARCHITECTURES = {
    name: Architecture(kind, partial(_configured, name, settings), inputs)
    for kind, rows in _TABLE.items()
    for name, (inputs, settings) in rows.items()
} | {
    name: Architecture(kind, irregular_models.MODELS[name], partial(_own_inputs, name))
    for name, kind in _IRREGULAR.items()
}
