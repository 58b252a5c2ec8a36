"""Models by their Hugging Face names, and the inputs that their configurations imply."""

import contextlib
import dataclasses
import importlib.util
import inspect
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.inputs import InputSpec
from fxsplit_backend.errors import nearest, warn

_SENTENCE_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
_CROSS_ENCODER_KEYS = {"sbert_ce_default_activation_function", "sentence_transformers"}
_TOKENS = 32
_DECODER_TOKENS = 8


def _transformers(name: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError(
            f"{name!r} is neither a .pt2 file nor package.module:factory, and a Hugging Face "
            "name needs transformers: pip install 'fxsplit[transformers]'"
        ) from None
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Holds back transformers' warnings."""
    logger = logging.getLogger("transformers")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)


def load(name: str, device: str | None, dtype: torch.dtype | str = torch.float32) -> Any:
    """The class that the checkpoint was saved from. No code of the hub's is run."""
    transformers = _transformers(name)
    with blamed_on(f"cannot load {name!r} as a Hugging Face model"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved_as: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if device == "meta":
            config.dtype = torch.float32
            with torch.device("meta"):
                return (saved_as or transformers.AutoModel.from_config)(config).eval()
        model = (saved_as or transformers.AutoModel).from_pretrained(name, dtype=dtype)
        return model.eval().to(device)


def load_as_served(name: str, kind: str | None, device: str | None) -> Any:
    """As the class named `kind` loads it by default, in the checkpoint's own dtype."""
    transformers = _transformers(name)
    if kind is None:
        with blamed_on(f"cannot load {name!r} as a Hugging Face model"):
            kind = _sentence_class(name, transformers)
        if kind and not importlib.util.find_spec("sentence_transformers"):
            warn(
                f"{name} is a {kind}, but sentence-transformers is not installed, so it is built "
                "for transformers' own class. A service that uses sentence-transformers cannot "
                "load that file."
            )
            kind = None
    if kind is None:
        return load(name, device, "auto")
    if kind in _SENTENCE_CLASSES:
        make = getattr(importlib.import_module("sentence_transformers"), kind)
    elif (make := getattr(getattr(transformers, kind, None), "from_pretrained", None)) is None:
        hint = nearest(kind, [*_SENTENCE_CLASSES, *dir(transformers)])
        raise ValueError(f"neither transformers nor sentence-transformers has a {kind}.{hint}")
    with blamed_on(f"cannot load {name!r} as a {kind}"):
        return make(name).eval().to(device)


def _sentence_class(name: str, transformers: Any) -> str | None:
    """The class of sentence-transformers that saved the checkpoint, if one did.

    It writes modules.json, and lately names the class. Older cross-encoders have neither, but a
    key in their configuration.
    """

    def read(file: str) -> Any:
        lenient = {"_raise_exceptions_for_missing_entries": False}
        path = transformers.utils.cached_file(name, file, **lenient)
        return json.loads(Path(path).read_bytes()) if path else {}

    if (own := read("config_sentence_transformers.json")) or read("modules.json"):
        return own.get("model_type", "SentenceTransformer")
    return "CrossEncoder" if _CROSS_ENCODER_KEYS & read("config.json").keys() else None


def tokenizer_of(name: str, *, pads_left: bool) -> Any:
    with blamed_on(f"cannot load the tokenizer of {name!r} (or give the inputs with --input)"):
        side = {"padding_side": "left"} if pads_left else {}
        tokenizer = _transformers(name).AutoTokenizer.from_pretrained(name, **side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def processor_of(name: str, kind: str) -> Any:
    """`kind` is AutoImageProcessor or AutoFeatureExtractor."""
    with blamed_on(f"cannot load the {kind} of {name!r} (or give saved calls as samples)"):
        return getattr(_transformers(name), kind).from_pretrained(name)


def complete_inputs(model: Any, given: Sequence[InputSpec]) -> list[InputSpec]:
    """`given`, each with a name, and whatever else the model needs."""
    main = model.main_input_name
    parameters = list(inspect.signature(model.forward).parameters)
    named = {spec.name: spec for spec in given if spec.name is not None}
    free = [name for name in dict.fromkeys([main, *parameters]) if name not in named]
    unnamed = [spec for spec in given if spec.name is None]
    if len(unnamed) > len(free):
        raise ValueError(f"{type(model).__name__} takes only {', '.join(parameters)}")
    named.update((n, dataclasses.replace(s, name=n)) for n, s in zip(free, unnamed, strict=False))
    if not given:
        both = {"input_ids", "pixel_values"} <= set(parameters)
        for name in ("input_ids", "pixel_values") if both else (main,):
            named[name] = InputSpec(name, _usual_shape(name, model.config))
    if "input_ids" in named and "attention_mask" in parameters:
        named.setdefault("attention_mask", InputSpec("attention_mask", named["input_ids"].shape))
    if getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters:
        shape = (next(iter(named.values())).shape[0], _DECODER_TOKENS)
        named.setdefault("decoder_input_ids", InputSpec("decoder_input_ids", shape))
    return list(named.values())


def _usual_shape(name: str, config: Any) -> tuple[int, ...]:
    if name == "input_ids":
        return (1, _TOKENS)
    if name == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return (1, getattr(vision, "num_channels", 3), *sides)
    if name == "input_values":
        return (1, 16000)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return (1, config.num_mel_bins, 2 * getattr(config, "max_source_positions", 1500))
    raise ValueError(f"give the shape of the model's input: --input {name}=SHAPE")
