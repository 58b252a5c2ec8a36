"""What cuts cost: distilbert in one acc piece, and with every GELU on the host."""

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import fxsplit_backend as fxsplit
from benchmarks import timing
from benchmarks.machine import describe
from benchmarks.models import CASES


def checked_pieces(fast: Callable[..., Any], model: nn.Module, *inputs: torch.Tensor) -> int:
    """The number of acc pieces once steady. It checks the result, and that their engines ran."""
    timing.make_steady([partial(fast, *inputs)], most_seconds=6)
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    acc = [p for graph in report.to_dict()["graphs"] for p in graph["pieces"] if p["target"]]
    assert all(piece["calls"]["engine"] == 1 for piece in acc)
    return len(acc)


def means(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    bursts = {name: partial(timing.burst, call) for name, call in calls.items()}
    return {name: t.mean for name, t in timing.interleave(bursts, rounds).items()}


def cuts() -> None:
    case = CASES["distilbert"]
    model, inputs = case.load().eval(), case.inputs()[0]
    whole = torch.compile(model, backend="fxsplit")
    cut = torch.compile(model, backend="fxsplit", options={"exclude_ops": ["aten.gelu"]})
    pieces = checked_pieces(whole, model, *inputs), checked_pieces(cut, model, *inputs)
    twin = copy.deepcopy(model)

    def eager_after(call: Callable[..., object]) -> float:
        call(*inputs)
        timing.settle()
        return timing.seconds_of(partial(twin, *inputs))

    times = means({"whole": partial(whole, *inputs), "cut": partial(cut, *inputs)}, 40)
    after = statistics.median(eager_after(cut) / eager_after(twin) for _ in range(15))
    print(
        f"distilbert 1x128: {times['whole'] * 1e3:.1f} ms in {pieces[0]} acc piece, "
        f"{times['cut'] * 1e3:.1f} ms in {pieces[1]}: {times['cut'] / times['whole']:.2f} times\n"
        f"eager after a cut call, over eager after eager: {after:.2f}"
    )


if __name__ == "__main__":
    print(describe())
    with torch.no_grad():
        cuts()
