"""Programs to run under an NVTX tool, which attaches only as a process starts.

A mark with its name comes before each. test_nvtx.py judges the ranges.
"""

import contextlib
import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import nvtx
import pytest
import torch
from torch import nn

from fxsplit_backend import FxsplitWarning, record
from fxsplit_backend.profiling import mark_block, mark_layers

X = torch.ones(2, 4)
SCENARIOS = []
scenario = SCENARIOS.append


@torch.library.custom_op("scenarios::finite", mutates_args=())
def finite(x: torch.Tensor) -> torch.Tensor:
    if not x.isfinite().all():
        raise ArithmeticError("not finite")
    return x.clone()


finite.register_fake(torch.empty_like)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = lambda x: function(x)  # A copy of the module shares it.

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self, middle=finite):
        super().__init__()
        self.first, self.drop = nn.Linear(4, 8), nn.Dropout(0.0)
        self.middle, self.last = Calls(middle), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.middle(self.drop(self.first(x))))


def compiled(model, **options):
    options = {"targets": ["eager"], "exclude_ops": ["scenarios.finite"], **options}
    return torch.compile(model, backend="fxsplit", options=options)


def raises(error):
    def function(x):
        raise error

    return function


@scenario
def pieces():
    with record() as report:
        compiled(Net().eval(), targets=["openvino"])(X)
    assert [p["calls"]["engine"] for p in report.to_dict()["graphs"][0]["pieces"]] == [1, 0, 1]


@scenario
def piece_raises():
    fast = compiled(Net())
    fast(X)
    with pytest.raises(ArithmeticError):
        fast(X * torch.inf)


@scenario
def nvtx_off():
    compiled(Net(), nvtx=False)(X)


@scenario
def pieces_in_threads():
    fast = torch.no_grad()(compiled(Net()))
    fast(X)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fast, [X] * 40))


@scenario
def marked_and_compiled():
    model = Net()
    fast = compiled(model)
    with mark_layers(model, prefix="net"):
        fast(X)
    fast(X)


@scenario
def layers():
    model = Net()
    with mark_layers(model):
        model(X)
        copy.deepcopy(model)(X)
    model(X)


@scenario
def layer_raises():
    model = Net(raises(ArithmeticError()))
    mark_layers(model)
    with pytest.raises(ArithmeticError):
        model(X)


@scenario
def interrupted():
    model = Net(raises(KeyboardInterrupt()))
    with mark_layers(model):
        for _ in range(2):
            with contextlib.suppress(KeyboardInterrupt):
                model(X)


@scenario
def earlier_hook_raises():
    model = Net()
    model.last.register_forward_pre_hook(lambda module, args: 1 / 0)
    with mark_layers(model), pytest.raises(ZeroDivisionError):
        model(X)


@scenario
def layers_in_threads():
    barrier = threading.Barrier(4, timeout=60)
    model = Net(lambda x: (barrier.wait(), x)[1])
    with mark_layers(model), ThreadPoolExecutor(4) as pool:
        list(pool.map(model, [torch.ones(n, 4) for n in range(1, 5)]))


@scenario
def removed_during_a_call():
    inside, removed = threading.Event(), threading.Event()
    model = Net(lambda x: (inside.set(), removed.wait(60), x)[2])
    with ThreadPoolExecutor(1) as pool:
        with mark_layers(model):
            call = pool.submit(model, X)
            inside.wait(60)
        removed.set()
        call.result()
    assert not any(module._forward_hooks for module in model.modules())


@scenario
def blocks():
    with mark_block("sampling", nn.Dropout(0.25), inputs=X, kwargs={"mask": X[0]}) as block:
        block.result = {"best": X.argmax(1)}
    with pytest.raises(ZeroDivisionError), mark_block("fails"):
        1 / 0  # noqa: B018


@scenario
def endless_shapes():
    model = nn.ReLU()
    with mark_layers(model, "endless"), pytest.warns(FxsplitWarning, match="NVTX keeps") as seen:
        for size in [*range(1, 1500), 1]:
            model(torch.empty(size))
    assert len(seen) == 1


if __name__ == "__main__":
    warnings.simplefilter("error", FxsplitWarning)
    for run in SCENARIOS:
        torch.compiler.reset()
        nvtx.mark(run.__name__)
        with torch.no_grad():
            run()
