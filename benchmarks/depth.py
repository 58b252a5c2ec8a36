"""How the time to lower a model grows with its depth: `python -m benchmarks.depth`.

Each kind of model is traced once at 3 and at 30 layers. Then the two are lowered in turn, from the
ATen graph to an engine that has served a call, with no cache. Exits with 1 if a ratio is past the
goal.
"""

import argparse
import copy
import gc
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import fxsplit_backend as fxsplit
from benchmarks.agreement import error_of, figures_of, passing
from benchmarks.deep_models import KINDS, build
from benchmarks.timing import interleave
from fxsplit_backend.assembly import assemble
from fxsplit_backend.frontend.aten import CapturedGraph, for_each_aten_graph
from fxsplit_backend.option_parser import parse_options

DEPTHS = 3, 30
#: Ten times the layers may take at most this many times as long.
GOAL = 12
_TARGETS = "openvino", "onnxruntime"


def lowering(kind: str, depth: int, target: str) -> Callable[[], float]:
    """A function that lowers the model anew, checks it against eager, and returns the seconds."""
    options = parse_options({"targets": [target], "verify": False, "cache_dir": None}, None)
    model, arguments = build(kind, depth)
    seconds = []

    def lowered_on_each_call(captured: CapturedGraph) -> Callable[[list[Any]], Any]:
        def run(inputs: list[Any]) -> Any:
            start = time.perf_counter()
            results = assemble(captured)(inputs)
            seconds.append(time.perf_counter() - start)
            return results

        return run

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        return for_each_aten_graph(graph, inputs, options, lowered_on_each_call)

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def once() -> float:
        gc.collect()
        with fxsplit.record() as report:
            got = compiled(*copy.deepcopy(arguments))
        passing(figures_of(report, error_of(got, model(*copy.deepcopy(arguments)))))
        return seconds.pop()

    once()
    return once


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.depth", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--targets", nargs="+", choices=_TARGETS, default=_TARGETS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    table = Table("model", "target", *(f"{n} layers" for n in DEPTHS), f"ratio (goal {GOAL})")
    ratios = []
    for kind in args.only:
        for target in args.targets:
            torch.compiler.reset()
            runs = {str(depth): lowering(kind, depth, target) for depth in DEPTHS}
            gc.freeze()  # Otherwise a collection goes through all that torch has imported.
            few, many = (timing.median for timing in interleave(runs, args.rounds).values())
            ratios.append(many / few)
            table.add_row(kind, target, f"{few:.3f} s", f"{many:.3f} s", f"{ratios[-1]:.1f}")
    Console().print(table)
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
