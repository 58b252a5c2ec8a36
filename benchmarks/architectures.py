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
    make: Callable[..., nn.Module]
    inputs: Inputs

    def build(self, **settings: Any) -> nn.Module:
        torch.manual_seed(0)
        return self.make(**settings).eval()


def _configured(name: str, settings: dict[str, Any], **changes: Any) -> nn.Module:
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings | changes))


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


def _layers(count: int) -> dict[str, Any]:
    return {"num_hidden_layers": count}


def _stacks(count: int) -> dict[str, Any]:
    return {"encoder_layers": count, "decoder_layers": count}


def _deep_backbone(*stages: int) -> dict[str, Any]:
    return {"backbone_config": _backbone(*stages)["backbone_config"] | _RESNET_50}


_RESNET_50 = {"depths": [3, 4, 6, 3]}
#: The depth of a well-known checkpoint of each, as changes to its settings.
_REAL_DEPTHS: dict[str, dict[str, Any]] = {
    "BertModel": _layers(12),
    "RobertaModel": _layers(12),
    "AlbertModel": _layers(12),
    "DebertaV2Model": _layers(24),
    "MPNetModel": _layers(12),
    "ModernBertModel": _layers(22),
    "GPT2LMHeadModel": {"n_layer": 12},
    "LlamaForCausalLM": _layers(32),
    "Qwen3ForCausalLM": _layers(28),
    "Gemma2ForCausalLM": _layers(26),
    "GPTNeoXForCausalLM": _layers(24),
    "OPTForCausalLM": _layers(12),
    "BloomForCausalLM": {"n_layer": 24},
    "FalconForCausalLM": _layers(32),
    "T5ForConditionalGeneration": {"num_layers": 12},
    "BartForConditionalGeneration": _stacks(12),
    "M2M100ForConditionalGeneration": _stacks(12),
    "MixtralForCausalLM": _layers(32),
    "Qwen3MoeForCausalLM": _layers(48),
    "ViTModel": _layers(12),
    "CLIPVisionModel": _layers(12),
    "SwinModel": {"depths": [2, 2, 6, 2], "num_heads": [2, 4, 4, 4], "embed_dim": 32}
    | {"patch_size": 2},
    "ResNetModel": _RESNET_50,
    "ConvNextModel": {"num_stages": 4, "depths": [3, 3, 9, 3], "hidden_sizes": [32, 64, 64, 128]},
    "MobileNetV2Model": {},
    "SegformerForSemanticSegmentation": {"num_encoder_blocks": 4, "depths": [2, 2, 2, 2]}
    | {"hidden_sizes": [32, 64, 64, 128], "sr_ratios": [8, 4, 2, 1], "patch_sizes": [7, 3, 3, 3]}
    | {"strides": [4, 2, 2, 2], "num_attention_heads": [1, 2, 4, 8], "mlp_ratios": [4, 4, 4, 4]},
    "YolosForObjectDetection": _layers(12),
    "DetrForObjectDetection": _stacks(6) | _deep_backbone(4),
    "DeformableDetrModel": _stacks(6) | _deep_backbone(2, 3),
    "Wav2Vec2Model": _layers(12),
    "WavLMModel": _layers(12),
    "WhisperModel": _stacks(12),
    "PatchTSTForPrediction": _layers(3),
    "PatchTSMixerForPrediction": {"num_layers": 8},
}


def at_real_depth(name: str) -> dict[str, dict[str, Any]]:
    """Settings for `build`, with each kind of attention that it has, by words that say which.

    There are none for the models of `irregular_models`, which have one depth.
    """
    if name in _IRREGULAR:
        return {}
    depth = _REAL_DEPTHS[name]
    kinds = ["eager", "sdpa"] if getattr(transformers, name)._supports_sdpa else ["eager"]
    # The key "" leaves out a backbone, which has no attention.
    return {f" at real depth, {k},": depth | {"attn_implementation": {"": k}} for k in kinds}
