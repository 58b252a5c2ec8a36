"""Tells of a long wait on stderr: what is being compiled, why, and for how long."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

_PATIENCE, _TICK = 2.0, 0.25
#: A line that wraps cannot be written over.
_WIDEST = 60
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Wait:
    """`doing` is the stage that it has reached, and `remarks` go into its last line."""

    what: str
    why: str = ""
    doing: str = ""
    remarks: list[str] = field(default_factory=list)


@contextlib.contextmanager
def waiting(what: str, why: str = "", *, is_shown: bool, so_far: float = 0.0) -> Iterator[Wait]:
    """Goes round work that a caller waits for, and has waited for `so_far` seconds already.

    One wait of the process is shown at a time. Any that overlaps it is one of its stages.
    """
    wait = Wait(what, why)
    if not (is_shown and _log.isEnabledFor(logging.WARNING)):
        yield wait
        return
    own = _Display(wait, time.monotonic() - so_far)
    display = _displays.setdefault(os.getpid(), own)
    outcome = "stopped after"
    try:
        if display is own:
            own.start()
        else:
            display.stages.append(wait)
        yield wait
        outcome = "done in"
    finally:
        if display is own:
            del _displays[own.process]
            own.end(outcome)
        else:
            display.stages.remove(wait)
            display.stages[0].remarks += wait.remarks


class _Display:
    """The first of its `stages` is the wait itself. A thread of its own keeps the time."""

    def __init__(self, wait: Wait, start: float) -> None:
        self.stages, self.process, self._start = [wait], os.getpid(), start
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="fxsplit-progress", daemon=True)
        self._has_begun, self._width = False, 0
        is_a_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
        self._is_live = is_a_notebook or _is_a_terminal()

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits.
            self._thread.start()

    def end(self, outcome: str) -> None:
        if self.process != os.getpid():
            return
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._seconds() >= _PATIENCE:
            self._begin()
            wait = self.stages[0]
            words = ". ".join([f"{outcome} {self._seconds():.0f} s", *dict.fromkeys(wait.remarks)])
            if self._is_live:
                self._overwrite(words, "\n")
            else:
                _log.warning("fxsplit: %s: %s", wait.what, words)

    def _seconds(self) -> float:
        return time.monotonic() - self._start

    def _tick(self) -> None:
        while not self._ended.wait(max(_PATIENCE - self._seconds(), _TICK)):
            self._begin()
            if not self._is_live:
                return
            *inner, wait = reversed(self.stages)
            doing = next((stage.doing or stage.what for stage in inner), wait.doing)
            self._overwrite(f"{self._seconds():.0f} s{f', {doing}' * bool(doing)}"[:_WIDEST])

    def _begin(self) -> None:
        """On a line of its own, since the cursor may stand behind text that a program streams."""
        if not self._has_begun:
            self._has_begun, wait = True, self.stages[0]
            line = f"fxsplit: {wait.what}{f' ({wait.why})' * bool(wait.why)}"
            if self._is_live:
                _write(line + "\n")
            else:
                _log.warning("%s", line)

    def _overwrite(self, words: str, end: str = "") -> None:
        _write(f"\rfxsplit: {words:{self._width}}{end}")
        self._width = len(words)


def _is_a_terminal() -> bool:
    """A program's stand-in for stderr may have no more than `write`, or be closed."""
    with contextlib.suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The terminal may have gone.
        print(text, end="", file=sys.stderr, flush=True)


#: By process, since a forked child lacks the thread.
_displays: dict[int, _Display] = {}
