"""The kinds of values that inputs have. Each is a function of a shape, and draws from torch."""

import torch


def _one_of(*numbers):
    return numbers[torch.randint(len(numbers), ())]


def _signs(shape):
    return torch.randint(2, shape) * 2.0 - 1


def _flat(shape):
    return torch.full(shape, _one_of(0.1, 0.9, 1.0, 255.0, -0.3, 220 / 24000))


def _mostly_flat(shape):
    x = torch.rand(shape)
    x[..., : shape[-1] * 3 // 4] = _one_of(0.9, 1.0, 0.1)
    return x


def _spike(shape):
    x = torch.randn(shape)
    x.view(-1)[torch.randint(x.numel(), ())] = _one_of(200.0, -1e4, 1e7)
    return x


def _saturated(shape):
    """Probabilities, many of them at an end or next to it."""
    ends = torch.tensor([0.0, 1.0, 1 - 2**-24, 1 - 2**-20, 1e-10, 1e-30])
    return torch.where(torch.rand(shape) < 0.6, ends[torch.randint(6, shape)], torch.rand(shape))


KINDS = {
    "normal": torch.randn,
    "wide": lambda shape: torch.randn(shape) * 4,
    "uniform": torch.rand,
    # The variance is near the usual epsilons.
    "small": lambda shape: torch.randn(shape) * _one_of(1e-2, 1e-3, 1e-4),
    "tiny": lambda shape: torch.randn(shape) * _one_of(1e-7, 1e-12),
    "large": lambda shape: torch.randn(shape) * _one_of(30, 1e3),
    "huge": lambda shape: torch.randn(shape) * _one_of(1e6, 1e11),
    "uneven": lambda shape: torch.randn(shape) * 10 ** (torch.rand(*shape[:-1], 1) * 6 - 4),
    "spike": _spike,
    "zeros": torch.zeros,
    "flat": _flat,
    "mostly flat": _mostly_flat,
    "whole": lambda shape: torch.randint(-6, 7, shape).float(),
    "bytes": lambda shape: torch.randint(256, shape).float(),
    "offset": lambda shape: torch.randn(shape) + _one_of(100, 1000, -3000),
    "timestamps": lambda shape: 1.7e9 + torch.randint(-40, 41, shape) * 128.0,
    "saturated": _saturated,
    # Short of 87, where an exponential leaves float32's normal numbers.
    "tails": lambda shape: (torch.rand(shape) * 2 - 1) * _one_of(6, 25, 80),
    "beyond the tails": lambda shape: _signs(shape) * 10 ** (torch.rand(shape) * 4 + 2.1),
    "near zero": lambda shape: _signs(shape) * 10 ** (torch.rand(shape) * -12),
}

#: These stand for measurements, whose last bit means nothing. In the others every bit counts.
MEASURED = frozenset({"normal", "wide", "uniform", "small", "tiny", "large", "huge", "uneven"})
