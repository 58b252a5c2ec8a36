"""`fxsplit profile`: which modules are slow inside the engine."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxsplit_backend.cli.errors import blamed_on
from fxsplit_backend.cli.models import add_model_arguments, load_model
from fxsplit_backend.cli.options import add_option_arguments, options_from
from fxsplit_backend.profiling import profile_modules
from fxsplit_backend.profiling.module_times import check_trace_path
from fxsplit_backend.report.report import check_path


def add_parser(subparsers: Any) -> None:
    summary = "time each module inside the engine, from the engine's own counters"
    parser = subparsers.add_parser("profile", help=summary, description=summary)
    add_model_arguments(parser)
    parser.add_argument("--top", type=_positive, default=20, metavar="N", help="rows to print")
    parser.add_argument("--calls", type=_positive, default=20, metavar="N", help="calls to average")
    parser.add_argument(
        "-o",
        "--output",
        "--report",
        action="append",
        type=_checked_by(check_path),
        default=[],
        metavar="FILE",
        help="save the report, with every row, as .html or .json; may be repeated",
    )
    parser.add_argument(
        "--trace",
        type=_checked_by(check_trace_path),
        metavar="FILE",
        help="save the timeline for Perfetto, as .json or .json.gz",
    )
    add_option_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    options = options_from(arguments)
    if arguments.trace in arguments.output:
        raise ValueError(f"the report and the trace cannot both be {arguments.trace}")
    model, args, kwargs = load_model(arguments)
    with blamed_on(f"cannot profile {arguments.model}"):
        times = profile_modules(model, args, kwargs, options, calls=arguments.calls)
    print(times.to_text(arguments.top), flush=True)
    for path in arguments.output:
        times.report.save(path)
    if arguments.trace is not None:
        times.save_trace(arguments.trace)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _checked_by(check: Callable[[Path], None]) -> Callable[[str], Path]:
    def parse(text: str) -> Path:
        path = Path(text).expanduser().absolute()
        try:
            check(path)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return path

    return parse
