"""Faults that the first call does not show."""

import itertools
import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.verify.check import differs
from tests.spies import compiled, perceptron, pieces, served

pytestmark = pytest.mark.usefixtures("no_grad")
aten = torch.ops.aten


class Swapped(OpenVINO):
    """Computes `wrong` in place of `tanh`."""

    def __init__(self, wrong):
        super().__init__()
        self._wrong = wrong

    def lower(self, region):
        tanhs = region.module.graph.find_nodes(op="call_function", target=aten.tanh.default)
        if not tanhs:
            return super().lower(region)
        for node in tanhs:
            node.target = self._wrong
        region.module.recompile()
        return region.module.forward


def sine(x):
    return x.sin()


def layers(x):
    return (x * 2).tanh() + 1


def warnings_of(model, fast, calls):
    """Every result has to be eager's."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for args in calls:
            args = args if isinstance(args, tuple) else (args,)
            assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-5, equal_nan=True)
    return [str(w.message) for w in caught if w.category is fxsplit.FxsplitWarning]


def checks_after(fast, calls):
    with fxsplit.record() as report:
        for x in calls:
            fast(x)
    assert served(report) == (len(calls), 0)
    return pieces(report)[-1]["notes"].get("checks", {})


def first_column(x):
    return x[..., :1].tanh().expand(x.shape).contiguous()


def first_row(x):
    return x[:1].tanh().expand(x.shape).contiguous()


@pytest.mark.parametrize("warm_ups", [1, 20, 300])
@pytest.mark.parametrize(
    ("wrong", "flat"),
    [
        (sine, lambda i: torch.zeros(4, 8)),
        (first_column, lambda i: torch.ones(4, 8)),
        (first_column, lambda i: torch.full((4, 8), i / 7)),
        (first_row, lambda i: torch.linspace(0, i, 8).repeat(4, 1)),
    ],
)
def test_a_warm_up_on_flat_inputs_uses_up_no_check(wrong, flat, warm_ups):
    fast = compiled(layers, Swapped(wrong))
    calls = [*map(flat, range(warm_ups)), torch.randn(4, 8), torch.randn(4, 8)]
    (message,) = warnings_of(layers, fast, calls)
    assert "The cause is aten.tanh.default" in message
    assert "Earlier results may have been wrong" in message


def test_one_input_that_stays_flat_while_others_vary_is_checked_when_it_does():
    def masked(x, mask):
        return x * mask.tanh()

    calls = [(torch.randn(4, 8), torch.ones(4, 8)) for _ in range(20)]
    calls.append((torch.randn(4, 8), torch.rand(4, 8)))
    assert len(warnings_of(masked, compiled(masked, Swapped(first_column)), calls)) == 1


def test_a_piece_behind_another_is_checked_again_although_its_warm_up_looked_varied():
    model = nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Tanh())
    model[0].bias.mul_(0.01)
    fast = compiled(model, Swapped(sine), exclude_ops="aten.elu")
    assert len(warnings_of(model, fast, [*torch.zeros(20, 1, 8), torch.randn(1, 8)])) == 1


@pytest.mark.parametrize("is_bad", [lambda n: n > 100, lambda n: n % 2, lambda n: n % 16 == 0])
def test_a_new_kind_of_shape_is_checked(is_bad):
    def wrong(x):
        return x.tanh() + bool(is_bad(x.shape[1]))

    options = {"targets": [Swapped(wrong)]}
    fast = torch.compile(layers, backend="fxsplit", options=options, dynamic=True)
    bad = next(n for n in range(17, 200) if is_bad(n))
    calls = [torch.randn(4, n) for n in (18, 20, 22, 24, 26, bad)]
    (message,) = warnings_of(layers, fast, calls)
    assert "aten.tanh.default" in message


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("rows", [4, 20_000])
def test_a_nan_or_an_infinity_is_not_trusted_before_the_host_agrees(special, rows):
    def wrong(x):
        return torch.where(x > 50, special, x.tanh())

    calls = [*torch.randn(20, rows, 8), torch.randn(rows, 8) + 99 * torch.eye(rows, 8)]
    (message,) = warnings_of(layers, compiled(layers, Swapped(wrong)), calls)
    assert "NaNs or infinities" in message


@pytest.mark.parametrize("copies", [1, 5000])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_logits_are_not_checked_on_every_call(fill, copies):
    fast = compiled(lambda x: (x * 2).masked_fill(x > 5, fill).repeat(copies, 1))
    calls = [torch.rand(4, 8) + 9 * torch.eye(4, 8) * (i % 3 > 0) for i in range(100)]
    assert 3 <= sum(checks_after(fast, calls).values()) <= 7


def test_a_nan_is_checked_although_the_results_rightly_hold_infinities():
    def masked(x):
        return x.tanh().masked_fill(x < -1, -math.inf)

    def wrong(x):
        return torch.where(x > 50, math.nan, x.tanh())

    calls = [*torch.randn(20, 8, 8), torch.randn(8, 8) + 99 * torch.eye(8)]
    assert len(warnings_of(masked, compiled(masked, Swapped(wrong)), calls)) == 1


class Clock:
    """Stands in for the time: a call of the engine takes one unit, and a check two."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr("fxsplit_backend.runtime.piece.time", self)
        monkeypatch.setattr("fxsplit_backend.runtime.checker.time", self)
        monkeypatch.setattr("fxsplit_backend.runtime.checker.differs", self._differs)

    def perf_counter(self):
        self.now += 1
        return self.now

    def _differs(self, *args, **kwargs):
        self.now += 1
        return differs(*args, **kwargs)


def test_routine_checks_go_on_within_a_hundredth_of_the_time(monkeypatch):
    Clock(monkeypatch)
    checks = checks_after(compiled(perceptron()), torch.randn(3000, 2, 8))
    assert checks["new values"] == 3
    assert 5 <= checks["routine"] <= 3000 / 2 / 100


class Ageing(OpenVINO):
    """Adds 1 to its results in the calls that `is_bad` picks by their number."""

    def __init__(self, is_bad):
        super().__init__()
        self._is_bad = is_bad

    def lower(self, region):
        engine, numbers = super().lower(region), itertools.count()

        def run(*args):
            error = self._is_bad(next(numbers))
            return [result + error for result in engine(*args)]

        return run


def test_an_engine_that_goes_wrong_for_no_visible_reason_is_caught_in_the_end(monkeypatch):
    Clock(monkeypatch)
    fast, x = compiled(layers, Ageing(lambda number: number > 400)), torch.randn(4, 8)
    with pytest.warns(fxsplit.FxsplitWarning, match="Earlier results may have been wrong"):
        right = [torch.allclose(fast(x), layers(x)) for _ in range(1000)]
    assert all(right[:400] + right[700:])


def test_a_difference_that_does_not_show_again_is_reported_and_not_returned():
    fast = compiled(layers, Ageing(lambda number: number == 1))
    (message,) = warnings_of(layers, fast, torch.randn(5, 4, 8))
    assert "wrong on one call" in message


def test_with_on_error_raise_a_late_fault_raises_every_time():
    fast = compiled(layers, Swapped(sine), on_error="raise")
    for _ in range(3):
        fast(torch.zeros(4, 8))
        with pytest.raises(fxsplit.FxsplitError, match="Earlier results"):
            fast(torch.ones(4, 8))


def test_the_same_call_again_and_again_is_checked_once():
    assert checks_after(compiled(layers), [torch.randn(4, 8)] * 50) == {"new values": 1}
    torch.compiler.reset()
    assert checks_after(compiled(layers), [torch.zeros(4, 8)] * 50) == {"flat inputs": 1}


def test_without_verify_nothing_is_checked():
    calls = [torch.zeros(4, 8), *torch.randn(300, 4, 8), torch.full((4, 8), math.nan)]
    assert checks_after(compiled(layers, verify=False), calls) == {}


def test_later_checks_draw_no_random_number_twice():
    def noisy(x):
        return x + torch.rand_like(x)

    fast, calls = compiled(noisy, "eager"), torch.randn(300, 4, 8)
    fast(calls[0])
    results = []
    for run in (fast, noisy):
        torch.manual_seed(1)
        results.append([run(x) for x in calls])
    assert_close(*results)


def test_a_result_that_fills_an_empty_tensor_is_checked():
    def filled(x):
        out = torch.empty_like(x)
        out[:2], out[2:] = x[2:], x[:2]
        return out.tanh()

    (message,) = warnings_of(filled, compiled(filled, Swapped(sine)), [torch.randn(4, 8)])
    assert "aten.tanh.default" in message


def test_of_a_partly_filled_tensor_only_the_filled_part_is_checked():
    def partly(x):
        out = torch.empty_like(x)
        out[:2] = x[2:].tanh()
        return out

    x = torch.randn(4, 8)
    assert_close(compiled(partly, on_error="raise")(x)[:2], x[2:].tanh())
    with pytest.raises(fxsplit.FxsplitError, match="tanh"):
        compiled(partly, Swapped(sine), on_error="raise")(x)
