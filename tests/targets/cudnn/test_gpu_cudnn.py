"""What only a GPU can show of the cudnn target, beyond the conformance suite."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import CuDNN
from tests.targets.cudnn.cases import CASES, heads, image, rand
from tests.targets.gpu import compiled, keep_the_stream_busy, needs_gpu, on_the_engine

pytestmark = needs_gpu


def assert_equal(got, want):
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2, equal_nan=True)


def conv_relu(x, weight):
    return F.conv2d(x, weight, padding=1).relu()


def conv_operands():
    return image(2, 16, 8, 8).cuda(), image(16, 16, 3, 3).cuda() / 8


@pytest.mark.parametrize("name", CASES)
def test_each_pattern_runs_on_cudnn_and_equals_eager(name):
    program, *args = (x.cuda() if hasattr(x, "cuda") else x for x in CASES[name].make())
    with torch.no_grad(), fxsplit.record() as report:
        got, want = compiled(program, "cudnn")(*args), program(*args)
    assert_equal(got, want)
    assert got.stride() == want.stride()
    (graph,) = report.to_dict()["graphs"]
    reasons = [refusal["reason"] for refusal in graph["refusals"]]
    assert not [reason for reason in reasons if "cuDNN declines" in reason]
    assert any(piece["target"] and piece["calls"]["engine"] for piece in graph["pieces"])


@pytest.mark.parametrize("heuristics", [("A", "FALLBACK"), "B", "FALLBACK"])
def test_a_nan_comes_through_a_fused_relu(heuristics):
    x, weight = conv_operands()
    x[0, 0, 0, 0] = torch.nan
    with on_the_engine():
        fast = compiled(conv_relu, CuDNN(heuristics=heuristics), require_full=True)
        assert fast(x, weight)[0, :, 0, 0].isnan().all()


def test_a_fully_masked_row_of_attention_is_eagers():
    q, k, v = (heads(2, 2, 64, 64).cuda() for _ in "qkv")
    mask = rand(2, 1, 64, 64).cuda()
    mask[:, :, 3] = -torch.inf

    def program(*operands):
        return F.scaled_dot_product_attention(*operands)

    with on_the_engine():
        assert_equal(compiled(program, "cudnn")(q, k, v, mask), program(q, k, v, mask))


def test_each_thread_runs_on_its_own_current_stream():
    fast, (x, weight) = compiled(conv_relu, "cudnn"), conv_operands()

    @torch.no_grad()
    def serve(factor):
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_the_stream_busy()
            return fast(x * factor, weight).cpu()

    with on_the_engine(), ThreadPoolExecutor(4) as pool:
        fast(x, weight)
        torch.cuda.synchronize()
        for factor, got in enumerate(pool.map(serve, range(4))):
            assert_equal(got, conv_relu(x * factor, weight).cpu())
