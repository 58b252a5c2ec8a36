"""Rounding is no fault, and does not hide one."""

import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxsplit_backend as fxsplit
from fxsplit_backend.verify.compare import difference
from fxsplit_backend.verify.measures import relative_error


def verdict(function, engine, *args):
    """What the first-call check says when `engine` stands in for `function`."""
    module = make_fx(lambda *a: (function(*a),))(*args)
    state = torch.get_rng_state()
    found = difference(module, args, [engine(*args)])
    assert torch.equal(torch.get_rng_state(), state)
    return found


def in_float64(function):
    """An engine that rounds differently from the host, and is not wrong."""

    def engine(*args):
        result = function(*(arg.double() for arg in args))
        return result.float() if result.is_floating_point() else result

    return engine


def deep(x, weight):
    for _ in range(60):
        x = torch.tanh(x @ weight)
    return x


def near_ties():
    """Rows, and a matrix whose two largest products with each differ by rounding alone."""
    x, column = torch.rand(64, 32), torch.rand(32, 1) + 1
    return x, torch.cat([column, column + 2e-7 * torch.randn(32, 1), torch.rand(32, 6)], 1)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_that_a_deep_model_amplifies_is_no_fault(seed):
    torch.manual_seed(seed)
    args = torch.randn(8, 64), torch.randn(64, 64) * 0.33
    assert relative_error(in_float64(deep)(*args), deep(*args)) > 1e-4
    assert verdict(deep, in_float64(deep), *args) is None


def test_a_result_that_cancels_to_nothing_is_no_fault():
    def model(x):
        return (x - x.mean(0)).sum(0)

    assert verdict(model, in_float64(model), torch.randn(100, 4)) is None


DECISIONS = {
    "argmax": lambda x, w: (x @ w).argmax(1),
    "topk": lambda x, w: (x @ w).topk(3).indices,
    "sort": lambda x, w: (x @ w).flatten().sort().indices,
    "threshold": lambda x, w: (x @ w)[:, 0] > (x @ w)[:, 1],
    "routing": lambda x, w: w.t()[(x @ w).argmax(1) * 5] * 2,
    "count": lambda x, w: ((x @ w)[:, 0] > (x @ w)[:, 1]).sum(),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", DECISIONS)
def test_a_close_decision_that_rounding_tips_is_no_fault(name, seed):
    torch.manual_seed(seed)
    model, args = DECISIONS[name], near_ties()
    assert verdict(model, in_float64(model), *args) is None


def test_the_near_ties_do_tip():
    args = near_ties()
    assert not torch.equal(in_float64(DECISIONS["argmax"])(*args), DECISIONS["argmax"](*args))


def test_a_single_tipped_decision_among_clear_ones_is_no_fault():
    def model(x):
        return (x * 1.1).argmax(1)

    def engine(x):
        return model(x).index_fill(0, torch.tensor([7]), 1)

    x = torch.rand(1000, 4)
    x[7, :2] = 3.3
    assert verdict(model, engine, x) is None
    x[7, 1] = 3.2
    assert "in 1 of 1000 elements" in verdict(model, engine, x)


def test_a_tie_between_exact_inputs_has_one_right_answer():
    x = torch.tensor([[0.5, 0.5]])
    assert verdict(lambda x: x.argmax(1), lambda x: torch.tensor([1]), x)


def test_close_decisions_do_not_hide_a_fault_beside_them():
    def model(x, w):
        return torch.cat([DECISIONS["routing"](x, w), x.sin()])

    def engine(x, w):
        return torch.cat([DECISIONS["routing"](x, w), x.sin() * 1.01])

    assert "differs from PyTorch by" in verdict(model, engine, *near_ties())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: y * 1.001, "differs from PyTorch by"),
        (lambda y: y.index_fill(0, torch.tensor([3]), 0.0), "differs from PyTorch by"),
        (lambda y: y.index_fill(0, torch.tensor([3]), math.nan), "NaNs"),
        (lambda y: y[:-1], "of shape (999,)"),
        (lambda y: y.double(), "torch.float64"),
        (lambda y: y.numpy(), "gives a ndarray"),
    ],
)
@pytest.mark.parametrize("scale", [1.0, 1e-12])
def test_a_wrong_result_is_described_at_any_scale(spoil, words, scale):
    def model(x):
        return x.exp() * scale

    assert words in verdict(model, lambda x: spoil(model(x)), torch.randn(1000))


def test_masks_and_nans_that_agree_neither_alarm_nor_blind():
    want = torch.tensor([1.0, math.nan, -math.inf, torch.finfo(torch.float32).min])
    assert relative_error(want.clone(), want) == 0
    assert relative_error(want + 0.01, want) > 1e-3


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_a_sensitive_model_stays_on_a_real_engine(target):
    class Model(nn.Module):
        def forward(self, x, weight, rows, ties):
            return deep(x, weight), (rows @ ties).argmax(1)

    args = (torch.randn(8, 64), torch.randn(64, 64) * 0.33, *near_ties())
    fast = torch.compile(Model(), backend="fxsplit", options={"targets": [target]})
    with torch.no_grad(), fxsplit.record() as report:
        fast(*args)
    (piece,) = report.to_dict()["graphs"][0]["pieces"]
    assert (piece["target"], piece["calls"]["engine"]) == (target, 1)
