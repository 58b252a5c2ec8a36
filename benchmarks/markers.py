"""What ranges and markers cost with no tool attached, and how much engine time finds its module.

python -m benchmarks.markers [--only costs|attribution]
"""

import argparse
import statistics
import sys
import timeit

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.models import CASES
from benchmarks.timing import seconds_of
from fxsplit_backend.profiling import mark_layers, profile_modules, sessions
from fxsplit_backend.profiling.ranges import PieceRanges
from fxsplit_backend.profiling.timeline import nvtx_domain
from fxsplit_backend.runtime.events import audience

#: What was measured, the figure, the goal, and whether it is met.
Row = tuple[str, str, str, bool]

_PAIRS = 100


def costs() -> list[Row]:
    def bare(*args: object) -> None:
        pass

    listeners = [sessions.SessionListener(None), PieceRanges()]
    events = _added_microseconds(lambda args: audience(listeners), bare)
    marking = _marking_overhead()
    return [
        ("a graph's look for a tool or a session", f"{events:.2f} µs", "under 2 µs", events < 2),
        ("marking eager distilbert, 1x128", f"{marking:+.2%}", "under 5%", marking < 0.05),
    ]


def _added_microseconds(wrapped, bare) -> float:
    def microseconds(function) -> float:
        return timeit.timeit(lambda: function([]), number=10_000) * 100

    return statistics.median(microseconds(wrapped) - microseconds(bare) for _ in range(_PAIRS))


@torch.no_grad()
def _marking_overhead() -> float:
    """One model takes turns with and without its markers, and each way goes first as often."""
    case = CASES["distilbert"]
    model, (inputs,) = case.load().eval(), case.inputs()
    expected = model(*inputs)
    with mark_layers(model):
        torch.testing.assert_close(model(*inputs), expected, rtol=0, atol=0)

    def plain() -> float:
        return seconds_of(lambda: model(*inputs))

    def marked() -> float:
        with mark_layers(model):
            return plain()

    turns = [(plain, marked), (marked, plain)] * (_PAIRS // 2)
    pairs = [{way: way() for way in turn} for turn in turns]
    return statistics.median(pair[marked] / pair[plain] for pair in pairs) - 1


def attribution() -> list[Row]:
    """`verify` is on, so each piece is checked against eager before it is timed."""
    rows = []
    for name in ("distilbert", "resnet-50"):
        model, (inputs,) = CASES[name].load().eval(), CASES[name].inputs()
        for engine in ("openvino", "onnxruntime"):
            options = {"targets": [engine], "on_error": "raise"}
            share = profile_modules(model, inputs, options=options).attributed_share
            rows.append((f"attributed: {name}, {engine}", f"{share:.1%}", "90%", share >= 0.9))
    return rows


def main() -> int:
    parts = {"costs": costs, "attribution": attribution}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts, help="run one part")
    only = parser.parse_args().only
    if nvtx_domain() is not None:
        parser.error("an NVTX tool is attached, and the goals are for a run without one")
    rows = [row for name, part in parts.items() if only in (None, name) for row in part()]
    table = Table("", "measured", "goal", "")
    for *cells, met in rows:
        table.add_row(*cells, "" if met else "missed")
    Console().print(table)
    return 0 if all(met for *_, met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
