"""A kernel may lay its result out otherwise than tracing said, which the graph then relies on."""

import pytest
import torch
from torch.nn import functional

import fxsplit_backend as fxsplit
from fxsplit_backend.errors import Declined
from fxsplit_backend.targets import OpenVINO

_generator = torch.Generator().manual_seed(0)
MIX = torch.randn(5, 2, generator=_generator)
FILTERS = torch.randn(10, 1, 3, 3, generator=_generator)


def mixed(x):
    """Its axis of one element has another stride in the trace. To a kernel, it is channels-last."""
    return torch.einsum("bc...,oc->bo...", x.logsumexp(2, keepdim=True), MIX)


def convolved(x):
    return functional.conv2d(mixed(x), FILTERS, padding=1, groups=5)


def product(x):
    return (y := convolved(x)) @ y.mT


USES = {
    "product": product,
    "pointwise": lambda x: convolved(x).relu().flatten(1) + 1,
    "tuple": lambda x: functional.max_pool2d(mixed(x), 1, return_indices=True)[1].flatten(1) + 1,
    "as_strided": lambda x: convolved(x).contiguous().as_strided((8, 7), (40, 3)) + 1,
    "complex": lambda x: torch.view_as_complex(
        convolved(x).contiguous().unflatten(3, (2, 2))
    ).abs(),
    "bytes": lambda x: convolved(x).contiguous().view(torch.uint8).flatten(1)[:, 3::4] // 128,
    "returned": lambda x: convolved(x).contiguous(),
}
ON_THE_HOST = {"exclude_ops": ["aten.einsum", "aten.convolution", "aten.max_pool2d"]}


@pytest.fixture
def x(no_grad):
    return torch.randn(8, 2, 33, 4)


def assert_is_eagers(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert got.is_contiguous() == want.is_contiguous()


@pytest.mark.parametrize("target", ["openvino", "onnxruntime", "eager"])
def test_the_check(run, x, target):
    got, (piece,) = run(product, x, targets=[target])
    assert_is_eagers(got, product(x))
    assert piece["calls"]["engine"] == 1


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_host_piece(run, x, use):
    got, pieces = run(use, x, targets=["openvino"], **ON_THE_HOST)
    assert_is_eagers(got, use(x))
    assert any(piece["target"] is None and "aten.bmm.default" in piece["ops"] for piece in pieces)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_call_that_the_engine_declines(x, dynamic):
    class Declining(OpenVINO):
        def lower(self, region):
            def run(*args):
                raise Declined("it is busy")

            return run

    options = {"targets": [Declining()]}
    fast = torch.compile(product, backend="fxsplit", options=options, dynamic=dynamic)
    with pytest.warns(fxsplit.FxsplitWarning, match="it is busy"):
        assert_is_eagers(fast(x), product(x))


@pytest.mark.parametrize("trial", [False, True])
def test_a_preview(x, trial):
    (graph,) = fxsplit.preview(product, (x,), trial=trial).to_dict()["graphs"]
    assert [piece["target"] for piece in graph["pieces"]] == ["openvino"]


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.filterwarnings("ignore::fxsplit_backend.FxsplitWarning")  # The CPU may lack it.
def test_the_search_for_a_precision(run, x, precision):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(product(x).flatten(1).tile(1, 32).tanh())

    model = Model(320, 256)
    got, (piece,) = run(model, x, targets=["openvino"], precision=precision)
    torch.testing.assert_close(got, model(x), rtol=0.1, atol=0.1)
    assert piece["calls"]["engine"] == 1 and "view size" not in str(piece["notes"])
