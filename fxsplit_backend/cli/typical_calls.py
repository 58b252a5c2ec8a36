"""The calls that `fxsplit build` warms a model up with, made as its users make them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fxsplit_backend.cli import hugging_face
from fxsplit_backend.cli.inputs import InputSpec
from fxsplit_backend.cli.models import tensors_for

_TEXTS = (
    "A short one.",
    "The train to the coast leaves at seven, and takes about three hours.",
    "How do I reset my password?",
    "Bread keeps longer in a cool, dry place than it does in the fridge, where it soon goes stale.",
    "Rain is likely this afternoon.",
    "She plays the cello in a small orchestra.",
    "Which planet is closest to the sun?",
    "The meeting was moved to Thursday because half of the team was away at a conference.",
)
#: Padded, single and equally long: a model may take another path for each.
_BATCHES = (list(_TEXTS), [_TEXTS[1]], [_TEXTS[2]] * 3)
_NEW_TOKENS = 4

Calls = list[Callable[[], Any]]


def for_object(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Calls:
    """With no arguments, it has to be an object that takes text."""
    if args or kwargs:
        return [partial(model, *args, **kwargs)]
    if hasattr(model, "rank") and hasattr(model, "predict"):
        return [partial(model.predict, [(_TEXTS[2], text) for text in b]) for b in _BATCHES]
    if hasattr(model, "tokenizer"):
        return [partial(getattr(model, "encode", model), batch) for batch in _BATCHES]
    raise ValueError(f"give the inputs of the {type(model).__name__} with --input")


def for_checkpoint(model: Any, name: str, specs: Sequence[InputSpec]) -> Calls:
    if not hasattr(model, "main_input_name"):
        return for_object(model, (), {})
    if specs or model.main_input_name != "input_ids":
        complete = hugging_face.complete_inputs(model, specs)
        batches = [tensors_for(complete, (model, (), {}), None)[1]]
    else:
        tokenizer = hugging_face.tokenizer_of(name, pads_left=_is_decoder(model))
        batches = [
            tokenizer(b, padding=True, return_tensors="pt").to(model.device) for b in _BATCHES
        ]
    if not model.can_generate():
        return [partial(model, **batch) for batch in batches]
    for batch in batches:
        batch.pop("decoder_input_ids", None)
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    return [partial(model.generate, **batch, **lengths) for batch in batches]


def _is_decoder(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)
