"""A guard gives one call to the host, says why, and leaves the engine on."""

from math import inf, nan

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional

from fxsplit_backend import FxsplitWarning

LARGE = "an integer reaches 2"


def sample_at(points):
    return functional.grid_sample(torch.ones(1, 1, 2, 2), points[None, None], align_corners=True)


#: A program, an ordinary argument, one for the host, and the reason.
GUARDS = {
    "large argument": (lambda x: x * 3, [1, 2], [3_000_000_000, 1], LARGE),
    "large product": (lambda x: x * x * x > 0, [1, 2], [2048, 1], LARGE),
    "large sum": (lambda x: x.expand(1024, 2).sum(), [1, 2], [2**22 + 1, 0], LARGE),
    "large cast": (lambda x: x.long(), [1.5, 2.0], [3e9, 1.0], LARGE),
    "narrow integer": (
        lambda x: x.to(torch.uint8) + 200,
        [1, 2],
        [100, 1],
        "overflows torch.uint8",
    ),
    "exponent": (lambda x: 2**x, [1, 2], [-1, 2], "exponent is not between 0 and 31"),
    "tie": (lambda x: tuple(x.topk(2)), [1.0, 3.0, 2.0], [1.0, 3.0, 1.0], "among equal elements"),
    "NaN to sort": (lambda x: x.sort().values, [2.0, 1.0], [nan, 1.0], "NaN among elements"),
    "point": (sample_at, [[0.5, -3.0]], [[inf, 0.0]], "not finite"),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_guarded_call_goes_to_the_host_and_the_next_to_the_engine(on_engine, name):
    function, ordinary, hostile, reason = GUARDS[name]
    program = on_engine(function)
    program.serves(tensor(ordinary))
    with pytest.warns(FxsplitWarning, match=reason):
        program.equals_eager(tensor(hostile))
    assert not program.engine_calls
    program.serves(tensor(ordinary))


def test_a_nan_passes_through_a_convolution_its_relu_and_its_pooling(on_engine):
    program = on_engine(nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2)))
    image = torch.randn(1, 2, 8, 8)
    program.serves(image * 255, atol=1e-3)
    image[0, 0, 3, 3] = nan
    with pytest.warns(FxsplitWarning, match="an input of a convolution is NaN"):
        program.equals_eager(image)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_window_of_padding_alone_has_no_maximum(on_engine, dynamic):
    layers = nn.Sequential(nn.Conv1d(3, 3, 3), nn.MaxPool1d(2, 3, padding=1, dilation=2))
    program = on_engine(layers, dynamic=dynamic)
    program.serves(torch.randn(2, 3, 9))
    with pytest.warns(FxsplitWarning, match="padding alone"):
        program.equals_eager(torch.randn(2, 3, 3))


def test_no_guard_trips_on_the_sizes_and_indices_of_an_ordinary_program(on_engine):
    table = torch.randn(50_000, 2)

    def program(ids):
        positions = (ids != 0).cumsum(1) - 1
        last = ids[torch.arange(ids.shape[0]), positions[:, -1]]
        return table[ids] + table[positions], table[last - 50_000], ids.argmax(1)

    compiled = on_engine(program, dynamic=True)
    for shape in ((3, 9), (64, 4096)):
        compiled.serves(torch.randint(1, 50_000, shape))


def test_no_guard_trips_on_the_logarithm_of_zero_in_position_buckets(on_engine):
    def buckets(n):
        far = (4 + ((n / 4).log() / 0.6931472).long()).clamp(max=9)
        return torch.where(n < 4, n, far) * 2

    program = on_engine(buckets)
    program.equals_eager(torch.arange(70))
    assert program.engine_calls


#: A program, its argument, and the reason for which a node of it stays on the host.
REFUSALS = {
    "float64": (lambda x: x.double() * 0.1, [1.0], "no float64"),
    "float remainder": (lambda x: x % 0.1, [1.0], "unless the divisor is a power of two"),
    "mean of nothing": (lambda x: x[:0].mean(), [1.0], "has no elements"),
    "large constant": (lambda x: (x * 2**40 + 1) % 7 + 1, [1], "constant that is too large"),
    "large literal": (lambda x: x.maximum(tensor(-(2**62))).amax(), [1], "too large"),
    "rounding cast": (lambda x: x.half().float(), [0.1], "it is there to round"),
    "buckets": (lambda x: (x.log() / 0.6931472).long(), [2.0, 8.0], "cut to a whole number"),
    "unstable sort": (lambda x: x.argsort(), [1.0, 1.0], "without stable=True"),
    "unsorted topk": (lambda x: x.topk(2, sorted=False).values, [1.0, 3.0, 2.0], "sorted=False"),
    "a missing part": (lambda x: x.mvlgamma(1), [1.5], "lgamma"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_its_cause(on_engine, name):
    function, argument, reason = REFUSALS[name]
    program = on_engine(function)
    program.equals_eager(tensor(argument))
    assert any(reason in found for found in program.reasons), program.reasons
