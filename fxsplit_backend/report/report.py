"""The Report that users hold, and the block that fills one."""

import contextlib
import copy
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fxsplit_backend._torch.breaks import BreakLog
from fxsplit_backend._torch.calls import watching
from fxsplit_backend.files.whole import write_whole
from fxsplit_backend.options import REPORT_SUFFIXES
from fxsplit_backend.report import data, stored
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.page import Table
from fxsplit_backend.report.recording import Recording
from fxsplit_backend.runtime.events import OWN, working

#: Bytes a second between the host and an engine.
DEFAULT_BANDWIDTH = 100 * 2**30


class Report:
    """The plan of each graph, and what its pieces did. Get one from `preview` or `record`."""

    # Each format is imported on first use, since a service that starts has no need of them.

    def __init__(self, read: Callable[[], Json]) -> None:
        self._read = read
        self._attachments: list[Json] = []

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Report":
        """A report that was saved as JSON. Raises ValueError for any other file."""
        loaded = stored.read(Path(path).expanduser())
        return Report(lambda: copy.deepcopy(loaded))

    @working(OWN)
    def to_dict(self) -> Json:
        """Plain data, the caller's to keep. docs/reference/formats.md lists the keys."""
        report = self._read()
        report["attachments"] += copy.deepcopy(self._attachments)
        return report

    @working(OWN)
    def to_text(self, *, full: bool = False) -> str:
        """One screen, with repeats folded; or, with `full`, every row and the node support."""
        from fxsplit_backend.report import text

        return text.render(self.to_dict(), full=full)

    @working(OWN)
    def to_html(self) -> str:
        from fxsplit_backend.report import html

        return html.render(self.to_dict())

    @working(OWN)
    def to_dot(self, *, piece: str | None = None, graph: int = 0) -> str:
        """Every graph, coloured by support and with a box round each piece; or one piece."""
        from fxsplit_backend.report import dot

        report = self.to_dict()
        return dot.render(report) if piece is None else dot.render_piece(report, graph, piece)

    @working(OWN)
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the suffix names. A reader never sees half a file."""
        path = Path(path).expanduser()
        formats = {
            ".txt": lambda: self.to_text() + "\n",
            ".json": lambda: json.dumps(self.to_dict(), allow_nan=False) + "\n",
            ".html": self.to_html,
            ".dot": self.to_dot,
        }
        check_path(path)
        content = formats[path.suffix.lower()]()
        write_whole(path, content)

    def attach(
        self,
        table: Table,
        node_facts: Mapping[int, Mapping[str, Mapping[str, str]]] | None = None,
    ) -> None:
        """Add a table of measurements to the text, the JSON and the page.

        `node_facts[graph][node]`, by position in "graphs" and by name, is shown on a click on
        that node, as in `{0: {"addmm_3": {"engine time": "41 us"}}}`.
        """
        attachment = {**vars(table), "node_facts": node_facts or {}}
        self._attachments.append(json.loads(json.dumps(attachment, allow_nan=False)))

    def __str__(self) -> str:
        return self.to_text()

    __repr__ = __str__


def check_path(path: Path) -> None:
    if path.suffix.lower() not in REPORT_SUFFIXES:
        raise ValueError(f"{path.name!r} must end in one of {', '.join(REPORT_SUFFIXES)}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write the report to {path}, which is a folder")


@contextlib.contextmanager
def reporting(
    recording: Recording, bandwidth: float, trials: data.Trials | None = None
) -> Iterator[Report]:
    """A live report of `recording`, with the graph breaks of the models that the block calls.

    `trials` makes it a preview's.
    """
    number = isinstance(bandwidth, int | float) and not isinstance(bandwidth, bool)
    if not number or not 0 < bandwidth < math.inf:
        raise ValueError(
            f"bandwidth must be a positive number of bytes a second, not {bandwidth!r}"
        )
    log = BreakLog()
    final: data.Met | None = None

    def read() -> Json:
        met = data.breaks_of(recording, log) if final is None else final
        return data.describe(recording, met, bandwidth, trials)

    try:
        with watching(recording):
            yield Report(read)
    finally:
        final = data.breaks_of(recording, log)


@contextlib.contextmanager
def record(*, bandwidth: float = DEFAULT_BANDWIDTH) -> Iterator[Report]:
    """Report on each graph that runs inside the block, in any thread, whenever it was compiled.

    `bandwidth` is that of the link between the host and an engine, in bytes a second.
    """
    recording = Recording()
    with reporting(recording, bandwidth) as report, recording.listening():
        yield report
