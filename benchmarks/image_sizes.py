"""DETR with `dynamic=True` on photographs of ten sizes: its traces, and each size's first call.

Fails if a result differs from eager's, if no engine runs, or if a later size needs a trace.
"""

import argparse
import contextlib
import copy
import functools
import sys
import time
import warnings
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional

import fxsplit_backend as fxsplit
from benchmarks import machine, timing
from benchmarks.agreement import error_of, figures_of, passing, rounding_of
from benchmarks.pretrained import MODELS

#: Heights and widths. A square comes first, since a trace may take equal sizes for one.
SIZES = [(512, 512), (480, 640), (640, 480), (427, 640), (375, 500)]
SIZES += [(500, 333), (360, 640), (612, 612), (333, 499), (641, 427)]
#: The options of each way, and whether its first call is made inside `warm_up()`.
WAYS: dict[str, tuple[dict[str, Any], bool]] = {
    "default": ({}, False),
    "warmed up": ({}, True),
    "verify off": ({"verify": False}, False),
}


def photograph(number: int) -> dict[str, torch.Tensor]:
    """As DETR's image processor gives it."""
    image = torch.tensor(load_sample_images().images[number % 2]).permute(2, 0, 1)[None]
    pixels = functional.interpolate((image / 255 - 0.45) / 0.225, SIZES[number], mode="bilinear")
    mask = torch.ones(1, *SIZES[number], dtype=torch.long)
    return {"pixel_values": pixels.contiguous(), "pixel_mask": mask}


def timed(model: nn.Module, inputs: dict[str, torch.Tensor]) -> tuple[float, Any]:
    timing.settle()
    start = time.perf_counter()
    result = model(**inputs)
    return time.perf_counter() - start, (result.logits, result.pred_boxes)


@functools.cache
def rounding() -> float:
    """Eager's own error in float32, which DETR magnifies."""
    calls = list(map(photograph, range(len(SIZES))))
    return rounding_of(MODELS["detr"].load(), calls, lambda model, call: timed(model, call)[1])


@torch.no_grad()
def measure(ways: list[str], console: Console) -> bool:
    """Prints the figures. Returns whether the first size's trace served all."""
    models = {"eager": MODELS["detr"].load()}
    for way in ways:
        options, warms_up = WAYS[way]
        model, start = copy.deepcopy(models["eager"]), time.perf_counter()
        models[way] = fxsplit.accelerate(model, options | {"cache_dir": None}, dynamic=True)
        with fxsplit.warm_up() if warms_up else contextlib.nullcontext():
            model(**photograph(0))
        console.print(f"{way}: {time.perf_counter() - start:.0f} s for the first size")
    models["eager"](**photograph(0))
    traces = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    table = Table("size", "eager, s", *ways, box=None)
    errors, ratios = dict.fromkeys(ways, 0.0), {way: list[list[float]]() for way in ways}
    for number in range(1, len(SIZES)):
        inputs = photograph(number)
        rounds = [{way: timed(models[way], inputs) for way in models} for _ in range(2)]
        for way in ways:
            errors[way] = max(errors[way], *(error_of(r[way][1], r["eager"][1]) for r in rounds))
            ratios[way].append([r[way][0] / r["eager"][0] for r in rounds])
        figures = [[r["eager"][0] for r in rounds], *(ratios[way][-1] for way in ways)]
        cells = (f"{first:.2f} / {second:.2f}" for first, second in figures)
        table.add_row("{}x{}".format(*SIZES[number]), *cells)
    console.print(table, "A size's first / second call. A way's time is a multiple of eager's.")
    for way in ways:
        with fxsplit.record() as report:
            models[way](**inputs)
        first, second = map(max, zip(*ratios[way], strict=True))
        found = passing(figures_of(report, errors[way]), rounding)
        console.print(
            f"{way}: at worst {first:.2f} / {second:.2f}, error {errors[way]:.1e}, "
            f"{found['share']:.1%} on the engine"
        )
    later = torch._dynamo.utils.counters["stats"]["unique_graphs"] - traces
    console.print(f"{traces / len(ways):g} trace(s) for the first size, {later} for later ones")
    return not later


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.image_sizes", description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    ways, console = parser.parse_args().ways, Console(highlight=False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", fxsplit.FxsplitWarning)
    console.print(machine.describe())
    return int(not measure(ways, console))


if __name__ == "__main__":
    sys.exit(main())
