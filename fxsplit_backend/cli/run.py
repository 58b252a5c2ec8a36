"""`fxsplit run`: a report on a script that already uses the backend."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from fxsplit_backend.cli.output import add_output_arguments, show
from fxsplit_backend.report import record


def add_parser(subparsers: Any) -> None:
    summary = "run a script that uses the backend, and report on every graph that it ran"
    parser = subparsers.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    add_output_arguments(parser)
    parser.add_argument("script", type=Path, help="a Python file; what follows it is the script's")
    parser.add_argument("script_arguments", nargs=argparse.REMAINDER, metavar="...")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Exits as the script does. The report is made even if the script fails."""
    script = arguments.script.expanduser()
    if not script.is_file():
        raise ValueError(f"there is no file {script}")
    try:
        compile(script.read_bytes(), str(script), "exec")
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{script} is not a Python script: {error}") from None
    before = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments.script_arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with record(bandwidth=arguments.bandwidth) as report:
            status = _exit_status(script)
    finally:
        sys.argv, sys.path[:] = before
    show(report, arguments)
    return status


def _exit_status(script: Path) -> int:
    path = str(script.absolute())
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as exiting:
        if isinstance(exiting.code, int | None):
            return exiting.code or 0
        print(exiting.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:  # Ctrl-C is how a server's script ends.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
