"""What each way to keep weights fresh adds to a call, over the same engine with no watch at all."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import timing
from benchmarks.cuts import checked_pieces
from benchmarks.machine import describe
from benchmarks.models import CASES
from fxsplit_backend.weights import snapshot
from fxsplit_backend.weights.binding import WeightBinding

SECONDS = 6
MODELS = ("minilm", "distilbert", "resnet-50")

Timed = Callable[[], float]


def _digests(binding: WeightBinding, args: Sequence[Any]) -> bool:
    """What a call does for a weight that has a NumPy view."""
    return all(taken.equals(args[i]) for i, taken in binding._snapshots.items())


def _copies(binding: WeightBinding, args: Sequence[Any]) -> bool:
    if "copies" not in vars(binding):
        vars(binding)["copies"] = {i: args[i].clone() for i in binding.frozen}
    return all(args[i].equal(copy) for i, copy in vars(binding)["copies"].items())


def _timed(call: Callable[[], object], **methods: Any) -> float:
    with mock.patch.multiple(WeightBinding, **methods) if methods else contextlib.nullcontext():
        return timing.seconds_of(call)


def _cost(timed: Timed, unwatched: Timed, in_bursts: bool = False) -> str:
    """Two calls of one engine can alternate. Anything else brings its own threads and caches."""

    def seconds(call: Timed) -> float:
        if not in_bursts:
            return call()
        timing.settle()
        return statistics.median([call() for _ in range(6)][2:])

    ratios, deadline = [], time.perf_counter() + SECONDS
    while len(ratios) < 3 or time.perf_counter() < deadline:
        first, second, third, fourth = map(seconds, (timed, unwatched, unwatched, timed))
        ratios.append((first + fourth) / (second + third))
    measured = timing.Timing(tuple(ratios))
    return f"{measured.median - 1:+.1%} ±{measured.uncertainty:.1%}"


@torch.no_grad()
def measure(name: str) -> None:
    model, inputs = CASES[name].load().eval(), CASES[name].inputs()[0]
    fast = torch.compile(model, backend="fxsplit")
    unfrozen = torch.compile(model, backend="fxsplit", options={"freeze_weights": False})
    for compiled in (fast, unfrozen):
        checked_pieces(compiled, model, *inputs)
    call = partial(fast, *inputs)
    for _ in range(3):  # Until the marks count.
        time.sleep(snapshot.SETTLING_SECONDS)
        call()
    no_watch = {"fits": lambda *_: True, "hold": lambda _: [], "was_overwritten": lambda *_: False}
    unwatched = partial(_timed, call, **no_watch)
    costs = {
        "marks and samples": _cost(partial(_timed, call, fits=WeightBinding.fits), unwatched),
        "marks alone": _cost(partial(_timed, call, was_overwritten=lambda *_: False), unwatched),
        "digests": _cost(partial(_timed, call, fits=_digests), unwatched),
        "copies": _cost(partial(_timed, call, fits=_copies), unwatched, in_bursts=True),
        "inputs": _cost(partial(_timed, partial(unfrozen, *inputs)), unwatched, in_bursts=True),
        "eager": _cost(partial(_timed, partial(model, *inputs)), unwatched, in_bursts=True),
    }
    checked_pieces(fast, model, *inputs)
    milliseconds = statistics.median(unwatched() for _ in range(15)) * 1e3
    print(f"{name}, {milliseconds:.1f} ms:", ", ".join(f"{k} {v}" for k, v in costs.items()))


if __name__ == "__main__":
    print(describe())
    for name in sys.argv[1:] or MODELS:
        torch.compiler.reset()
        measure(name)
