"""Chooses the calls that `fxsplit build` warms a model up with, and those that it measures on."""

from collections.abc import Sequence
from dataclasses import dataclass

from fxsplit_backend.cli import hugging_face
from fxsplit_backend.cli.callers import Caller, SampleCall
from fxsplit_backend.cli.inputs import InputSpec, describe_call
from fxsplit_backend.cli.models import tensors_for
from fxsplit_backend.cli.samples import Arguments, Sample

_TEXTS = (
    "A short one.",
    "The train to the coast leaves at seven, and takes about three hours.",
    "How do I reset my password?",
    "Bread keeps longer in a cool, dry place than it does in the fridge, where it soon goes stale.",
    "Rain is likely this afternoon.",
    "She plays the cello in a small orchestra.",
    "Which planet is closest to the sun?",
    "The meeting was moved to Thursday because half of the team was away at a conference.",
    "Is the museum open on Mondays?",
    "Add the eggs one at a time, and beat well after each.",
)
#: One sample in so many is kept out of the warm-up.
_KEPT_OUT = 4
_BATCH = 4


@dataclass(frozen=True)
class TypicalCalls:
    """Each test has one sample. Of few samples none is `kept_out`, and all are tests too."""

    warming: list[SampleCall]
    tests: list[SampleCall]
    kept_out: int


def typical_calls(caller: Caller, samples: Sequence[Sample]) -> TypicalCalls:
    kept_out = len(samples) // _KEPT_OUT
    warming = samples[: len(samples) - kept_out]
    batches = [[sample] for sample in warming if sample.kind != "text"]
    if texts := [sample for sample in warming if sample.kind == "text"]:
        # Padded, single and equally long: a model may take another path for each.
        batches += [texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH)]
        batches += [texts[-1:], texts[:1] * 3]
    tests = [caller.call([sample]) for sample in samples[len(warming) :] or samples]
    return TypicalCalls(list(map(caller.call, batches)), tests, kept_out)


def stand_ins(caller: Caller, given: Arguments, specs: Sequence[InputSpec]) -> list[Sample]:
    """The samples when the user has none: a factory's call, sentences, or random tensors.

    `specs` are for a transformers model.
    """
    model, (args, kwargs) = caller.model, given
    is_made_up = hasattr(model, "main_input_name") and (specs or "text" not in caller.kinds)
    if is_made_up and not (args or kwargs):
        args, kwargs = tensors_for(
            hugging_face.complete_inputs(model, specs), (model, (), {}), None
        )
    if args or kwargs:
        return [Sample("saved call", describe_call(args, kwargs), (args, kwargs))]
    if "text" not in caller.kinds:
        raise ValueError(f"give the inputs of the {type(model).__name__} with --samples or --input")
    return [
        Sample("text", "a built-in sentence", (_TEXTS[2], text) if caller.takes_pairs else text)
        for text in _TEXTS
    ]
