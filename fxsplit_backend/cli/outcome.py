"""Measures a model that `fxsplit build` has compiled against eager, and puts that into words."""

import functools
import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fxsplit_backend import _torch
from fxsplit_backend.cli.callers import SampleCall
from fxsplit_backend.cli.timing import ROUNDS, take_turns
from fxsplit_backend.cli.typical_calls import TypicalCalls
from fxsplit_backend.options import Options
from fxsplit_backend.report import record, words
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.serving.modules import models_in
from fxsplit_backend.verify.measures import precision_error
from fxsplit_backend.weights.saved_state import SavedState


def precision_in_words(report: Json, precision: str | None) -> str:
    """What the warm-up's `report` says of the `precision` that was asked for."""
    if precision is None:
        return "the model's own"
    pieces = _acc_pieces(report)
    notes = [piece["notes"].get("precision", {}) for piece in pieces]
    shares = sorted(note["share_of_layers"] for note in notes if "share_of_layers" in note)
    if not shares:
        reasons = dict.fromkeys(note["because"] for note in notes if "because" in note)
        because = "; ".join(reasons) or "no piece on an engine has been lowered"
        return f"the model's own, and no layer in {precision}: {because}"
    if layers := [layer for piece in pieces for layer in piece["notes"].get("layers", ())]:
        counts = Counter(layer["precision"].replace(",", " ").split()[0] for layer in layers)
        lowered = [
            f"{kind} in {count}" for kind, count in sorted(counts.items()) if kind != "float"
        ]
        said = f"{words.listed(lowered)} of {words.count_of(len(layers), 'layer')}"
        said += f" in {len(report['graphs'])} graphs" * (len(report["graphs"]) > 1)
        said += f", and {counts['float']} left in float" * bool(counts["float"])
    else:
        span = dict.fromkeys(map(words.percent, (shares[0], shares[-1])))
        said = f"{precision} in {' to '.join(span)} of the layers"
    if others := len(pieces) - len(shares):
        said += f"; {others} of {len(pieces)} acc pieces stay wholly in float"
    return said


def measured(
    model: Any, eager: Any, calls: TypicalCalls, options: Options, seconds: float
) -> dict[str, str]:
    """The error and the speed of `model` on the tests, in words by their labels."""
    with undoing(eager, calls.tests):
        wanted = [_numbers(call, eager) for call in calls.tests]
    errors, fallbacks = [], []
    for call, want in zip(calls.tests, wanted, strict=True):
        with record() as report:
            got = _numbers(call, model)
        errors += [error_of(eager, options.precision, got, want)] if want else []
        fallbacks.append(_fallbacks(report.to_dict()))
    facts = {"error": _errors_in_words(errors, options, bool(calls.kept_out))}
    if count := sum(map(bool, fallbacks)):
        reasons = "; ".join(dict.fromkeys(reason for each in fallbacks for reason in each))
        facts["host"] = f"it stood in for an engine on {count} of those samples: {reasons}"
    return facts | {"speed": _speed_in_words(model, eager, calls.tests, seconds)}


def undoing(eager: Any, calls: Sequence[SampleCall]) -> SavedState:
    """Puts back what `calls` change: their arguments, and buffers that a twin shares."""
    weights = [weight for model in models_in(eager) for weight in model.parameters()]
    return SavedState(eager, [call.arguments for call in calls], without=weights)


def _acc_pieces(report: Json) -> list[Json]:
    return [piece for graph in report["graphs"] for piece in graph["pieces"] if piece["target"]]


def _fallbacks(report: Json) -> list[str]:
    """Why the host did an engine's work in one call. An error of 0 would otherwise mislead."""
    if not report["graphs"]:
        return ["no graph in the file fits the call"]
    return [reason for piece in _acc_pieces(report) for reason in piece["calls"]["host_reasons"]]


def error_of(
    model: Any, precision: str | None, got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]
) -> float:
    """As the tolerance is meant: int4 judges a language model's logits as softmax sees them."""
    parts = (part for each in models_in(model) for part in each.modules())
    rows = max((p.num_embeddings for p in parts if isinstance(p, torch.nn.Embedding)), default=-1)
    errors = (
        precision_error(a, b, as_text=precision == "int4" and b.shape[1:][-1:] == (rows,))
        for a, b in zip(got, want, strict=True)
    )
    return max(errors, default=0.0) if len(got) == len(want) else math.inf


def _numbers(call: SampleCall, model: Any) -> list[torch.Tensor]:
    torch.manual_seed(0)
    leaves = _torch.tree_leaves(call(model))
    arrays = [
        torch.as_tensor(x).clone() for x in leaves if isinstance(x, torch.Tensor | np.ndarray)
    ]
    floats = [float(x) for x in leaves if isinstance(x, float | np.floating)]
    return arrays + [torch.tensor(floats)] * bool(floats)


def _errors_in_words(errors: Sequence[float], options: Options, are_unseen: bool) -> str:
    if not errors:
        return "not measured, since the results hold no numbers"
    said = f"{max(errors):.2g}"
    if len(errors) > 1:
        said = f"{statistics.median(errors):.2g} as a median and {said} at worst"
    said += f", on {words.count_of(len(errors), 'sample')} that the warm-up "
    said += "did not see" if are_unseen else "saw too"
    if options.precision:
        within = sum(error <= options.tolerance for error in errors)
        said += f"; {within} within the tolerance of {options.tolerance:g}"
    return said


def _speed_in_words(model: Any, eager: Any, calls: Sequence[SampleCall], seconds: float) -> str:
    """Times whole calls, as many of them as `seconds` allows."""
    timed: list[SampleCall] = []
    deadline = time.perf_counter() + seconds / ROUNDS / 2
    while len(timed) < len(calls) and (not timed or time.perf_counter() < deadline):
        timed.append(calls[len(timed)])
        timed[-1](eager)

    def run(runner: Any) -> None:
        for call in timed:
            call(runner)

    rounds = take_turns([functools.partial(run, runner) for runner in (eager, model)], seconds)
    before, after = (statistics.median(times) / len(timed) for times in zip(*rounds, strict=True))
    return (
        f"{before / after:.2f} times eager's: {words.duration(after)} for "
        f"{words.duration(before)}, a sample at a time"
    )
