"""Long sums and the tails of functions are as good as eager's, with no check to fall back on."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import fxsplit_backend as fxsplit


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1024, 1024, 3), (0, 1)), ((3, 1024, 1024), (1, 2)), ((1_000_003,), 0), ((48_000, 2), 0)],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_flat_sum_does_not_drift(on_engine, shape, axes, dynamic):
    compiled = on_engine(lambda x: (x.mean(axes), x.sum(axes), x.norm(dim=axes)), dynamic=dynamic)
    x = torch.full(shape, 0.1)
    got = compiled.result(x)
    for result, exact in zip(got, (0.1, 0.1 * x.numel() / got[0].numel()), strict=False):
        torch.testing.assert_close(result, torch.full_like(result, exact), rtol=1e-5, atol=0)
    torch.testing.assert_close(got[2], x.double().norm(dim=axes).float(), rtol=1e-5, atol=0)


@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.permutations([1, 5, 257, 600]), st.sets(st.integers(0, 3), min_size=1), st.booleans())
def test_a_sum_in_stages_counts_each_element_once(on_engine, shape, axes, keep):
    torch.compiler.reset()
    compiled = on_engine(lambda x: x.sum(sorted(axes), keep))
    compiled.serves(torch.randint(8, shape).float(), rtol=0, atol=0)


def test_a_sum_in_stages_follows_its_length(on_engine):
    compiled = on_engine(lambda x: (x.sum(1), x.mean((0, 1))), dynamic=True)
    for length in (5, 2, 255, 256, 257, 65_537):
        compiled.serves(torch.randint(8, (4, length, 3)).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(2), nn.GroupNorm(2, 2)], ids=str)
@pytest.mark.parametrize("side", [48, 1024])
def test_a_norm_of_a_flat_image_equals_the_true_one(on_engine, norm, side):
    x = torch.full((1, 2, side, side), 0.9)
    x[0, 0, : side // 4].normal_()
    exact = functional.instance_norm(x.double()).float()
    torch.testing.assert_close(on_engine(norm).result(x), exact, rtol=1e-5, atol=1e-5)


def test_a_layer_norm_of_a_mostly_silent_sound_equals_the_true_one(on_engine):
    x = torch.full((1, 480_000), 0.3)
    x[0, :1000].normal_()
    got = on_engine(lambda x: functional.layer_norm(x, x.shape[1:])).result(x)
    exact = functional.layer_norm(x.double(), x.shape[1:]).float()
    torch.testing.assert_close(got, exact, rtol=1e-5, atol=1e-5)


def test_a_variance_ignores_an_offset(on_engine):
    compiled = on_engine(lambda x: (x.var(1), x.std(1), torch.var_mean(x)))
    compiled.serves(1.7e9 + 128 * torch.randint(3, (2, 5000)), rtol=1e-5, atol=0)
    compiled.serves(torch.full((2, 5000), 0.1), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_running_sum_does_not_drift(on_engine, dynamic):
    compiled = on_engine(lambda x: x.cumsum(0), dynamic=dynamic)
    for length in (100, 8000, 48_000):
        compiled.serves(torch.full((length,), 220 / 24000), rtol=2e-7, atol=0)
    compiled.serves(torch.full((2**21,), 0.1), rtol=2e-5, atol=0)
    compiled.serves(torch.tensor([1, 2, 3, torch.inf, 1, -torch.inf, 1]))


def test_a_running_sum_past_the_limit_is_left_to_the_host(on_engine):
    x = torch.full((2**21 + 1,), 0.1)
    fixed = on_engine(lambda x: x.cumsum(0))
    fixed.equals_eager(x, rtol=0, atol=0)
    assert "would drift" in fixed.reasons[0]
    with pytest.warns(fxsplit.FxsplitWarning, match="would drift"):
        on_engine(lambda x: x.cumsum(0) + 0, dynamic=True).equals_eager(x, rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        torch.sigmoid,
        torch.tanh,
        torch.erf,
        functional.silu,
        functional.softplus,
        lambda x: x * torch.sigmoid(1.0625 * x),
        lambda x: torch.stack([x, x * 0], 1).softmax(1),
    ],
)
def test_a_small_result_keeps_its_digits(on_engine, function):
    magnitudes = torch.cat([torch.logspace(-30, 0, 500), torch.linspace(1, 80, 500)])
    on_engine(function).serves(torch.cat([-magnitudes, magnitudes]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("function", [torch.tanh, torch.erf, torch.sigmoid])
def test_a_saturating_function_stays_within_one_and_keeps_a_nan(on_engine, function):
    x = torch.cat([torch.linspace(-20, 20, 40001), torch.tensor([torch.nan])])
    on_engine(lambda x: (1 - function(x) ** 2).sqrt()).serves(x, atol=1e-3)


def test_the_logarithm_of_a_sigmoid_is_finite(on_engine):
    on_engine(lambda x: x.sigmoid().log()).serves(torch.tensor([-20.0, -17.0]), rtol=1e-6)


@pytest.mark.parametrize("length", [16_000, 200_003])
def test_log_softmax_of_a_long_flat_row_does_not_drift(on_engine, length):
    x = torch.full((length,), 0.9).index_fill(0, torch.tensor(5), 1.0)
    got = on_engine(lambda x: x.log_softmax(0)).result(x)
    torch.testing.assert_close(got, x.double().log_softmax(0).float(), rtol=0, atol=1e-5)


def test_a_layer_norm_of_a_wide_row_of_timestamps_keeps_its_mean(on_engine):
    x = 1.7e9 + 3e3 * torch.randn(3, 8192)
    on_engine(lambda x: functional.layer_norm(x, [8192])).serves(x, atol=0.2)
