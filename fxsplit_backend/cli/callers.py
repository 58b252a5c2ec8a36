"""Turns samples into calls of a model, made as a service makes them."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.cli import hugging_face
from fxsplit_backend.cli.samples import Arguments, Kind, Sample, places_of

_NEW_TOKENS = 4
_MAIN_INPUTS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "sound",
    "input_features": "sound",
}


@dataclass(frozen=True)
class SampleCall:
    """A call that can be made of a model or of its twin. `where` names its samples."""

    where: str
    arguments: Arguments
    function_of: Callable[[Any], Callable[..., Any]]

    def __call__(self, model: Any) -> Any:
        args, kwargs = self.arguments
        return self.function_of(model)(*args, **kwargs)


class Caller:
    """Calls any model with saved arguments. `kinds` are the samples that it takes."""

    takes_pairs = False

    def __init__(self, model: Any, *kinds: Kind) -> None:
        self.model = model
        self.kinds: tuple[Kind, ...] = (*kinds, "saved call")
        weights = model.parameters() if isinstance(model, torch.nn.Module) else iter(())
        self._device = next((weight.device for weight in weights), None)

    def arguments(self, batch: Sequence[Sample]) -> Arguments:
        """Only texts come several to a batch."""
        arguments = batch[0].value if batch[0].kind == "saved call" else self._prepared(batch)
        return _torch.tree_map_only(torch.Tensor, lambda x: x.to(self._device), arguments)

    def call(self, batch: Sequence[Sample]) -> SampleCall:
        return SampleCall(places_of(batch), self.arguments(batch), lambda model: model)

    def _prepared(self, batch: Sequence[Sample]) -> Arguments:
        """For the other kinds, which a subclass takes."""
        raise NotImplementedError


class _LibraryCaller(Caller):
    """Calls a pipeline or a sentence-transformers model, which prepares its own inputs."""

    def __init__(self, model: Any, *kinds: Kind) -> None:
        super().__init__(model, *kinds)
        self.takes_pairs = hasattr(model, "rank") and hasattr(model, "predict")
        self._method = (
            "predict" if self.takes_pairs else "encode" if hasattr(model, "encode") else "__call__"
        )

    def call(self, batch: Sequence[Sample]) -> SampleCall:
        if batch[0].kind == "saved call":
            return super().call(batch)
        return SampleCall(
            places_of(batch), self.arguments(batch), operator.attrgetter(self._method)
        )

    def _prepared(self, batch: Sequence[Sample]) -> Arguments:
        kind, values = batch[0].kind, [sample.value for sample in batch]
        if kind == "sound":
            values = [sound.at(self.model.feature_extractor.sampling_rate) for sound in values]
        return (list(map(_as_pair, batch)) if self.takes_pairs else values,), {}


def _as_pair(sample: Sample) -> tuple[str, ...]:
    text = sample.value
    if len(pair := tuple(text.split("\t")) if isinstance(text, str) else text) != 2:
        raise ValueError(
            f"{sample.where} is not a pair: a cross-encoder takes two texts, with one tab between "
            "them or as a JSON list"
        )
    return pair


class _CheckpointCaller(Caller):
    """Calls a transformers model, through the tokenizer or the processor of its checkpoint."""

    def __init__(self, model: Any, name: str) -> None:
        self._name, self._parameters = name, inspect.signature(model.forward).parameters
        needs_both = {"input_ids", "pixel_values"} <= self._parameters.keys()
        kind = _MAIN_INPUTS.get(model.main_input_name)
        is_enough = model.can_generate() or not needs_both
        super().__init__(model, *([kind] if kind and is_enough else []))

    def call(self, batch: Sequence[Sample]) -> SampleCall:
        if not self.model.can_generate():
            return super().call(batch)
        args, kwargs = self.arguments(batch)
        kwargs.pop("decoder_input_ids", None)
        first: list[torch.Tensor] = []
        return SampleCall(
            places_of(batch), (args, kwargs), lambda m: functools.partial(_scores, m, first)
        )

    def _prepared(self, batch: Sequence[Sample]) -> Arguments:
        kind, values = batch[0].kind, [sample.value for sample in batch]
        config = self.model.config
        if kind == "text":
            positions = getattr(config, "max_position_embeddings", 0)
            limits = (n for n in (self._tokenizer.model_max_length, positions) if 0 < n < 2**31)
            longest = min((n - _NEW_TOKENS for n in limits), default=None)
            made = self._tokenizer(
                values, padding=True, truncation=True, max_length=longest, return_tensors="pt"
            )
        elif kind == "image":
            made = self._processor(values, return_tensors="pt").to(self.model.dtype)
        else:
            rate = self._processor.sampling_rate
            made = self._processor(values[0].at(rate), sampling_rate=rate, return_tensors="pt")
            made = made.to(self.model.dtype)
        inputs = dict(made)
        if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in self._parameters:
            start = getattr(config, "decoder_start_token_id", None) or 0
            inputs["decoder_input_ids"] = torch.full((len(values), 1), start)
        return (), inputs

    @functools.cached_property
    def _tokenizer(self) -> Any:
        is_a_decoder = self.model.can_generate() and not self.model.config.is_encoder_decoder
        return hugging_face.tokenizer_of(self._name, pads_left=is_a_decoder)

    @functools.cached_property
    def _processor(self) -> Any:
        kind = "AutoImageProcessor" if "image" in self.kinds else "AutoFeatureExtractor"
        return hugging_face.processor_of(self._name, kind)


def _scores(model: Any, first: list[torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Generates a few tokens, and returns the scores of each step.

    Every run chooses its tokens by the scores of the `first`, so that two runs can be compared.
    """
    own: list[torch.Tensor] = []

    def follow_the_first(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        own.append(scores)
        if len(own) > len(first):
            first.append(scores)
        return first[len(own) - 1].clone()

    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    with hugging_face.quiet():  # Each call would warn that these replace the checkpoint's own.
        model.generate(*args, **kwargs | lengths, logits_processor=[follow_the_first])
    return own


def caller_for(model: Any, checkpoint: str | None) -> Caller:
    """`checkpoint` is the name that a Hugging Face model was loaded by."""
    if checkpoint is not None and hasattr(model, "main_input_name"):
        return _CheckpointCaller(model, checkpoint)
    if hasattr(getattr(model, "feature_extractor", None), "sampling_rate"):
        return _LibraryCaller(model, "sound")
    if getattr(model, "image_processor", None) is not None:
        return _LibraryCaller(model, "image")
    if hasattr(model, "tokenizer"):
        sees = "image" in getattr(model, "modalities", ())
        return _LibraryCaller(model, "text", "image") if sees else _LibraryCaller(model, "text")
    return Caller(model)
