"""The report for a terminal. Lines of prose are never wrapped, so that they can be searched."""

import io
from collections import Counter
from collections.abc import Sequence

import rich.console
import rich.table
import rich.text

from fxsplit_backend.report import views, words
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.page import Table

#: The entries that a section shows on the one screen, and the characters of one line.
_MOST = {"pieces": 8, "facts": 4, "refused": 5, "breaks": 3, "advice": 3, "attached": 5}
_MOST["layers"] = 8
_LONGEST_LINE = 240

#: The lines of one entry of a section.
Entry = list[str]


def render(report: Json, *, full: bool) -> str:
    left_out = False

    def section(name: str, heading: str, entries: Sequence[Entry]) -> list[str]:
        nonlocal left_out
        shown = entries if full or len(entries) <= _MOST[name] + 1 else entries[: _MOST[name]]
        lines = [f"  {line}" for entry in shown for line in entry]
        if len(shown) < len(entries):
            left_out = True
            lines.append(f"  ... and {len(entries) - len(shown):,} more")
        return ["", heading, *lines] if lines else []

    def table(name: str, content: Table, *, titled: bool = True) -> list[str]:
        header, *rows = _aligned(content)
        lines = section(name, f"  {header}", [[row] for row in rows])
        if lines and titled:
            lines.insert(1, content.title)
        return lines + ([f"  {content.note}"] if lines and content.note else [])

    pieces = views.placed_pieces(report)
    rows = [[piece] for piece in pieces]
    if not full and len(rows) > _MOST["pieces"]:
        rows = views.alike(report, pieces)
    first, *rest = views.summary(report, full=full)
    counts, colon, places = first.partition(": ")
    lines = [f"{views.title(report)}: {counts}{colon}", *filter(None, [places]), *rest]
    rated = full or views.has_link(report)
    lines += table("pieces", views.pieces_table(report, "Pieces", rows, rated=rated), titled=False)
    if full and any(map(views.limits_applied, report["graphs"])):
        before = [[piece] for piece in views.placed_pieces(report, "pieces_before_limits")]
        lines += table(
            "pieces",
            views.pieces_table(report, "Before small ones were removed", before, rated=rated),
        )
    lines += section("facts", "Notes", _facts(report, pieces))
    lines += table("layers", views.layers_table(report, folded=not full))
    for group in views.grouped(views.refused(report), lambda refused: refused.runs_on):
        place = group[0].runs_on
        heading = "On the host" if place == "host" else f"Passed on to {place}"
        heading += f": {words.count_of(sum(refused.count for refused in group), 'node')}"
        lines += section("refused", heading, list(map(_refused, group)))
    lines += section("breaks", "Graph breaks", list(map(_graph_break, report["graph_breaks"])))
    lines += table("breaks", views.recompiles_table(report))
    lines += section("advice", "What to change", [[item["text"]] for item in report["advice"]])
    for attached in views.attached_tables(report):
        lines += table("attached", attached)
    if full:
        lines += table("support", views.support_table(report))
    else:
        whole = {f"  {item['text']}" for item in report["advice"]}  # Its gain stands at its end.
        lines += _accepted(report)
        lines = [line if line in whole else words.shortened(line, _LONGEST_LINE) for line in lines]
    if left_out:
        lines.append("For the rest: to_text(full=True), --full, or the HTML report.")
    return "\n".join(words.printable(line).rstrip() for line in lines)


def _aligned(content: Table) -> list[str]:
    grid = rich.table.Table.grid(padding=(0, 2))
    for row in (content.columns, *content.rows):
        cells = ("" if cell is None else words.printable(str(cell)) for cell in row)
        grid.add_row(*map(rich.text.Text, cells))
    file = io.StringIO()
    rich.console.Console(file=file, width=100_000, color_system=None, force_jupyter=False).print(
        grid
    )
    return file.getvalue().splitlines()


def _facts(report: Json, pieces: list[views.Placed]) -> list[Entry]:
    """Each fact once, with the pieces that it holds for. A trial that passed is the least news."""
    facts = [
        (views.piece_name(report, index, piece), f"{key}: {value}")
        for index, piece in pieces
        for key, value in views.piece_facts(piece).items()
    ]
    groups = views.grouped(facts, lambda fact: words.without_figures(fact[1]))
    groups.sort(key=lambda group: _rank(group[0][1]))
    columns = (zip(*group, strict=True) for group in groups)
    return [[f"{words.listed(names, 2)}: {words.with_ranges(texts)}"] for names, texts in columns]


def _rank(fact: str) -> int:
    if fact.startswith(("host calls", "trial: failed")):
        return 0
    return 2 if fact.startswith(("cache:", "checks:", "lowering_seconds:", "trial: passed")) else 1


def _refused(refused: views.Refused) -> Entry:
    where = refused.op + (f" at {refused.source}" if refused.source else "")
    where += f", in {refused.module}" if refused.module else ""
    times = f"{refused.count:,} x " if refused.count > 1 else ""
    chain = f" (pulled by {' <- '.join(refused.because)})" if refused.because else ""
    return [f"{times}{where}", f"    {'; '.join(refused.reasons)}{chain}"]


def _graph_break(graph_break: Json) -> Entry:
    return [
        f"{graph_break['source'] or 'an unknown line'}: {graph_break['code'] or ''}",
        f"    {views.break_in_words(graph_break)}",
    ]


def _accepted(report: Json) -> list[str]:
    """For each target, the operators that it supports, the most frequent first."""
    rows = [row for graph in report["graphs"] for row in graph["support"] if row["supported"]]
    lines = []
    for group in views.grouped(rows, lambda row: row["target"]):
        counts: Counter[str] = Counter()
        for row in group:
            counts[f"{row['op']}({', '.join(dict.fromkeys(row['dtypes']))})"] += row["count"]
        names = [name for name, _ in counts.most_common()]
        lines.append(f"{group[0]['target']} supports {words.listed(names, 2)}.")
    return ["", *lines] if lines else []
