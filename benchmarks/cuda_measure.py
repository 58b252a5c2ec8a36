"""Checks and times the contenders on one case, and holds the times against the aims."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fxsplit_backend as fxsplit
from benchmarks import timing
from benchmarks.cuda_cases import Case
from fxsplit_backend.verify.measures import peak_error

EAGER, OVERHEAD = "eager", "inductor reduce-overhead"
GRAPHS, CUDNN = "fxsplit cudagraphs", "fxsplit cudnn"

#: The arguments of torch.compile for each contender.
Contenders = Mapping[str, Mapping[str, Any]]


def on_targets(*targets: Any, **options: Any) -> dict[str, Any]:
    return {"backend": "fxsplit", "options": {"targets": list(targets), **options}}


FOR_MODELS: Contenders = {
    "inductor": {},
    OVERHEAD: {"options": {"triton.cudagraphs": True, "graph_partition": True}},
    "fxsplit reduce-overhead": {"backend": "fxsplit", "mode": "reduce-overhead"},
    GRAPHS: on_targets("cudagraphs"),
    "fxsplit cudnn, cudagraphs": on_targets("cudnn", "cudagraphs"),
}
FOR_PATTERNS: Contenders = {CUDNN: on_targets("cudnn", require_full=True)}

#: Inductor warms up on its first call and captures on its second, so the third is a replay.
_CALLS_BEFORE_CHECK = 3
_LEAST_ALLOWED_ERROR = 1e-2
_ROUNDING_MARGIN = 4


@dataclass(frozen=True)
class Outcome:
    seconds: dict[str, timing.Timing]
    failures: dict[str, str]

    def speedup(self, contender: str, over: str) -> float | None:
        if contender not in self.seconds or over not in self.seconds:
            return None
        return self.seconds[over].median / self.seconds[contender].median


@dataclass(frozen=True)
class Aim:
    contender: str
    over: str
    least: float


def aims_of(case: Case) -> list[Aim]:
    if case.batch is None:
        return [Aim(CUDNN, EAGER, 1.0)]
    if case.synchronises:
        return [Aim(GRAPHS, OVERHEAD, 1.3)]
    return [Aim(GRAPHS, EAGER, 2.0), Aim(GRAPHS, OVERHEAD, 1.0)] if case.batch == 1 else []


@torch.no_grad()
def measure(case: Case, contenders: Contenders, device: str, rounds: int) -> Outcome:
    """In float16. A contender that fails, differs from eager or falls back gets no time."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, args = case.make()
    exact = model.to(device)(*(arg.to(device) for arg in args))
    model.half()
    args = tuple(x.to(device, torch.half if x.is_floating_point() else x.dtype) for x in args)
    want = model(*args)
    allowed = max(_LEAST_ALLOWED_ERROR, _ROUNDING_MARGIN * peak_error(want, exact))

    def finished(function: Callable[..., Tensor]) -> Tensor:
        result = function(*args)
        if result.is_cuda:
            torch.cuda.synchronize()
        return result

    calls, failures = {EAGER: partial(finished, model)}, {}
    for name, settings in contenders.items():
        call = partial(finished, torch.compile(model, fullgraph=True, dynamic=False, **settings))
        try:
            _check(call, want, allowed, settings.get("backend") == "fxsplit")
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        else:
            calls[name] = call
    bursts = {name: partial(timing.burst, call) for name, call in calls.items()}
    return Outcome(timing.interleave(bursts, rounds), failures)


def _check(call: Callable[[], Tensor], want: Tensor, allowed: float, is_fxsplit: bool) -> None:
    with warnings.catch_warnings(), fxsplit.record() as report:
        warnings.simplefilter("error", fxsplit.FxsplitWarning)
        for _ in range(_CALLS_BEFORE_CHECK):
            if not (error := peak_error(call(), want)) <= allowed:
                raise ValueError(f"it differs from eager by {error:.1e} (allowed {allowed:.1e})")
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    if is_fxsplit and not any(piece["target"] and piece["calls"]["engine"] for piece in pieces):
        raise ValueError("no piece ran on its target")
