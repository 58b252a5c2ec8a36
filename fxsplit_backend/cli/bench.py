"""`fxsplit bench`: the speed and the error against eager, on this machine."""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.inputs import describe_call
from fxsplit_backend.cli.models import add_model_arguments, load_model, with_inputs
from fxsplit_backend.cli.options import add_option_arguments, options_from
from fxsplit_backend.cli.output import add_output_arguments, show
from fxsplit_backend.cli.samples import load_samples
from fxsplit_backend.cli.timing import take_turns
from fxsplit_backend.cli.trade import show_trade
from fxsplit_backend.option_parser import TOLERANCES
from fxsplit_backend.report import record
from fxsplit_backend.verify.measures import peak_error
from fxsplit_backend.weights.saved_state import SavedState


def add_parser(subparsers: Any) -> None:
    summary = "compile a model, and compare its speed and results with eager's"
    parser = subparsers.add_parser("bench", help=summary, description=summary)
    add_model_arguments(parser)
    parser.add_argument("--dynamic", action="store_const", const=True, help="keep sizes symbolic")
    parser.add_argument(
        "--seconds", type=float, default=4.0, help="time for this long (default: 4)"
    )
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["all", *TOLERANCES],
        help="compare these precisions' speed and error instead",
    )
    parser.add_argument(
        "--samples",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="real inputs for --precision: a .txt with a text on each line, images, or a .pt",
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw --precision's result as SVG"
    )
    add_option_arguments(parser)
    add_output_arguments(parser)
    parser.set_defaults(run=run)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.seconds < math.inf:
        raise ValueError(f"--seconds must be a positive number, not {arguments.seconds:g}")
    if arguments.device == "meta":
        raise ValueError("meta tensors compute nothing, so there is nothing to time: use preview")
    if arguments.precision:
        return _compare_precisions(arguments)
    if arguments.samples or arguments.chart:
        raise ValueError("--samples and --chart go with --precision")
    options = options_from(arguments)
    model, args, kwargs = load_model(arguments)
    fast = torch.compile(model, backend="fxsplit", options=options, dynamic=arguments.dynamic)

    def on_fresh_inputs(function: Callable[..., Any]) -> Any:
        torch.manual_seed(0)
        own_args, own_kwargs = _torch.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return function(*own_args, **own_kwargs)

    with SavedState(model):
        want = _torch.tree_map_only(torch.Tensor, torch.clone, on_fresh_inputs(model))
    start = time.perf_counter()
    with (
        record(bandwidth=arguments.bandwidth) as report,
        blamed_on(f"cannot compile {arguments.model}"),
    ):
        got = on_fresh_inputs(fast)
    first_call = time.perf_counter() - start
    error = _worst_error(got, want)
    show(report, arguments)

    calls = [functools.partial(function, *args, **kwargs) for function in (model, fast)]
    rounds = take_turns(calls, arguments.seconds)
    eager, compiled = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratios = sorted(a / b for a, b in rounds)
    print(f"\ninputs          {describe_call(args, kwargs)}")
    print(f"first call      {first_call:.1f} s")
    print(f"relative error  {'no tensor to compare' if error is None else f'{error:.1e}'}")
    print(f"eager           {eager * 1e3:.3f} ms")
    print(f"fxsplit         {compiled * 1e3:.3f} ms")
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f} over {len(rounds)} rounds"
    print(f"speed-up        {eager / compiled:.2f}x ({spread})")


def _compare_precisions(arguments: argparse.Namespace) -> None:
    if arguments.output:
        raise ValueError("--precision makes no single report to save; --chart saves its picture")
    if (chart := arguments.chart) and (chart.suffix.lower() != ".svg" or not chart.parent.is_dir()):
        raise ValueError(f"--chart takes an .svg file in a folder that exists, not {chart}")
    arguments.option.append(("precision", "int8"))  # Without one, a tolerance is an error.
    options = options_from(arguments)
    if arguments.samples:
        samples = load_samples(arguments.samples, arguments.model)
        model = with_inputs(arguments)[0]
    else:
        model, args, kwargs = load_model(arguments)
        samples = [(args, kwargs)]
    show_trade(arguments, options, model, samples)


def _worst_error(got: Any, want: Any) -> float | None:
    pairs = zip(_torch.tree_leaves(got), _torch.tree_leaves(want), strict=True)
    errors = [peak_error(a, b) for a, b in pairs if isinstance(b, torch.Tensor) and b.numel()]
    return max(errors, default=None)
