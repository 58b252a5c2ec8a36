"""The file of the `report` option, kept up to date while the program runs."""

import atexit
import functools
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from fxsplit_backend.errors import warn
from fxsplit_backend.plan import Plan
from fxsplit_backend.report import data
from fxsplit_backend.report.recording import Recording
from fxsplit_backend.report.report import DEFAULT_BANDWIDTH, Report
from fxsplit_backend.runtime.events import GraphNotes

#: Writing new counts alone may take this many seconds, and then this share of the time.
_ALLOWANCE = 0.25
_SHARE = 0.01


class ReportFile(Recording):
    """All the graphs of this process that were compiled with one path."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._process = os.getpid()
        self._writing = threading.Lock()
        self._news_written = 0
        self._due = 0.0
        self._warned = False
        atexit.register(self._flush)

    def graph_ran(self, graph: GraphNotes, plan: Plan, reasons: Sequence[str | None]) -> None:
        """Write at once whatever is new, and higher counts as often as is cheap."""
        super().graph_ran(graph, plan, reasons)
        if os.getpid() != self._process:  # The file is the parent's.
            return
        if self.news != self._news_written:
            self._flush()
        elif (start := time.monotonic()) >= self._due:
            self._flush()
            spent = time.monotonic() - start
            self._due = max(self._due, start - _ALLOWANCE / _SHARE) + spent / _SHARE

    def _flush(self) -> None:
        """At exit too, since calls that have gone to eager meanwhile bring no event."""
        if not self.news or os.getpid() != self._process:
            return
        with self._writing:
            self._news_written = self.news
            report = Report(lambda: data.describe(self, data.breaks_of(self), DEFAULT_BANDWIDTH))
            try:
                report.save(self._path)
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    warn(f"The report cannot be written to {self._path}: {error}")


@functools.cache
def report_file(path: Path) -> ReportFile:
    return ReportFile(path)
