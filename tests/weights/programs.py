"""Programs that are correct in eager, and that a watcher of weights could crash.

python -m tests.weights.programs NAME
"""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

import fxsplit_backend as fxsplit
from tests.spies import assert_equals_eager, compiled, served

SECONDS = 4


def _rounds():
    deadline = time.monotonic() + SECONDS
    yield from range(3)
    while time.monotonic() < deadline:
        yield 0


def _at_once(pool, function):
    barrier = threading.Barrier(2)
    list(pool.map(lambda index: (barrier.wait(), function(index)), range(2)))


def _beside_calls(fast, x, write):
    done = threading.Event()

    @torch.no_grad()
    def serve():
        while not done.is_set():
            fast(x)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            write()
        finally:
            done.set()
        serving.result()


def long_writes_beside_calls():
    model, x = nn.Linear(2048, 2048), torch.randn(1, 2048)
    a, b = torch.randn(2048, 1024) / 32, torch.randn(1024, 2048) / 32
    kept = model.weight.data
    for weight in (lambda: model.weight.data, lambda: model.weight, lambda: kept):
        torch.compiler.reset()
        (fast := compiled(model, verify=False, cache_dir=None))(x)
        _beside_calls(fast, x, lambda: (time.sleep(0.05), weight().addmm_(a, b)))  # noqa: B023
        assert_equals_eager(fast, model, x)


def two_writers_of_a_table():
    model, ids = nn.Sequential(nn.Embedding(20_000, 256), nn.Linear(256, 4)), torch.arange(2)
    fast, table = compiled(model), model[0].weight.data
    with ThreadPoolExecutor(2) as pool:
        for count, _ in enumerate(_rounds()):
            assert_equals_eager(fast, model, ids)
            _at_once(pool, lambda row: table[row].fill_(count % 5 + row))  # noqa: B023
            assert (table[0] == count % 5).all() and (table[1] == count % 5 + 1).all()


def two_writers_of_many_layers():
    """They catch up with each other on the way through the list. Adding zero keeps all frozen."""
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(50))), torch.randn(1, 8)
    expected = [weight.clone() for weight in model.parameters()]
    halves = [[weight.data.chunk(2)[half] for weight in model.parameters()] for half in range(2)]
    fast = compiled(model)
    with ThreadPoolExecutor(2) as pool:
        fast(x)
        for _ in _rounds():
            fast(x)
            _at_once(pool, lambda half: torch._foreach_add_(halves[half], 0))
    assert all(map(torch.equal, model.parameters(), expected))


def an_export_outlives_a_write():
    model, x = nn.Linear(2048, 2048).requires_grad_(False), torch.randn(1, 2048)
    fast, view = compiled(model), np.from_dlpack(model.weight)
    fast(x)
    model.weight.mul_(2)
    assert_equals_eager(fast, model, x)
    assert np.array_equal(view, model.weight.clone().numpy())


def data_is_replaced_beside_calls():
    """They are large, so that memory which is freed goes back to the system."""
    model = nn.Sequential(nn.Embedding(20_000, 512), nn.Linear(512, 20_000))
    model.append(nn.Linear(20_000, 500))
    (fast := compiled(model, cache_dir=None))(ids := torch.arange(64))

    def replace():
        for _ in _rounds():
            for layer in model:
                layer.weight.data = layer.weight.data.clone()

    _beside_calls(fast, ids, replace)
    assert_equals_eager(fast, model, ids)


PROGRAMS = {
    program.__name__: program
    for program in (
        long_writes_beside_calls,
        two_writers_of_a_table,
        two_writers_of_many_layers,
        an_export_outlives_a_write,
        data_is_replaced_beside_calls,
    )
}

if __name__ == "__main__":
    warnings.filterwarnings("error", category=fxsplit.FxsplitWarning)
    warnings.filterwarnings("ignore", ".*(was written|once more on each call|second try)")
    with torch.no_grad(), fxsplit.record() as report:
        PROGRAMS[sys.argv[1]]()
    assert served(report)[0]
