"""Serve int8 with inputs that drift from the warm-up's, and time what watching for that costs."""

import argparse
import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import fxsplit_backend as fxsplit
from benchmarks import machine, models, real_inputs, timing
from benchmarks.integers import MODELS
from benchmarks.models import Inputs
from fxsplit_backend.ir.quantization import rewrite
from fxsplit_backend.verify.envelope import Envelope
from fxsplit_backend.verify.measures import precision_error

TOLERANCE = 0.05
_WIDTH, _PEAK = 256, 6.0


@dataclass(frozen=True)
class Drift:
    """Each draws an input. All have one peak, so their magnitude tells them not apart."""

    before: Callable[[], Tensor]
    after: Callable[[], Tensor]


def _rows(wide: slice = slice(None), *, shift: float = 0, alike: bool = False) -> Tensor:
    """The channels in `wide` are twenty times the others. With `alike`, a row has one value."""
    widths = torch.full([_WIDTH], 0.05)
    widths[wide] = 1
    x = (torch.randn(2, 64, 1 if alike else _WIDTH) * widths + shift).clamp(-_PEAK, _PEAK)
    x[0, 0, 0] = _PEAK
    return x


def _one_loud_row() -> Tensor:
    x = _rows(slice(8))
    x[1, 17] = torch.randn(_WIDTH)
    return x


_FEW_WIDE = partial(_rows, slice(8))
DRIFTS = {
    "all channels widen": Drift(_FEW_WIDE, _rows),
    "other channels are the wide ones": Drift(_FEW_WIDE, partial(_rows, slice(100, 108))),
    "the mean moves": Drift(_FEW_WIDE, partial(_rows, slice(8), shift=0.5)),
    "one row is of another kind": Drift(_FEW_WIDE, _one_loud_row),
    "all but one channel fade": Drift(_rows, partial(_rows, slice(1))),
    "the channels become correlated": Drift(_rows, partial(_rows, alike=True)),
}


def mlp() -> nn.Module:
    """It ends in a norm, so its results have one size whatever comes in."""
    first, second = nn.Linear(_WIDTH, 1024, bias=False), nn.Linear(1024, 1024, bias=False)
    return nn.Sequential(first, nn.GELU(), second, nn.LayerNorm(1024)).eval()


def _warmed(model: nn.Module, calls: list[Inputs], **options: Any) -> nn.Module:
    given = {"precision": "int8", "tolerance": TOLERANCE, "progress": False, **options}
    fast = fxsplit.accelerate(copy.deepcopy(model), given)
    with fxsplit.warm_up():
        for inputs in calls:
            fast(*inputs)
    return fast


def _errors(calls: int) -> Table:
    table = Table("drift", "worst, unwatched", "worst", "past the tolerance", box=None)
    for name, drift in DRIFTS.items():
        model, worst = mlp(), []
        usual = [(drift.before(),) for _ in range(16)]
        later = [drift.after() for _ in range(calls)]
        for verify in (False, True):
            fast = _warmed(model, usual, verify=verify, cache_dir=None)
            for _ in range(300):  # Past the early checks.
                fast(drift.before())
            errors = []
            for x in later:
                errors.append(precision_error(fast(x), model(x)) / TOLERANCE)
                timing.wait_for_builder()  # Or float32 would serve most of them.
            worst.append(f"{max(errors):.2f}")
        table.add_row(name, *worst, f"{sum(error > 1 for error in errors)} of {calls}")
    return table


def _cost(name: str, rounds: int) -> list[str]:
    """Of the gauges and of judging their readings, between two engines with the same mix."""
    if name == "mlp":
        model, calls = mlp(), [(_FEW_WIDE(),) for _ in range(16)]
    else:
        checkpoint, kind, length = MODELS[name]
        model = getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32)
        model = (models.Signal if length is None else models.Text)(model).eval()
        calls, _ = real_inputs.passages(checkpoint, length) if length else real_inputs.photographs()
    watched = _warmed(model, calls)
    with mock.patch.object(rewrite, "watched", lambda *_: {}):
        plain = _warmed(model, calls)

    def without() -> float:
        with mock.patch.object(Envelope, "has_results", lambda *_: True):
            return timing.burst(partial(plain, *calls[0]))

    bursts = {"with": partial(timing.burst, partial(watched, *calls[0])), "without": without}
    times = timing.interleave(bursts, rounds)
    pairs = zip(times["with"].rounds, times["without"].rounds, strict=True)
    ratio = timing.Timing(tuple(a / b for a, b in pairs))
    cost = f"{ratio.median - 1:.1%} ± {ratio.uncertainty:.1%}"
    return [name, f"{times['without'].median * 1e3:.2f}", cost]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drift", description=__doc__)
    parser.add_argument("--calls", type=int, default=250, help="after each drift")
    timed = ["mlp", *(name for name, (_, kind, _) in MODELS.items() if "LM" not in kind)]
    parser.add_argument("--models", nargs="*", choices=timed, default=["mlp", "minilm"])
    parser.add_argument("--rounds", type=int, default=60)
    arguments, console = parser.parse_args(), Console(highlight=False)
    warnings.simplefilter("ignore", fxsplit.FxsplitWarning)
    torch.manual_seed(0)
    console.print(machine.describe(), end="\n\n")
    if arguments.calls:
        console.print(f"Errors over the tolerance of {TOLERANCE}:", _errors(arguments.calls))
    costs = Table("model", "ms", "cost of watching", box=None)
    for name in arguments.models:
        costs.add_row(*_cost(name, arguments.rounds))
    console.print(costs)


if __name__ == "__main__":
    main()
