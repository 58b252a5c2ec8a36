"""Speed over eager on graph networks, recommenders, audio, experts and the like."""

import argparse
import contextlib
import copy
import io
import math
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

import fxsplit_backend as fxsplit
from benchmarks import contenders, machine, timing
from benchmarks.contenders import Job, Runner
from benchmarks.irregular_models import MODELS
from fxsplit_backend.verify.measures import peak_error


def _warmed_up(job: Job) -> Runner:
    model = fxsplit.accelerate(job.model)
    with fxsplit.warm_up():
        for inputs in job.inputs[:3]:
            model(*inputs)
    return Runner(model)


def _onnx_export(job: Job) -> Runner:
    """By tracing, which keeps recurrent layers whole and gets past Python's control flow."""
    try:
        torch.onnx.export(job.model, job.inputs[0], path := job.scratch / "m.onnx", dynamo=False)
        return contenders.load_onnx(job, path)
    except Exception:
        return contenders.CONTENDERS["onnxruntime-export"](job)


_OURS: dict[str, Callable[[Job], Runner]] = {
    "warm_up": _warmed_up,
    "accelerate": lambda job: Runner(fxsplit.accelerate(job.model)),
    "torch.compile": contenders.CONTENDERS["fxsplit"],
}
_EXPORTS = {"openvino": contenders.CONTENDERS["openvino-export"], "onnxruntime": _onnx_export}
WAYS = {**_OURS, **_EXPORTS, "inductor": contenders.CONTENDERS["inductor"]}
_OVER_THE_BEST = "warm_up over the best of eager and the exports"
_TOLERANCE = 1e-3


def _share(call: Callable[[], object]) -> str:
    with fxsplit.record() as report:
        call()
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    work = [sum(p["flops"] * p["calls"][at] for p in pieces) for at in ("engine", "host")]
    return f" ({work[0] / sum(work):.0%} of {len(pieces)})" if sum(work) else " (no graph)"


@torch.no_grad()
def measure(
    name: str, ways: list[str], rounds: int, scratch: Path
) -> tuple[list[str], dict[str, float]]:
    """The table's row, and each speed. A way that fails or is wrong on new inputs has none."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    inputs = [model.inputs() for _ in range(4)]
    calls, cells = {"eager": partial(model, *inputs[0])}, dict.fromkeys(ways, "")
    for way in ways:
        job = Job(copy.deepcopy(model), inputs, False, scratch)
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                runner = WAYS[way](job)
                timing.make_steady([partial(runner.call, *each) for each in inputs[:3]])
            error = peak_error(runner.call(*inputs[3]), model(*inputs[3]))
        except Exception:
            if way in _OURS:
                raise
            cells[way] = "fails"
            continue
        if error <= _TOLERANCE:
            calls[way] = partial(runner.call, *inputs[0])
        else:
            cells[way] = "wrong"
    times = timing.interleave({way: partial(timing.burst, calls[way]) for way in calls}, rounds)
    cells |= {way: _share(calls[way]) for way in _OURS if way in calls}
    speeds = {way: times["eager"].mean / times[way].mean for way in ways if way in times}
    row = [(f"{speeds[way]:.2f}" if way in speeds else "") + cells[way] for way in ways]
    if "warm_up" in speeds:
        speeds[_OVER_THE_BEST] = speeds["warm_up"] / max(1, *(speeds.get(w, 0) for w in _EXPORTS))
        error = math.hypot(times["eager"].uncertainty, times["warm_up"].uncertainty)
        row.append(f"{speeds[_OVER_THE_BEST]:.2f} ± {error:.0%}")
    return [name, f"{times['eager'].mean * 1e3:.2f}", *row], speeds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.irregular", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--rounds", type=int, default=30)
    arguments, console = parser.parse_args(), Console(highlight=False)
    warnings.simplefilter("ignore")
    console.print(machine.describe())
    columns = [*arguments.ways, *[_OVER_THE_BEST] * ("warm_up" in arguments.ways)]
    table, found = Table("model", "eager, ms", *columns, box=None), []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            row, speeds = measure(name, arguments.ways, arguments.rounds, Path(scratch))
        console.print(*row, sep=" | ", style="dim")
        table.add_row(*row)
        found.append(speeds)
    console.print(table, "In brackets: the graphs' share of FLOPs on an engine, and their pieces.")
    for way in columns:
        if speeds := [each[way] for each in found if way in each]:
            mean = statistics.geometric_mean(speeds)
            console.print(f"{way}: {mean:.2f} on {len(speeds)} models, at worst {min(speeds):.2f}")


if __name__ == "__main__":
    main()
