import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Defines PT2E's operators.
from torch import nn
from torchao import quantization

from fxsplit_backend import FxsplitWarning
from fxsplit_backend.ir import passes
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.targets.ir_target.process import has_vnni
from fxsplit_backend.verify.measures import precision_error

pytestmark = pytest.mark.usefixtures("no_grad")
both_engines = pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
ops = torch.ops.quantized_decomposed


@pytest.fixture
def products():
    """The operations that make the two inputs of each product, in the last program."""
    found = []

    def note(_stage, program):
        layers = [value for value in program.values() if value.op in ("matmul", "conv")]
        found[:] = [tuple(x.op for x in layer.inputs) for layer in layers]

    passes.OBSERVERS.append(note)
    return found


def assert_integer_products(products, count, *, rounded):
    assert [weight for _, weight in products] == ["dequantize"] * count
    assert [x == "quantize" for x, _ in products] == [rounded and has_vnni()] * count


def layers():
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).eval()


@both_engines
@pytest.mark.parametrize(
    ("config", "rounded", "allowed"),
    [("Int8WeightOnlyConfig", False, 1e-5), ("Int8DynamicActivationInt8WeightConfig", True, 1e-2)],
)
def test_torchao_runs_in_one_piece_on_its_integers(run, products, target, config, rounded, allowed):
    model, x = layers(), torch.randn(2, 24, 128)
    quantization.quantize_(model, getattr(quantization, config)(set_inductor_config=False))
    result, [piece] = run(model, x, targets=target)
    assert piece["calls"]["engine"] == 1
    assert precision_error(result, model(x)) < allowed
    assert_integer_products(products, 2, rounded=rounded)


class Converted(nn.Module):
    """A layer as PT2E converts it. Without a `scale`, each call chooses one."""

    def __init__(self, layer, scale=None, zero=0, limits=(0, 255, torch.uint8)):
        super().__init__()
        scales = layer.weight.flatten(1).abs().amax(1) / 127
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", torch.zeros(len(scales), dtype=torch.int64))
        codes = ops.quantize_per_channel(layer.weight, scales, self.zeros, 0, -127, 127, torch.int8)
        self.register_buffer("codes", codes)
        self.bias, self.scale, self.zero, self.limits = layer.bias, scale, zero, limits

    def forward(self, x):
        low, high, dtype = self.limits
        if self.scale is None:
            scale, zero = ops.choose_qparams.tensor(x, low, high, 2**-12, dtype)
            x = ops.quantize_per_tensor.tensor(x, scale, zero, *self.limits)
            x = ops.dequantize_per_tensor.tensor(x, scale, zero, *self.limits)
        else:
            x = ops.quantize_per_tensor.default(x, self.scale, self.zero, *self.limits)
            x = ops.dequantize_per_tensor.default(x, self.scale, self.zero, *self.limits)
        weight = ops.dequantize_per_channel(
            self.codes, self.scales, self.zeros, 0, -127, 127, torch.int8
        )
        if weight.dim() == 2:
            return nn.functional.linear(x, weight, self.bias)
        return nn.functional.conv2d(x, weight, self.bias, padding=1)


@both_engines
@pytest.mark.parametrize(
    "settings",
    [(0.02, 120), (0.02, -3, (-128, 127, torch.int8)), (0.04, 60, (0, 127, torch.uint8)), ()],
)
def test_pt2e_pairs_run_in_one_piece_on_their_integers(run, products, target, settings):
    model, x = layers(), torch.randn(2, 24, 128)
    model[0], model[2] = Converted(model[0], *settings), Converted(model[2], *settings)
    result, [piece] = run(model, x, targets=target)
    assert piece["calls"]["engine"] == 1
    assert precision_error(result, model(x)) < 1e-2
    assert_integer_products(products, 2, rounded=True)


def test_pt2e_convolutions_run_on_their_integers(run, products):
    first, second = Converted(nn.Conv2d(8, 16, 3), 0.02, 120), Converted(nn.Conv2d(16, 8, 3), 0.01)
    model, x = nn.Sequential(first, nn.ReLU(), second).eval(), torch.randn(1, 8, 12, 12)
    result, [piece] = run(model, x)
    assert piece["calls"]["engine"] == 1
    assert precision_error(result, model(x)) < 1e-2
    assert_integer_products(products, 2, rounded=True)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor", "ignore:torch.ao.quantization is")
def test_torchs_eager_quantization_gets_advice(run):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Tanh(), layers()), {nn.Linear})
    with pytest.warns(FxsplitWarning, match="Compile the float model with precision='int8'"):
        run(Outer(model), torch.randn(4, 128))


class Outer(nn.Sequential):
    def forward(self, x):
        return self[0](x.sin())


def test_an_engine_that_is_wrong_on_a_quantized_model_is_still_caught(run):
    class Wrong(OpenVINO):
        def lower(self, region):
            right = super().lower(region)
            return lambda *args: tuple(
                r * 1.2 if r.is_floating_point() else r for r in right(*args)
            )

    model, x = (
        nn.Sequential(*(Converted(nn.Linear(64, 64), 0.02, 120) for _ in range(2))),
        torch.randn(8, 64),
    )
    with pytest.warns(FxsplitWarning, match="differs from PyTorch"):
        result, _ = run(model.eval(), x, targets=[Wrong()])
    assert precision_error(result, model(x)) < 1e-2
