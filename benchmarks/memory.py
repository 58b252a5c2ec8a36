"""Whether memory levels off over many shapes, and comes back when a model is deleted."""

import argparse
import ctypes
import gc
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import psutil
import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import fxsplit_backend as fxsplit

WIDTH = 256
MARKS = (0.0, 0.25, 0.5, 0.75, 1.0)
#: Of the growth over all shapes, at most this share or `NOISE_MB` may come in the second half.
MAX_LATE_GROWTH = 0.1
#: Of what the model and its engines took, at most this share or `NOISE_MB` may stay.
MAX_KEPT = 0.1
NOISE_MB = 20


@dataclass(frozen=True)
class Readings:
    """Resident megabytes over those of the process before it made the model."""

    at_marks: list[float]
    after_deleting: float

    @property
    def levels_off(self) -> bool:
        first, _, middle, _, last = self.at_marks
        return last - middle <= max(MAX_LATE_GROWTH * (last - first), NOISE_MB)

    @property
    def returns(self) -> bool:
        return self.after_deleting <= max(MAX_KEPT * self.at_marks[-1], NOISE_MB)


class Encoder(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 8))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        heads = self.projection(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.head(self.norm(x + mixed))


def resident_mb() -> float:
    """After the allocator has returned what is free, so that only memory in use counts."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return psutil.Process().memory_info().rss / 1e6


@torch.no_grad()
def serve(target: str, vocabulary: int, shapes: list[tuple[int, int]]) -> list[float]:
    model = Encoder(vocabulary).eval()
    fast = torch.compile(model, backend="fxsplit", dynamic=True, options={"targets": [target]})
    marks, readings = [round(mark * (len(shapes) - 1)) for mark in MARKS], []
    with fxsplit.record() as report:
        for index, shape in enumerate(shapes):
            result = fast(ids := torch.randint(vocabulary, shape))
            if index in marks:
                torch.testing.assert_close(result, model(ids), rtol=1e-4, atol=1e-4)
                readings.append(resident_mb())
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    if sum(piece["calls"]["engine"] for piece in pieces) != len(shapes):
        raise RuntimeError(f"{target} did not serve each shape in one piece:\n{report}")
    return readings


def measure(target: str, count: int) -> Readings:
    """A small model goes first, so that the libraries' own memory is not laid on the model."""
    shapes = [(batch, length) for batch in range(2, 34) for length in range(2, 130)]
    shapes = random.Random(0).sample(shapes, count)
    serve(target, 10, shapes[: len(MARKS)])
    torch.compiler.reset()
    before = resident_mb()
    readings = serve(target, 200_000, shapes)
    torch.compiler.reset()
    return Readings([reading - before for reading in readings], resident_mb() - before)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=["openvino", "onnxruntime"])
    parser.add_argument("--shapes", type=int, default=4000, help="from 5 to 4096")
    arguments = parser.parse_args()
    if not len(MARKS) <= arguments.shapes <= 4096:
        parser.error("--shapes must be from 5 to 4096")
    counts = [f"{max(round(mark * arguments.shapes), 1)}" for mark in MARKS]
    title = "Resident MB after so many shapes, for a model of 206 MB"
    table = Table("target", *counts, "deleted", "levels off", "returns", title=title)
    console, passed = Console(), True
    for target in arguments.targets:
        own_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with console.status(f"Serving on {target}"), own_process:
            found = own_process.submit(measure, target, arguments.shapes).result()
        goals = found.levels_off, found.returns
        sizes = (f"{size:.0f}" for size in (*found.at_marks, found.after_deleting))
        table.add_row(target, *sizes, *("yes" if met else "[red]no" for met in goals))
        passed = passed and all(goals)
    console.print(table)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
