"""When engines are freed. The garbage collector is off, since it may not run for a long time."""

import gc
import weakref

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OnnxRuntime, OpenVINO
from tests.spies import assert_equals_eager, compiled, perceptron, served

X = torch.linspace(-1, 1, 16).view(2, 8)


@pytest.fixture(autouse=True)
def _no_collector(no_grad):
    gc.disable()
    yield
    gc.enable()


def tracked(engine):
    class Tracked(engine):
        def __init__(self):
            super().__init__()
            self.engines, self.spoil = [], False

        def lower(self, region):
            function = super().lower(region)
            self.engines.append(weakref.ref(function))
            return (lambda *args: [y + 1 for y in function(*args)]) if self.spoil else function

        def alive(self):
            return [engine() is not None for engine in self.engines]

    return Tracked()


def test_a_changed_weight_frees_the_old_engine(waiting):
    fast = compiled(model := perceptron(), target := tracked(OpenVINO))
    fast(X)
    model[0].bias.add_(1)
    assert_equals_eager(fast, model, X)
    assert target.alive() == [False, True]


def test_autotuning_frees_the_losers():
    targets = [tracked(OpenVINO), tracked(OnnxRuntime)]
    options = {"targets": targets, "autotune": True, "require_full": True, "cache_dir": None}
    fast = torch.compile(perceptron(), backend="fxsplit", options=options)
    fast(X)
    assert sorted(target.alive() for target in targets) == [[False], [True]]


def test_a_fault_frees_the_engines_of_every_instance():
    target = tracked(OpenVINO)
    first, second = (compiled(perceptron(), target) for _ in range(2))
    first(X)
    target.spoil = True
    with pytest.warns(fxsplit.FxsplitWarning, match="differs from PyTorch"):
        second(X)
    assert not target.alive()[0]


def test_a_general_engine_replaces_a_fixed_one_which_is_checked_again_if_it_comes_back(waiting):
    fast = compiled(model := perceptron(), target := tracked(OpenVINO))
    with fxsplit.record() as report:
        for rows in (1, 3):  # The general graph does not cover a size of 1.
            assert_equals_eager(fast, model, torch.randn(rows, 8))
    assert target.alive() == [False, True] and served(report) == (2, 0)
    target.spoil = True
    with pytest.warns(fxsplit.FxsplitWarning, match="differs from PyTorch"):
        assert_equals_eager(fast, model, X[:1])
