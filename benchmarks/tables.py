"""The results as `rich` tables."""

import statistics

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from benchmarks.contenders import RIVALS
from benchmarks.results import (
    MAX_ERROR,
    MAX_FIRST_CALL_SHARE,
    MIN_EXPORT_SHARE,
    Failed,
    Goal,
    Goals,
    Measured,
    Results,
)

LEGEND = """\
latency     geometric mean of interleaved rounds, ± its standard error; a mean over the shapes
first call  import the engine, compile or export, and run each shape once; nothing cached
peak        resident memory of the process, with PyTorch's model and the compiling
error       largest difference from eager, over eager's largest value
on engine   share of the FLOPs, where it can be measured"""


def case_table(case: str, results: Results, peak_flops: float) -> Group:
    headers = ("latency\nms", "±", "over\neager", "first\ncall s", "peak\nMB", "error")
    table = _table(case, "contender", *headers, "on\nengine", "acc\npieces")
    notes = []
    for name, row in results.items():
        if isinstance(row, Failed):
            table.add_row(name, Text("failed", "red"))
            notes.append(Text(f"{name} failed: {row.cause}", "red"))
            continue
        table.add_row(name, *_cells(row), style="bold" if name == "fxsplit" else None)
        if name == "fxsplit" and row.work and row.work.flops:
            share = row.work.flops / row.latency_seconds / peak_flops
            notes.append(
                Text(
                    f"fxsplit reaches {share:.0%} of the peak, {peak_flops / 1e9:.0f} GFLOP/s",
                    "dim",
                )
            )
        for reason, calls in row.work.host_reasons.items() if row.work else ():
            notes.append(Text(f"{name} used the host (calls: {calls}): {reason}", "yellow"))
    return Group(table, *notes, "")


def goals_table(goals: Goals) -> Group:
    table = _table(
        "fxsplit against its goals",
        "case",
        "split",
        f"error\n< {MAX_ERROR:.0e}",
        "share of the\nfaster export",
        f"first call over\nInductor's ≤ {MAX_FIRST_CALL_SHARE:.2f}",
    )
    for case, row in goals.cases.items():
        if isinstance(row, Failed):
            table.add_row(case, Text("failed", "red"))
            continue
        table.add_row(
            case,
            _verdict(row.split),
            _verdict(row.error, ".0e"),
            "-" if row.export_share is None else f"{row.export_share:.2f}",
            _verdict(row.first_call_share),
        )
    speeds = {"geometric mean": goals.fixed_shapes, "twenty shapes": goals.changing_shapes}
    lines = [
        Text.assemble(f"Share of the faster export ≥ {MIN_EXPORT_SHARE}, {name}: ", _verdict(goal))
        for name, goal in speeds.items()
        if goal is not None
    ]
    return Group(table, *lines, "")


def variant_line(name: str, shares: dict[str, float]) -> str:
    listed = ", ".join(f"{case} {share:.2f}" for case, share in shares.items())
    mean = statistics.geometric_mean(shares.values())
    return f"{name}, share of {' or '.join(RIVALS[name])}: {listed}; geometric mean {mean:.2f}\n"


def _table(title: str, first: str, *others: str) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )
    table.add_column(first, no_wrap=True)
    for header in others:
        table.add_column(header, justify="right")
    return table


def _cells(row: Measured) -> list[Text | str]:
    return [
        f"{row.latency_seconds * 1e3:.2f}",
        f"{row.spread:.0%}",
        f"{row.speedup:.2f}x",
        f"{row.first_call_seconds:.1f}",
        f"{row.peak_bytes / 1e6:.0f}",
        Text(f"{row.error:.0e}" if row.error else "0", "" if row.error < MAX_ERROR else "red"),
        f"{row.work.engine_share:.0%}" if row.work else "-",
        str(row.work.acc_pieces) if row.work else "-",
    ]


def _verdict(goal: Goal | None, spec: str = ".2f") -> Text:
    if goal is None:
        return Text("-")
    value = goal.value if isinstance(goal.value, str) else format(goal.value, spec)
    return Text(f"{value} ✓", "green") if goal.met else Text(f"{value} ✗", "red")
