"""A user's mistake is one line on stderr. Anything else is a bug, and keeps its traceback."""

import argparse
import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from fxsplit_backend.errors import FxsplitError, FxsplitWarning

USER_ERRORS = (ValueError, OSError, ImportError, FxsplitError)

_LONGEST = 600


class Parser(argparse.ArgumentParser):
    """Every long flag may be written with underscores too, as torch's splitter allows."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def _parse_optional(self, arg_string: str) -> Any:
        flag, equals, value = arg_string.partition("=")
        if flag.startswith("--"):
            arg_string = flag.replace("_", "-") + equals + value
        return super()._parse_optional(arg_string)


def one_line(error: BaseException) -> str:
    line = " ".join(str(error).split()) or type(error).__name__
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]} ..."


@contextlib.contextmanager
def blamed_on(what: str, *, is_quiet: bool = True) -> Iterator[None]:
    """Around the user's own code or file: whatever it raises becomes "`what`: the cause".

    If it `is_quiet`, logging is off meanwhile, because torch logs a traceback before it raises.
    That hides progress too, so a call is tried in eager before it is compiled without.
    """
    before = logging.root.manager.disable
    logging.disable(logging.ERROR if is_quiet else before)
    try:
        yield
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's error.
        if isinstance(cause, FxsplitError):
            raise cause from None
        kind = f"{type(cause).__name__}: " * (type(cause) not in (ValueError, ImportError))
        raise ValueError(f"{what}: {kind}{one_line(cause)}") from error
    finally:
        logging.disable(before)


def show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: Any = None,
    line: str | None = None,
) -> None:
    """fxsplit's own warnings, without the line of fxsplit that gave them."""
    if issubclass(category, FxsplitWarning):
        print(f"fxsplit: warning: {message}", file=sys.stderr)
    else:
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))
