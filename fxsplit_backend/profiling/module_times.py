"""What `profile_modules` found: as a table, in the report, and as a trace."""

import gzip
import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fxsplit_backend.profiling.attribution import ROOT, Kernel, label, shared_path
from fxsplit_backend.report import Report, words
from fxsplit_backend.report.page import Selection, Table

TRACE_SUFFIXES = (".json", ".json.gz")

_LONGEST_NAME = 80


class ModuleTimes:
    """`kernels` are those of one call of the model, in running order; `report` has the table."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        other_pieces: Mapping[str, float],
        report: Report,
        trace: dict[str, Any],
    ) -> None:
        self.kernels, self.report = tuple(kernels), report
        self._other_pieces, self._trace = other_pieces, trace
        graphs = enumerate(report.to_dict()["graphs"])
        self._work = {(i, n["name"]): n["flops"] for i, graph in graphs for n in graph["nodes"]}
        report.attach(self._table(), self._node_facts())

    @property
    def attributed_share(self) -> float:
        """The share of the kernels' time that belongs to a module; 0 if there are none."""
        total = _seconds(self.kernels)
        return _seconds([kernel for kernel in self.kernels if kernel.modules]) / (total or 1)

    def to_text(self, top: int = 20) -> str:
        """The `top` slowest modules."""
        import rich.console
        import rich.table
        import rich.text

        table = self._table()
        grid = rich.table.Table.grid(padding=(0, 2))
        for column in table.columns:
            grid.add_column(justify="right" if column in ("ms", "share") else "left")
        for row in (table.columns, *table.rows[:top]):
            grid.add_row(*(rich.text.Text(words.printable(cell)) for cell in row))
        file = io.StringIO()
        rich.console.Console(file=file, width=10_000, color_system=None, force_jupyter=False).print(
            grid
        )
        lines = [line.rstrip() for line in file.getvalue().splitlines()] if table.rows else []
        if len(table.rows) > top:
            lines.append(f"... and {len(table.rows) - top} more")
        return "\n".join([table.title, *lines, table.note])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline that Perfetto opens, as .json or .json.gz."""
        path = Path(path).expanduser()
        check_trace_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "wb") as file:
            file.write(json.dumps(self._trace).encode())

    def __str__(self) -> str:
        return self.to_text()

    __repr__ = __str__

    def _table(self) -> Table:
        groups: dict[Any, list[Kernel]] = defaultdict(list)
        for kernel in self.kernels:
            groups[tuple(map(words.block_pattern, kernel.modules)) or kernel.source].append(kernel)
        entries = [_entry(group, self._work) for group in groups.values()]
        entries += [_piece_entry(*piece) for piece in self._other_pieces.items()]
        entries.sort(key=lambda entry: -entry.seconds)
        total = sum(entry.seconds for entry in entries) or 1
        return Table(
            title="Slowest modules",
            columns=["ms", "share", "module", "source", "kernels"],
            rows=[[f"{s * 1e3:.3f}", f"{s / total:.1%}", *cells] for s, cells, *_ in entries],
            note=self._note(),
            searches=[entry.search for entry in entries],
            selects=[entry.nodes for entry in entries],
        )

    def _note(self) -> str:
        if not self.kernels:
            return "No piece ran on an engine with counters; openvino and onnxruntime have them."
        return (
            f"With counters on, kernels take {_seconds(self.kernels) * 1e3:.3f} ms a call, and "
            f"{words.percent(self.attributed_share)} of that is attributed to a module. "
            "A module's time leaves out its children's."
        )

    def _node_facts(self) -> dict[int, dict[str, dict[str, str]]]:
        kernels_of: dict[tuple[int, str], list[Kernel]] = defaultdict(list)
        for kernel in self.kernels:
            for node in kernel.nodes:
                kernels_of[kernel.graph, node].append(kernel)
        facts: dict[int, dict[str, dict[str, str]]] = defaultdict(dict)
        for (graph, node), kernels in kernels_of.items():
            fused = dict.fromkeys(n for kernel in kernels for n in kernel.nodes if n != node)
            facts[graph][node] = {
                "engine time": f"{_seconds(kernels) * 1e3:.3f} ms",
                "kernels": _names(kernels),
                **({"fused with": words.listed(list(fused), 8)} if fused else {}),
            }
        return facts


def check_trace_path(path: Path) -> None:
    if not path.name.lower().endswith(TRACE_SUFFIXES):
        raise ValueError(f"{path.name!r} must end in {' or '.join(TRACE_SUFFIXES)}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write the trace to {path}, which is a folder")


class _Entry(NamedTuple):
    """A row, and what a click on it shows."""

    seconds: float
    cells: list[str]
    search: str = ""
    nodes: Selection = ()


def _entry(kernels: list[Kernel], work: Mapping[tuple[int, str], int]) -> _Entry:
    """The slowest kernel's nodes come first, and of those the one with the most work."""
    kernels = sorted(kernels, key=lambda kernel: -kernel.seconds)
    slowest, copies = kernels[0], len({kernel.modules for kernel in kernels})
    name = label(slowest.modules)
    if copies > 1:
        name = f"{copies} x {label(list(map(words.block_pattern, slowest.modules)))}"
    each = ([(kernel.graph, node) for node in kernel.nodes] for kernel in kernels)
    nodes = [node for own in each for node in sorted(own, key=lambda n: -work.get(n, 0))]
    cells = [name, slowest.source or "", _names(kernels)]
    search = next((path for path in slowest.modules if path != ROOT), slowest.source or "")
    return _Entry(_seconds(kernels), cells, search, list(dict.fromkeys(nodes)))


def _piece_entry(name: str, seconds: float) -> _Entry:
    """A piece with no counters is one row, named as its range is but more briefly."""
    title, _, modules = name.partition("] ")
    shared = ".".join(shared_path(modules.split(", ")))
    if len(name) > _LONGEST_NAME:
        name = f"{title}] in {shared}" if shared else words.shortened(name, _LONGEST_NAME)
    return _Entry(seconds, [name, "", "no counters"], shared)


def _seconds(kernels: Sequence[Kernel]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def _names(kernels: Sequence[Kernel]) -> str:
    counts = Counter(kernel.name for kernel in sorted(kernels, key=lambda k: -k.seconds))
    return words.listed([name if n == 1 else f"{n} x {name}" for name, n in counts.items()], 2)
