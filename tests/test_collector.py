import gc

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.collector import seldom_collecting
from fxsplit_backend.targets import ir_target
from tests.spies import perceptron


@pytest.fixture(autouse=True)
def _thresholds_put_back():
    usual = gc.get_threshold()
    yield
    gc.set_threshold(*usual)


def test_the_collector_makes_no_full_pass_during_a_wait(no_grad, monkeypatch):
    def translate(module):
        before = [each["collections"] for each in gc.get_stats()]
        _many = [[] for _ in range(100_000)]
        passes.extend(a["collections"] - b for a, b in zip(gc.get_stats(), before, strict=True))
        return usual(module)

    passes, usual = [], ir_target.translate
    monkeypatch.setattr(ir_target, "translate", translate)
    gc.set_threshold(5000, 2, 2)
    fxsplit.accelerate(perceptron())(torch.randn(2, 8))
    assert passes[0] and passes[1:] == [0, 0] and gc.get_threshold() == (5000, 2, 2)


def test_the_programs_own_choice_stays():
    with seldom_collecting(), seldom_collecting():
        gc.set_threshold(0)
    with seldom_collecting():
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0
