"""The default target and its checks on a GPU, with torch's settings as users have them."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxsplit_backend as fxsplit
from fxsplit_backend.testing.suite import engine_calls
from fxsplit_backend.verify.compare import difference
from tests.targets.cudnn.cases import ASSERTING
from tests.targets.gpu import needs_gpu

pytestmark = needs_gpu


def rand(*shape, **settings):
    return torch.randn(shape, device="cuda", **settings)


@contextlib.contextmanager
def checked_and_all_on_the_engine():
    with fxsplit.record() as report:
        yield
    assert engine_calls(report)
    for graph in report.to_dict()["graphs"]:
        assert not [refusal for refusal in graph["refusals"] if refusal["rule"] == "culprit"]
        assert all(piece["notes"]["checks"] for piece in graph["pieces"] if piece["target"])


def peak_of(step):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def convolutions():
    layers = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(6)]
    return nn.Sequential(*(layer for block in layers for layer in block)).cuda()


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return nn.Sequential(*nn.TransformerEncoder(layer, 4).layers).cuda()


@pytest.mark.parametrize("target", ["inductor", "cudagraphs", "cudnn"])
def test_tf32_convolutions_are_no_fault(target, no_grad):
    model = convolutions().eval().to(memory_format=torch.channels_last)
    x = rand(8, 64, 32, 32).contiguous(memory_format=torch.channels_last)
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    with checked_and_all_on_the_engine():
        got = torch.compile(model, backend="fxsplit", options={"targets": [target]})(x)
    torch.testing.assert_close(got, model(x), atol=4e-3, rtol=4e-3)


def test_only_what_uses_tf32_has_its_tolerance():
    x, weight = rand(4, 16, 16, 16), rand(16, 16, 1, 1)
    for function, is_fault in ((F.conv2d, False), (lambda x, w: x @ w.squeeze(), True)):
        module = make_fx(lambda *args, f=function: (f(*args),))(x, weight)
        found = difference(module, (x, weight), [function(x, weight) * 1.002])
        assert (found is not None) == is_fault


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("make", "shape"), [(encoder, (64, 512, 256)), (convolutions, (32, 64, 128, 128))]
)
def test_a_checked_training_step_takes_little_more_memory_than_eagers(make, shape, autocast):
    model, x = make(), rand(*shape)

    def step(function):
        with torch.autocast("cuda", torch.bfloat16, autocast):
            loss = (function(x) * x).mean()
        loss.backward()
        model.zero_grad()

    eager = peak_of(lambda: step(model))
    with checked_and_all_on_the_engine():
        ours = peak_of(lambda: step(torch.compile(model, backend="fxsplit")))
    print(f"peak over eager's: {ours / eager:.2f}")
    assert ours < 1.3 * eager


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attentions_unset_seed_is_no_fault(kernel):
    operands = [rand(2, 4, 100, 64, dtype=torch.half, requires_grad=True) for _ in "qkv"]
    fast = torch.compile(lambda *qkv: F.scaled_dot_product_attention(*qkv) * 2, backend="fxsplit")
    with sdpa_kernel(getattr(SDPBackend, kernel)), checked_and_all_on_the_engine():
        fast(*operands).sum().backward()


@pytest.mark.parametrize("name", ASSERTING)
def test_no_probe_trips_an_assertion_on_the_device(name):
    x = rand(4096)
    module = make_fx(lambda x: (ASSERTING[name](x),))(x)
    assert "differs" in difference(module, [x], [ASSERTING[name](x) + 100])


def test_a_step_that_fills_the_gpu_costs_the_check_alone():
    def program(x):
        return (x[:, None] * x).sin().sum(1)  # Inductor never makes the square.

    x, total = rand(1 << 15), torch.cuda.get_device_properties().total_memory
    fast = torch.compile(program, backend="fxsplit")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (1 << 30)) / total)
    try:
        with pytest.warns(fxsplit.FxsplitWarning, match="no memory"), fxsplit.record() as report:
            got = [fast(x), fast(x)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine_calls(report) == 2
    torch.testing.assert_close(got, [program(x)] * 2, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_flex_attention_trains_without_making_all_its_scores(mode):
    length = 8192
    operands = [rand(1, 4, length, 64, dtype=torch.half, requires_grad=True) for _ in "qkv"]
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length)
    fast = torch.compile(flex_attention, backend="fxsplit", mode=mode)
    weights, found = rand(1, 4, length, 64, dtype=torch.half), []

    def step(attend, **settings):
        found.append(torch.autograd.grad(attend(*operands, **settings), operands, weights))

    with checked_and_all_on_the_engine():
        assert peak_of(lambda: step(fast, block_mask=mask)) < 4 * length * length * 2
    step(F.scaled_dot_product_attention, is_causal=True)
    torch.testing.assert_close(*found, atol=2e-2, rtol=2e-2)
