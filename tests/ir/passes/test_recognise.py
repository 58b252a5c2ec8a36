"""What a model writes out becomes one operation, and what only looks like it does not."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from fxsplit_backend.ir import passes

FUSED = {"gelu", "gelu_tanh", "silu", "normalize", "rms_norm", "attention"}
ROOT = math.sqrt(2 / math.pi)
WEIGHT = nn.Parameter(torch.linspace(-1, 2, 8), requires_grad=False)


def layer_norm(x, axis=-1, mean_axis=-1, sign=1, keep=True):
    mean = x.mean(mean_axis, keep)
    centred = x - mean if sign == 1 else mean - x
    return centred / (centred.pow(2).mean(axis, keep) + 1e-5).sqrt() * WEIGHT + WEIGHT


def attention(x, axis=-1, scale=lambda scores: scores / 3, v=lambda x: x):
    return (scale(x @ x.mT) + x[:, :1, :1]).softmax(axis) @ v(x) + 1


FORMS = [
    ("gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    ("gelu", lambda x: (torch.erf(x * 0.70710678) + 1) * x / 2),
    ("", lambda x: x * 0.5 * (1 + torch.erf(x / 1.41))),
    ("", lambda x: x * 0.5 * (1.001 + torch.erf(x / math.sqrt(2)))),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x.pow(3))))),
    ("gelu_tanh", lambda x: x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))),
    ("", lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.045 * x.pow(3))))),
    ("", lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x.pow(2))))),
    ("silu", lambda x: x.sigmoid() * x),
    ("silu", lambda x: x * torch.sigmoid(1.702 * x)),
    ("", lambda x: x * torch.sigmoid(x * WEIGHT)),
    ("", lambda x: x * torch.sigmoid(x * x[:1, :1, :1, :1])),
    ("rms_norm", lambda x: WEIGHT * (x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6))),
    ("rms_norm", lambda x: functional.rms_norm(x, [8], WEIGHT, 0.1)),
    ("", lambda x: x / (x.pow(2).mean(-2, True) + 1e-5).sqrt() * WEIGHT),
    ("", lambda x: x / (x[0, 0].pow(2).mean(1) + 1e-5).sqrt() * WEIGHT),
    ("", lambda x: x / (x.pow(2).mean(-1, True).sqrt() + 0.1) * WEIGHT),
    ("normalize", layer_norm),
    ("rms_norm", lambda x: layer_norm(x, sign=-1)),
    ("rms_norm", lambda x: layer_norm(x, mean_axis=-2)),
    ("", lambda x: layer_norm(x, axis=-2)),
    ("", lambda x: layer_norm(x[0, 0], keep=False)),
    ("attention", attention),
    ("", lambda x: attention(x, axis=-2)),
    ("", lambda x: attention(x, scale=lambda scores: scores * WEIGHT)),
    ("", lambda x: attention(x, scale=lambda scores: -scores)),
    ("", lambda x: attention(x[0], v=lambda x: x[0])),
]


@pytest.fixture
def last_program(monkeypatch):
    programs = []
    observers = [*passes.OBSERVERS, lambda _, program: programs.append(program)]
    monkeypatch.setattr(passes, "OBSERVERS", observers)
    return lambda: programs[-1]


@pytest.mark.parametrize(("fused", "function"), FORMS)
def test_only_the_exact_form_is_fused(on_engine, last_program, target, fused, function):
    on_engine(function).serves(torch.randn(2, 3, 8, 8) * 2, rtol=2e-5, atol=2e-5)
    spelled = {"silu"} if target == "onnxruntime" else set()
    assert {value.op for value in last_program().values()} & FUSED == {*fused.split()} - spelled


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda p: torch.log(1 - p + 1e-8), [1, 0.5]),
        (lambda x: (x - 1.7e9) * 1e-3, [1.7e9 + 128, 1.7e9 - 256]),
        (lambda x: x + 2**23 - 2**23, [0.3, 1.7]),
        (lambda x: x * 1e30 * 1e30, [1e-35, 0]),
        (lambda x: x * 1e-30 * 1e-30, [1e35, 1e38]),
        (lambda x: (x + 1e-12) * 1.00000095, [0, 1]),
        (lambda x: ((x.long() - 16_000_001) * 3).float(), [16_000_000, 16_000_003]),
    ],
)
def test_constants_are_not_merged(on_engine, function, numbers):
    on_engine(function).serves(torch.tensor(numbers), rtol=2e-7, atol=0)


@pytest.mark.parametrize("layer", [nn.Linear(2, 2), nn.Conv1d(2, 2, 1)], ids=str)
def test_a_constant_is_not_merged_into_a_bias(on_engine, layer):
    with torch.no_grad():
        layer.weight.copy_(-torch.eye(2).view_as(layer.weight))
        layer.bias.fill_(1)
    on_engine(lambda p: torch.log(layer(p) + 1e-8)).serves(torch.ones(1, 2, 2))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("bias", [True, False])
def test_a_batch_norm_is_folded_into_its_convolution(on_engine, last_program, kind, groups, bias):
    model = nn.Sequential(kind(4, 6, 3, groups=groups, bias=bias), nn.BatchNorm2d(6)).eval()
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.1, 2)
    on_engine(model).serves(torch.randn(2, 4, 7, 7), atol=1e-5)
    assert "mul" not in [value.op for value in last_program().values()]


@pytest.mark.parametrize(
    ("sides", "fill", "folded"), [((0, 1), 0, True), ((0, 1), 1, False), ((3, 0), 0, False)]
)
def test_zeros_become_a_convolutions_padding(on_engine, last_program, sides, fill, folded):
    conv = nn.Conv1d(4, 4, 3, stride=2)
    compiled = on_engine(lambda x: conv(functional.pad(x, sides, value=fill)))
    compiled.serves(torch.randn(2, 4, 8), atol=1e-5)
    assert ("pad" not in [value.op for value in last_program().values()]) == folded


def test_a_stride_is_not_moved_across_padding(on_engine):
    one = nn.Parameter(torch.ones(1, 1, 1))

    def twice(x):
        return functional.conv1d(functional.pad(functional.conv1d(x, one), (1, 0)), one, stride=2)

    assert on_engine(twice).result(torch.arange(1.0, 7)[None, None]).tolist() == [[[0, 2, 4, 6]]]


def test_a_window_may_meet_nothing_but_padding(on_engine):
    conv = nn.Conv2d(128, 128, 1, stride=2, padding=1, dilation=2, groups=2)
    on_engine(conv).serves(torch.randn(1, 128, 16, 1), atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fused_operation_is_credited_with_its_own_nodes_alone(on_engine, last_program, dynamic):
    def blocks(x):
        bias = x[0, 0]
        for _ in range(5):
            x = layer_norm(x + (x @ x.tanh().mT / 3 + bias).softmax(-1) @ x)
            bias = bias.cos()
        return x

    on_engine(blocks, dynamic=dynamic).serves(torch.randn(2, 3, 8, 8), rtol=1e-3, atol=1e-3)
    fused = [value for value in last_program().values() if value.op == "attention"]
    assert len(fused) == 5
    for value in fused:
        operators = [name.rstrip("_0123456789") for name in value.origins]
        assert operators.count("_softmax") == 1
        assert not {"tanh", "cos", "sqrt"} & {*operators}
