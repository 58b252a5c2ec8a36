"""Operators that are each right alone can be wrong once an engine has fused them."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import fxsplit_backend as fxsplit
from fxsplit_backend.verify.measures import relative_error
from tests.ir.chains import Chain

QUICK = 10


def eagers_own_error(chain, args, results):
    wide = [x.double() if x.is_floating_point() else x for x in args]
    exact = chain.function(copy.deepcopy(chain.weights).double(), *wide)
    return max(
        relative_error(mine.double(), true) for mine, true in zip(results, exact, strict=True)
    )


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.slow) for n in range(QUICK, 600))]
)
def test_a_random_chain_of_layers_equals_eager(target, seed):
    chain, options = Chain(seed), {"targets": [target], "verify": False, "cache_dir": None}
    fast = torch.compile(chain.function, backend="fxsplit", options=options, fullgraph=True)
    with torch.no_grad(), fxsplit.record() as report:
        for args in chain.calls:
            got, want = (run(chain.weights, *args) for run in (fast, chain.function))
            error = max(map(relative_error, got, want))
            assert error < 1e-3 or error < 3 * eagers_own_error(chain, args, want), chain.source
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    if any(piece["flops"] for piece in pieces):  # Views alone are not worth an engine.
        assert sum(piece["calls"]["engine"] for piece in pieces) >= len(chain.calls)


@pytest.mark.parametrize(
    "activation",
    [functional.gelu, functional.hardswish, torch.abs, lambda x: functional.gelu(x.flatten(1))],
)
def test_an_activation_stays_behind_max_pooling(on_engine, activation):
    conv = nn.Conv2d(8, 8, 3)
    compiled = on_engine(lambda x: activation(functional.max_pool2d(conv(x), 2)))
    compiled.serves(torch.randn(2, 8, 10, 10) * 4, atol=1e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "shuffle",
    [
        lambda x: x[:, [1, 2, 0]] / 255,
        lambda x: functional.pad(x.roll(1, 1).float(), (1, 1)) / 255,
        lambda x: torch.cat([x.chunk(3, 1)[i] for i in (1, 2, 0)], 1) / 255,
    ],
)
def test_shuffled_channels_reach_a_convolution_in_their_order(on_engine, shuffle, layout):
    conv, image = nn.Conv2d(3, 8, 3), torch.randint(256, (2, 3, 9, 9), dtype=torch.uint8)
    for x in (image, image.float()):
        on_engine(lambda x: conv(shuffle(x))).serves(x.contiguous(memory_format=layout), atol=1e-5)


@pytest.mark.parametrize("between", [torch.tanh, lambda x: x * -0.7 + 0.1, functional.leaky_relu])
@pytest.mark.parametrize("first", [True, False])
def test_transpositions_that_cancel_leave_a_convolution_in_order(on_engine, between, first):
    conv = nn.Conv1d(16, 16, 3)

    def there_and_back(x):
        return between(x.transpose(1, 2)).transpose(1, 2)

    compiled = on_engine(lambda x: conv(there_and_back(x)) if first else there_and_back(conv(x)))
    compiled.serves(torch.randn(2, 16, 10), atol=1e-5)


def test_a_constant_for_each_head_is_not_taken_for_one_for_each_feature(on_engine):
    linear, shift = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 1, 1))
    compiled = on_engine(lambda x: functional.gelu(linear(x)) * shift + x)
    for batch in (2, 3):
        compiled.serves(torch.randn(batch, 4, 5, 4), atol=1e-5)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
@pytest.mark.parametrize("keep", [True, False])
def test_constants_along_any_axis_can_follow_a_reduction_along_any(on_engine, rank, keep):
    size = 20 if rank < 5 else 9
    reduced = [(axis,) for axis in range(rank)] + [(0, rank - 1), (rank - 2, rank - 1)]
    cases, constants = [], nn.ParameterList()
    for axes in reduced:
        shape = torch.empty([size] * rank).sum(axes, keep).shape
        for along in (None, *range(len(shape))):
            cases.append(axes)
            constants.append(torch.rand([n if i == along else 1 for i, n in enumerate(shape)]) + 1)

    def scaled(*xs):  # Each has an input of its own, since a result with two users is not fused.
        return [x.sum(axes, keep) / c for x, axes, c in zip(xs, cases, constants, strict=True)]

    on_engine(scaled).serves(*(torch.rand([size] * rank) for _ in cases))


def test_a_variance_along_the_middle_axis_equals_eager(on_engine):
    compiled = on_engine(lambda x, y: (x.var(1), y.sum(1) / 5))
    for batch in (2, 3):
        compiled.serves(torch.randn(batch, 70, 64), torch.rand(batch, 70, 64))


def test_a_computed_number_can_follow_attention(on_engine):
    def twice(x, divisor, mask):
        y = functional.scaled_dot_product_attention(x, x, x, scale=0.01)
        z = y / (divisor.abs() + 1)
        return functional.scaled_dot_product_attention(z, y, z, mask, scale=0.01)

    x, mask = torch.randn(1, 1, 64, 48), torch.randn(1, 1, 64, 64)
    on_engine(twice).serves(x, torch.randn(()), mask, atol=1e-5)


def test_a_single_condition_can_follow_attention(on_engine):
    def chosen(x, a, b):
        y = functional.scaled_dot_product_attention(x, x, x, scale=0.01).masked_fill(a > 0, 0.0)
        return torch.where(b > 0, y, y * 0.5)

    on_engine(chosen).serves(torch.randn(1, 2, 128, 72), *-torch.ones(2, 1, 1, 1, 1), atol=1e-5)


@pytest.mark.parametrize(("batch", "heads"), [(2, 4), (1, 1)])
def test_a_gate_can_follow_the_attention_of_one_query(on_engine, batch, heads):
    def gated(q, k, gate, floor):
        attended = (q.sin() @ k.sin().mT / 5).softmax(-1) @ k.sin()
        return torch.maximum(attended * gate.sigmoid(), floor)

    shapes = (batch, heads, 1, 24), (batch, heads, 5, 24), (1, heads, 1, 24), (24,)
    on_engine(gated).serves(*map(torch.randn, shapes), atol=1e-5)


def test_a_chain_that_needs_more_registers_than_avx2_has_runs_on_the_engine(on_engine):
    def chain(x):
        x = functional.elu(x)
        return functional.leaky_relu(x.clamp(min=2).clamp(max=1) + x)

    on_engine(chain).serves(torch.randn(1, 2, 64), atol=1e-5)


def test_a_maximum_of_a_sum_keeps_its_values_and_nans(on_engine):
    a, b = torch.randn(2, 4, 64)
    a[0, 0] = torch.nan
    on_engine(lambda a, b: torch.maximum(a + b, b)).serves(a, b)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the others have run without it"
)
def test_fusions_are_right_without_avx512_too(request):
    chosen = "openvino and (maximum_of_a_sum or (whole_blocks and gate))"
    command = [sys.executable, "-m", "pytest", "-q", request.path.parent, "-k", chosen]
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("width", "kernel"), [(2, 3), (1, 3), (3, 4)])
def test_a_strided_convolution_of_one_channel_is_right_on_narrow_images(on_engine, width, kernel):
    conv = nn.Conv2d(1, 4, (4, kernel), stride=(1, 2), padding=(2, 1), dilation=(2, 1))
    on_engine(conv).serves(torch.randn(3, 1, 4, width), atol=1e-5)


@pytest.mark.parametrize("dilation", [(1, 2, 1), (2, 1, 1)])
def test_a_volume_of_one_channel_can_be_dilated_unevenly(on_engine, dilation):
    conv = nn.Conv3d(1, 1, 3, dilation=dilation)
    on_engine(conv).serves(torch.randn(2, 1, 11, 11, 11), atol=1e-5)


def test_a_convolution_takes_in_a_long_bias(on_engine):
    on_engine(nn.Conv2d(4, 300, 1)).serves(torch.randn(1, 4, 5, 5), atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_difference_with_a_convolution_can_broadcast_over_a_batch_that_changes(on_engine, sign):
    def program(x, filters, offset, skip):
        terms = offset, torch.conv2d(x, filters, padding=1)
        return torch.conv2d(torch.sub(*terms[::sign]) + skip, filters[:, :3], padding=1)

    compiled = on_engine(program)
    for batch in (2, 5):
        x = torch.randn(batch, 8, 4, 4).contiguous(memory_format=torch.channels_last)
        skip = torch.randn(batch, 3, 4, 4)
        for tensor in (x, skip):
            torch._dynamo.mark_dynamic(tensor, 0)
        compiled.serves(x, torch.randn(3, 8, 3, 3), torch.randn(1, 3, 4, 4), skip, atol=1e-3)
