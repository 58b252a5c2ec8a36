"""The flags that say what becomes of a report."""

import argparse
import math
from pathlib import Path

from fxsplit_backend.report import DEFAULT_BANDWIDTH, Report
from fxsplit_backend.report.report import check_path

_GIB = 2**30


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the report")
    group.add_argument(
        "-o",
        "--output",
        "--report",
        action="append",
        type=_path,
        default=[],
        metavar="FILE",
        help="also save it as .txt, .json, .html or .dot; may be repeated",
    )
    group.add_argument("--full", action="store_true", help="print every row, and the node support")
    group.add_argument(
        "--bandwidth",
        type=_bytes_a_second,
        default=DEFAULT_BANDWIDTH,
        metavar="GIB_PER_S",
        help=f"of the link between host and engine (default: {DEFAULT_BANDWIDTH // _GIB})",
    )


def show(report: Report, arguments: argparse.Namespace) -> None:
    print(report.to_text(full=arguments.full), flush=True)
    for path in arguments.output:
        report.save(path)


def _path(text: str) -> Path:
    path = Path(text).expanduser().absolute()  # A script may change the current folder.
    try:
        check_path(path)
    except (ValueError, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path


def _bytes_a_second(text: str) -> float:
    try:
        gib = float(text)
    except ValueError:
        gib = math.nan
    if not 0 < gib < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of GiB/s, got {text!r}")
    return gib * _GIB
