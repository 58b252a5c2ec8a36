"""What OpenVINO makes of a program, read from its compiled model."""

import pytest
import torch
from torch import nn

from fxsplit_backend import FxsplitError
from fxsplit_backend.ir.value import Value
from fxsplit_backend.targets import OpenVINO

pytestmark = pytest.mark.usefixtures("no_grad")


def kernels(function, *args):
    found = []

    class Opened(OpenVINO):
        def compile(self, program, entry):
            session = super().compile(program, entry)
            nodes = session._compiled.get_runtime_model().get_ordered_ops()
            found.extend(node.get_rt_info()["layerType"].astype(str) for node in nodes)
            return session

    options = {"targets": [Opened()], "cache_dir": None, "require_full": True}
    torch.compile(function, backend="fxsplit", options=options)(*args)
    return found


def test_a_residual_block_is_convolutions_alone():
    first, second = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)) for _ in "12")
    model = nn.Sequential(first, nn.ReLU(), second).eval()
    found = kernels(lambda x: (model(x) + x).relu(), torch.randn(1, 8, 9, 9))
    assert found.count("Convolution") == 2 and not {"Subgraph", "Eltwise"} & {*found}


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x: x / (x.pow(2).mean(-1) + 1e-5).sqrt(), "RMS"),
        (lambda x: (x - x.mean(0)) / ((x - x.mean(0)).pow(2).mean(0) + 1e-5).sqrt(), "MVN"),
        (lambda x: x.exp() / x.exp().sum(-1, True), "Softmax"),
    ],
)
def test_what_is_not_listed_is_not_fused(function, kernel):
    found = kernels(function, torch.randn(8, 8))
    assert "Reduce" in found and kernel not in found


def test_attention_that_is_not_ours_is_not_fused():
    def attend(x):
        return (x @ x.mT).masked_fill(x[..., :1] > 2, -9).softmax(-1) @ x

    assert "Softmax" in kernels(attend, torch.randn(1, 4, 64, 64))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_of_another_shape_than_was_traced_is_a_fault(dynamic):
    class Shortens(OpenVINO):
        def adapt(self, program, examples, spec):
            [result] = program.results
            window = {"kernel": (2,), "stride": (2,), "padding": (0,), "after": (0,)}
            sizes = [*result.shape[:2], None]
            program.results = [
                Value("max_pool", [result], result.kind, sizes, **window, dilation=(1,))
            ]

    options = {"targets": [Shortens()], "verify": False, "on_error": "raise", "cache_dir": None}
    fast = torch.compile(lambda x: x + 1, backend="fxsplit", options=options, dynamic=dynamic)
    with pytest.raises(FxsplitError, match=r"result of shape .2, ?3, ?4."):
        fast(torch.ones(2, 3, 8))


def test_a_result_may_have_a_fixed_shape_that_the_engine_does_not_know():
    options = {"targets": "openvino", "verify": False, "on_error": "raise"}
    fast = torch.compile(lambda x: (x * 2).sum(1), backend="fxsplit", options=options, dynamic=True)
    assert [fast(torch.ones(1, n)).tolist() for n in (5, 700)] == [[10], [1400]]
