"""Runs pretrained models against eager: `python -m benchmarks.real_models`.

Each is downloaded, and goes through `torch.compile` and through `accelerate`. Exits with 1 if one
differs from eager, warns, runs on no engine, or passes the time limit.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

import fxsplit_backend as fxsplit
from benchmarks import trials
from benchmarks.agreement import error_of, figures_of, passing, rounding_of, show
from benchmarks.pretrained import MODELS, SHAPES

#: So that each run builds its own engines.
_OPTIONS = {"cache_dir": None}


def _compile(model: nn.Module) -> None:
    """In place, so that `generate` calls it."""
    model.forward = torch.compile(model.forward, backend="fxsplit", options=_OPTIONS)


ROUTES: dict[str, Callable[[nn.Module], object]] = {
    "compile": _compile,
    "accelerate": lambda model: fxsplit.accelerate(model, _OPTIONS),
}


@torch.no_grad()
def measure(name: str, route: str) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    pretrained = MODELS[name]
    model = pretrained.load()
    calls = [pretrained.inputs(pretrained.name, step) for step in range(SHAPES)]
    wanted = [pretrained.call(model, call) for call in calls]
    ROUTES[route](model)
    with fxsplit.record() as report, warnings.catch_warnings():
        warnings.simplefilter("error", fxsplit.FxsplitWarning)
        got = [pretrained.call(model, call) for call in calls]
    figures = figures_of(report, error_of(got, wanted))
    return passing(figures, lambda: rounding_of(pretrained.load(), calls, pretrained.call))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.real_models", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    trials.add_arguments(parser, limit=600)
    args = parser.parse_args()
    chosen = {f"{n} by {r}": partial(measure, n, r) for n in args.only for r in args.routes}
    return int(any(outcome.failure for outcome in show(trials.run_all(chosen, args))))


if __name__ == "__main__":
    sys.exit(main())
