"""Two ranks of one thread against one, and against the prediction.

    torchrun --nproc-per-node 2 -m benchmarks.placement_pipeline [CASE ...]

The one rank runs the whole model, compiled by fxsplit, on the same microbatches.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import fxsplit_backend as fxsplit
from benchmarks.models import CASES
from fxsplit_backend.placement import Device, Placement, place
from fxsplit_backend.verify.measures import peak_error

MODELS = ("resnet-50", "minilm", "distilbert")
MICROBATCHES = 16
ROUNDS = 5
DEVICES = [Device("cpu0", "2GB"), Device("cpu1", "2GB")]


def seconds_together(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - start


def shared_placement(model: torch.nn.Module, example: tuple[torch.Tensor, ...]) -> Placement:
    """One rank measures, while the other waits."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "placement.json")]
        if dist.get_rank() == 0:
            place(model, example, DEVICES, latencies="measure").save(paths[0])
        dist.broadcast_object_list(paths)
        placement = Placement.load(paths[0], model, example)
        dist.barrier()
    return placement


@torch.no_grad()
def compare(name: str) -> list[str]:
    model, example = CASES[name].load().eval(), CASES[name].inputs()[0]
    microbatches = [tuple(x.roll(shift, -1) for x in example) for shift in range(MICROBATCHES)]
    batch = [torch.cat(column) for column in zip(*microbatches, strict=True)]
    placement = shared_placement(model, example)
    pipeline = placement.pipeline(MICROBATCHES)
    whole = torch.compile(model, backend="fxsplit", dynamic=False)

    def alone() -> None:
        if pipeline.is_last:
            torch.cat([whole(*microbatch) for microbatch in microbatches])

    with fxsplit.record() as report:
        result = pipeline(*batch)
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    assert any(piece["calls"]["engine"] for piece in pieces), "no engine ran this stage"
    error = 0.0
    if pipeline.is_last:
        expected = model(*batch)
        error = peak_error(result, expected)
        assert error < 1e-4, f"{name} differs from eager by {error:.1e}"
    alone()
    rounds = [
        (seconds_together(alone), seconds_together(lambda: pipeline(*batch))) for _ in range(ROUNDS)
    ]
    one, two = (statistics.median(column) for column in zip(*rounds, strict=True))
    gain = statistics.median(a / b for a, b in rounds)
    predicted = placement.prediction.seconds(MICROBATCHES)
    times = [f"{seconds * 1e3:.0f} ms" for seconds in (one, two, predicted)]
    return [name, *times, f"{gain:.2f}", f"{predicted / two - 1:+.0%}", f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=MODELS, help=", ".join(CASES))
    cases = parser.parse_args().cases
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    columns = ("one rank", "two ranks", "predicted", "throughput", "prediction", "against eager")
    table = Table("model", *columns, title=f"{MICROBATCHES} microbatches")
    for name in cases:
        row = compare(name)
        table.add_row(*row)
        if dist.get_rank() == 1:
            print(*row, sep="  ", file=sys.stderr)
        torch.compiler.reset()
    if dist.get_rank() == 1:
        Console(width=110).print(table)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
