"""int8 as a CPU without VNNI gets it. These ways are right on any other CPU too."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.ir.quantization import rounding
from fxsplit_backend.targets import onnxruntime, openvino
from fxsplit_backend.verify.measures import precision_error

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore:This CPU has no VNNI"),
]
WIDTH = 256


@pytest.fixture
def no_vnni(monkeypatch):
    for package in (openvino, onnxruntime):
        monkeypatch.setattr(package, "has_vnni", lambda: False)


def on_bytes(program):
    return {v.op for v in program.values() if "dequantize" in [x.op for x in v.inputs]}


def error_on_the_engine(fast, eager, x):
    with fxsplit.record() as report:
        got = fast(x)
    [[piece]] = [graph["pieces"] for graph in report.to_dict()["graphs"]]
    assert (piece["calls"]["engine"], piece["notes"]["precision"]["used"]) == (1, "int8")
    return precision_error(got, eager(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads.unbind())
        x = 0.1 * x + self.out(attended.transpose(1, 2).flatten(2))
        wide = self.up(x)
        return self.down(nn.functional.gelu(wide)) + 0.1 * wide[..., :WIDTH]


@pytest.mark.parametrize("is_static", [False, True])
def test_linear_layers_run_as_convolutions(no_vnni, openvino_programs, is_static):
    eager, options = Layer().eval(), {"precision": "int8", "cache_dir": None}
    if is_static:
        fast = torch.compile(eager, backend="fxsplit", options=options)
    else:
        fast = fxsplit.accelerate(copy.deepcopy(eager), options)
    with fxsplit.warm_up():
        for _ in range(8):
            fast(torch.randn(2, WIDTH, WIDTH))
    assert on_bytes(openvino_programs[-1]) == {"conv"}
    for shape in [(2, WIDTH), *([] if is_static else [(1, 301), (3, 250)])]:
        assert 1e-3 < error_on_the_engine(fast, eager, torch.randn(*shape, WIDTH)) < 0.05


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("depth", [WIDTH, WIDTH + 1])
def test_the_largest_inputs_and_weights_do_not_overflow(no_vnni, target, depth):
    layer = nn.Linear(depth, 1024).eval()
    layer.weight.uniform_(0.9, 1)
    x = torch.empty(256, depth).uniform_(0.9, 1)
    options = {"precision": "int8", "targets": [target], "tolerance": 0.9, "cache_dir": None}
    fast = torch.compile(layer, backend="fxsplit", options=options)
    fast(x)
    assert error_on_the_engine(fast, layer, x) < 0.01


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.sampled_from([(), (3, 3)]), st.integers(0, 99))
def test_neighbouring_codes_fit_a_byte_and_waste_none_of_it(depth, window, seed):
    weight = torch.randn(5, depth, *window, generator=torch.Generator().manual_seed(seed))
    given_as, axis = (weight, 0) if window else (weight.T, 1)
    codes = rounding.in_bytes(given_as, axis, saturates=True).inputs[0].attrs["array"]
    codes = torch.tensor(codes).int().movedim(axis, 0)
    sums = 2 * codes if depth % 2 else codes[:, ::2] + codes[:, 1::2]
    peaks = torch.cat([sums, codes], 1).abs().flatten(1).amax(1)
    assert ((peaks >= 126) & (peaks <= 128)).all()
