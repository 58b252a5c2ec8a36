"""What a call of a small MLP costs beyond its engine's call, and how much of that is torch's."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from functorch.compile import make_boxed_func
from rich.console import Console
from rich.table import Table
from torch import nn

from benchmarks.timing import burst, interleave, make_steady
from fxsplit_backend import Region, _torch, accelerate
from fxsplit_backend.targets import OpenVINO


class Kept(OpenVINO):
    def lower(self, region: Region) -> Callable[..., Any]:
        self.engine = super().lower(region)
        return self.engine


@torch.no_grad()
def main() -> None:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()).eval()
    x, target = torch.randn(1, 64), Kept()
    fast = torch.compile(model, backend="fxsplit", options={"targets": [target]})
    fast(x)

    def unchecked(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """The same engine behind Dynamo and AOTAutograd, with nothing of fxsplit's between."""
        run = make_boxed_func(lambda *args: target.engine(x))
        return _torch.through_aot_autograd(graph, inputs, lambda aten, kind: run)

    accelerated = accelerate(copy.deepcopy(model))
    make_steady([functools.partial(accelerated, x)])
    calls = {
        "the engine alone": lambda x: target.engine(x)[0],
        "behind torch.compile": torch.compile(model, backend=unchecked),
        "fxsplit": fast,
        "accelerate": accelerated,
        "eager": model,
    }
    for call in calls.values():
        torch.testing.assert_close(call(x), model(x))
    timings = interleave(
        {name: functools.partial(burst, functools.partial(call, x)) for name, call in calls.items()}
    )
    alone = timings["the engine alone"].median
    table = Table("call", "µs", "±", "µs over the engine", "ratio")
    for name, timing in timings.items():
        seconds = timing.median
        cells = f"{seconds * 1e6:.1f}", f"{timing.spread:.0%}", f"{(seconds - alone) * 1e6:.1f}"
        table.add_row(name, *cells, f"{seconds / alone:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
