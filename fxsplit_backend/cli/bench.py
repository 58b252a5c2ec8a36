"""`fxsplit bench`: the speed and the error against eager, on this machine."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.cli.callers import Caller, caller_for
from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.inputs import describe_call
from fxsplit_backend.cli.models import add_model_arguments, is_hugging_face, load_model, with_inputs
from fxsplit_backend.cli.options import add_option_arguments, options_from
from fxsplit_backend.cli.output import add_output_arguments, show
from fxsplit_backend.cli.samples import add_samples_argument, check_paths, read_samples
from fxsplit_backend.cli.timing import add_seconds_argument, check_seconds, take_turns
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
    add_seconds_argument(parser, 4)
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["all", *TOLERANCES],
        help="compare these precisions' speed and error instead",
    )
    add_samples_argument(parser)
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw --precision's result as SVG"
    )
    add_option_arguments(parser)
    add_output_arguments(parser)
    parser.set_defaults(run=run)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    check_seconds(arguments.seconds)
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
        blamed_on(f"cannot compile {arguments.model}", is_quiet=False),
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
    options = options_from(arguments, precision="int8")  # Without one, a tolerance is an error.
    if arguments.samples:
        check_paths(arguments.samples)
        name, model = arguments.model, with_inputs(arguments)[0]
        caller = caller_for(model, name) if is_hugging_face(name) else Caller(model)
        samples = [caller.arguments([s]) for s in read_samples(arguments.samples, caller.kinds)[0]]
    else:
        model, args, kwargs = load_model(arguments)
        samples = [(args, kwargs)]
    show_trade(arguments, options, model, samples)


def _worst_error(got: Any, want: Any) -> float | None:
    pairs = zip(_torch.tree_leaves(got), _torch.tree_leaves(want), strict=True)
    errors = [peak_error(a, b) for a, b in pairs if isinstance(b, torch.Tensor) and b.numel()]
    return max(errors, default=None)
