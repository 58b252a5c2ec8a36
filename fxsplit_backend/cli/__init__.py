"""The `fxsplit` command.

Each command is a module with `add_parser(subparsers)`, which adds its parser and calls
`set_defaults(run=...)` with a function from the parsed arguments to an exit status (None for 0).
For a mistake of the user's, a command raises one of `errors.USER_ERRORS`: `main` prints one line.
"""

import sys
import warnings
from collections.abc import Sequence

from fxsplit_backend.cli import bench, build, cache, place, preview, profile, run, targets
from fxsplit_backend.cli.errors import USER_ERRORS, Parser, one_line, show_warning
from fxsplit_backend.errors import FxsplitError

__all__ = ["main"]

_COMMANDS = (preview, bench, build, run, profile, place, targets, cache)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="fxsplit", description="See what runs where, why, and how fast.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return arguments.run(arguments) or 0
    except BrokenPipeError:  # The reader has seen enough, as `head` has.
        return 141
    except USER_ERRORS as error:
        # The lines of an FxsplitError are what was asked for, such as require_full's refusals.
        message = str(error) if isinstance(error, FxsplitError) else one_line(error)
        print(f"fxsplit: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
