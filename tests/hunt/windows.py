"""Convolutions, poolings and paddings over their settings: alone, in pairs and in threes."""

import math

import torch

from tests.hunt.builder import Invalid, is_fixed

_CHANNELS = (1, 1, 2, 3, 3, 4, 7, 8, 8, 16, 16, 17, 24, 32, 48, 64, 96, 128, 128, 160)
_LENGTHS = {1: (1, 2, 3, 6, 7, 16, 33, 100), 2: (1, 2, 3, 5, 7, 8, 14, 16, 19), 3: (1, 2, 3, 5, 8)}
_MOST_PRODUCTS = 3e7
_ACTIVATIONS = (
    *("x.relu()", "x.relu()", "F.relu6(x)", "F.leaky_relu(x, 0.1)", "F.leaky_relu(x, -1.5)", "-x"),
    *("F.gelu(x)", "F.silu(x)", "F.hardswish(x)", "F.hardsigmoid(x)", "F.elu(x)", "F.mish(x)"),
    *("x.sigmoid()", "x.tanh()", "x.abs()", "x.clamp(0.5, 2)", "x * x", "x * -0.7 + 0.1", "x + 1"),
)
_SECOND_KINDS = (
    "wide",
    "wide",
    "uniform",
    "whole",
    "bytes",
    "flat",
    "mostly flat",
    "spike",
    "tiny",
)


def write(b):
    return b.pick(*[_grid] * 20, *[_block] * 4, _winograd)(b)


def _start(b):
    rank = b.pick(1, 1, 2, 2, 2, 2, 3)
    shape = [b.pick(1, 1, 2, 3), b.pick(*_CHANNELS), *_each_axis(b, rank, *_LENGTHS[rank])]
    kinds = [b.pick("normal", "normal", "normal", "zeros"), b.pick(*_SECOND_KINDS)]
    b.start(shape, kinds, [0, b.pick(-1, 2)], channels_last=b.chance(0.3))


def _grid(b):
    _start(b)
    count = b.pick(1, 2, 2, 2, 3, 3)
    for _ in range(count):
        kept = b.keep()
        if b.chance(0.15):
            b.attempt(_between)
        b.attempt(lambda b: b.pick(*_WINDOWS)(b))
        for _ in range(b.pick(0, 0, 1, 1, 2)):
            b.attempt(_between)
    return b.finish("windows", also=[kept] if count > 1 and b.chance(0.15) else [])


def _block(b):
    """Branches that meet again, where an engine moves strides and adds in place."""
    _start(b)
    if b.chance(0.6):
        b.attempt(lambda b: _same_size(b, b.pick(*_CHANNELS)))
    branch, filters, stride = b.keep(), b.pick(b.shape[1], b.pick(*_CHANNELS)), b.pick(1, 1, 2)
    b.attempt(lambda b: _same_size(b, filters, stride))
    for _ in range(b.pick(0, 1, 2)):
        b.attempt(b.pick(_between, lambda b: _same_size(b, filters)))
    first = b.keep()
    b.add(f"x = {branch}")
    if b.shape != b.shape_of(first) or b.chance(0.3):
        b.attempt(lambda b: _same_size(b, b.pick(filters, filters, filters, 1), stride))
    joins = ("x + {}", "{} + x", "(x + {}).relu()", "x - {}", "x * {}", "torch.cat([x, {}], 1)")
    b.attempt(lambda b: f"x = {b.pick(*joins).format(first)}")
    if b.chance(0.7):
        b.attempt(lambda b: b.pick(*_WINDOWS, *[lambda b: _same_size(b, 16, 2)] * 9)(b))
    return b.finish("windows, a block", also=[b.pick(branch, first)] if b.chance(0.2) else [])


def _winograd(b):
    """Wide 3x3 convolutions of enough tiles, behind steps that can make a value large."""
    shape = [b.pick(1, 2), b.pick(128, 128, 136), b.pick(20, 23, 28), b.pick(24, 26, 29)]
    kinds = ["normal", b.pick("bytes", "spike", "uneven", "mostly flat", "tails", "near zero")]
    b.start(shape, kinds, [0], channels_last=b.chance(0.3), most_elements=1 << 20)
    b.keep()
    growth = ("x.relu()", "x ** 3", "(x / 5).exp()", "x * 1e3", "1 / (x.abs() + 1e-6)")
    b.add(f"x = {b.pick('x', 'x', 'x', 'F.pad(x, (3, 0, 0, 2))', *growth)}")
    filters, padding = b.pick(128, 128, 192), b.pick(0, 1, 1, 1, 2, (0, 1), (3, 1))
    weight = b.normal(filters, shape[1], 3, 3, scale=0.03)
    b.attempt(
        lambda b: f"x = F.conv2d(x, {weight}, {b.pick(b.normal(filters), None)}, 1, {padding})"
    )
    for _ in range(b.pick(0, 1, 2)):
        b.attempt(b.pick(_between, _between, _max_pool))
    return b.finish("windows, Winograd's shapes")


def _each_axis(b, rank, *choices):
    return (
        (b.pick(*choices),) * rank if b.chance(0.55) else tuple(b.random.choices(choices, k=rank))
    )


def _rank(b):
    return len(b.shape) - 2


def _filters(b, kernel, filters=None, transposed=False):
    """The weight and the bias, as arguments, and the number of groups."""
    channels = b.shape[1]
    divisors = [n for n in (2, 3, 4, 8, channels, channels) if channels % n == 0]
    groups = b.pick(*divisors) if b.chance(0.4) else 1
    if filters is None:
        each = b.pick(channels // groups, max(b.pick(*_CHANNELS) // groups, 1), b.pick(1, 2, 8))
        filters = each * groups
    groups = math.gcd(groups, filters)
    depth = channels // groups * math.prod(kernel)
    places = math.prod(n if is_fixed(n) else max(n) for n in (b.shape[0], *b.shape[2:]))
    if max(places, 100) * depth * filters > _MOST_PRODUCTS:
        raise Invalid
    outer, inner = (channels, filters) if transposed else (filters, channels)
    weight = b.normal(outer, inner // groups, *kernel, scale=depth**-0.5)
    return f"{weight}, {b.pick(b.normal(filters), None)}", groups


def _convolution(b):
    rank = _rank(b)
    arguments, groups = _filters(b, _each_axis(b, rank, 1, 1, 1, 2, 3, 3, 3, 4, 5, 7))
    stride, dilation = _each_axis(b, rank, 1, 1, 1, 2, 2, 3, 4), _each_axis(b, rank, 1, 1, 1, 2, 3)
    padding = _each_axis(b, rank, 0, 0, 0, 1, 1, 2, 3, 5)
    if b.chance(0.06):
        stride, padding = 1, "same"
    settings = f"{stride=}, {padding=}, {dilation=}, {groups=}"
    return f"x = F.conv{rank}d(x, {arguments}, {settings})"


def _same_size(b, filters, stride=1):
    rank, size = _rank(b), b.pick(1, 1, 3)
    arguments, groups = _filters(b, [size] * rank, filters)
    return f"x = F.conv{rank}d(x, {arguments}, {stride=}, padding={size // 2}, {groups=})"


def _transposed(b):
    rank = _rank(b)
    arguments, groups = _filters(b, _each_axis(b, rank, 1, 2, 2, 3, 3, 4, 5), transposed=True)
    stride, dilation = _each_axis(b, rank, 1, 1, 2, 2, 2, 3, 4), _each_axis(b, rank, 1, 1, 1, 2, 3)
    padding = _each_axis(b, rank, 0, 0, 1, 1, 2, 3)
    output_padding = tuple(b.random.randrange(n) for n in stride)
    settings = f"{stride=}, {padding=}, {output_padding=}, {dilation=}, {groups=}"
    return f"x = F.conv_transpose{rank}d(x, {arguments}, {settings})"


def _pooling_window(b):
    kernel = _each_axis(b, _rank(b), 1, 2, 2, 3, 3, 4, 5)
    stride = b.pick(kernel, *[_each_axis(b, _rank(b), 1, 1, 2, 2, 3, 4)] * 2)
    padding = tuple(b.pick(0, n // 2, b.random.randint(0, n // 2)) for n in kernel)
    return f"{kernel}, {stride=}, {padding=}, ceil_mode={b.chance(0.4)}"


def _max_pool(b):
    dilation = _each_axis(b, _rank(b), 1, 1, 1, 2, 3)
    return f"x = F.max_pool{_rank(b)}d(x, {_pooling_window(b)}, {dilation=})"


def _average_pool(b):
    divisor = ", divisor_override=3" if _rank(b) > 1 and b.chance(0.1) else ""
    settings = f"{_pooling_window(b)}, count_include_pad={b.chance(0.5)}{divisor}"
    return f"x = F.avg_pool{_rank(b)}d(x, {settings})"


def _adaptive_pool(b):
    halves = tuple(max(n // 2, 1) if is_fixed(n) else 1 for n in b.shape[2:])
    size = b.pick(halves, halves, 1, _each_axis(b, _rank(b), 1, 2, 3, 7))
    return f"x = F.adaptive_{b.pick('avg', 'avg', 'max')}_pool{_rank(b)}d(x, {size})"


def _pad(b):
    mode = b.pick(*["constant"] * 6, "reflect", "reflect", "replicate", "replicate", "circular")
    choices = b.pick((0, 1), (0, 1, 1, 2, 3), (0, 1, 2, -1, -2))
    widths = _each_axis(b, 2 * _rank(b), *choices)
    if mode == "circular":  # Where it also crops, eager leaves elements unwritten.
        widths = tuple(map(abs, widths))
    if mode != "constant":
        return f"x = F.pad(x, {widths}, {mode=})"
    widths = b.pick(widths, widths, widths, widths[:2], (*widths, b.pick(0, 1), 1))
    return f"x = F.pad(x, {widths}, value={b.pick(0.0, 0.0, 0.0, 0.0, 1.5, -2.0, 1e-6)})"


def _padded(b):
    """A padding that an engine may merge into the window after it."""
    b.add(_pad(b))
    return b.pick(_convolution, _convolution, _transposed, _max_pool, _average_pool)(b)


def _resample(b):
    rank, factor = _rank(b), b.pick(2, 2, 3, 0.5, 1.5)
    mode = b.pick("nearest", "nearest", "linear" if rank == 1 else "bilinear")
    sliced = f"x[..., {b.pick(0, 1)}::{b.pick(1, 2, 3)}]"
    return f"x = {b.pick(sliced, f'F.interpolate(x, scale_factor={factor}, {mode=})')}"


_WINDOWS = (
    *[_convolution] * 7,
    *[_transposed] * 3,
    *[_max_pool, _average_pool, _padded] * 2,
    *(_adaptive_pool, _pad, _resample),
)


def _between(b):
    return f"x = {b.pick(_activation, _activation, _scale, _scale, _batch_norm, _residual)(b)}"


def _activation(b):
    return b.pick(*_ACTIVATIONS, f"F.prelu(x, {b.normal(b.pick(1, b.shape[1]))})")


def _scale(b):
    axes = b.pick([1], [1], [1], [], [0], [len(b.shape) - 1], range(1, len(b.shape)))
    shape = [n if axis in axes else 1 for axis, n in enumerate(b.shape)]
    if not is_fixed(*shape):
        raise Invalid
    factor = torch.randn(shape[shape[0] == 1 and b.chance(0.5) :])
    if b.chance(0.2):
        factor.view(-1)[0] = 0
    forms = ("x * {}", "x * {}", "x + {}", "{} - x", "x / ({}.abs() + 0.5)", "torch.maximum(x, {})")
    return b.pick(*forms).format(b.weight(factor))


def _batch_norm(b):
    mean, weight, bias = (b.normal(b.shape[1]) for _ in range(3))
    variance = b.weight(torch.rand(b.shape[1]) * b.pick(1, 1, 1e-4))
    return f"F.batch_norm(x, {mean}, {variance}, {weight}, {bias})"


def _residual(b):
    return b.pick("x + {}", "{} + x", "x - {}", "x * {}", "x + {}.mean(-1, True)").format(b.alike())
