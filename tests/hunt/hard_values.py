"""Plain operations on hard values: flat, huge, tiny, saturated, offset and long."""

import math

import torch

from tests.hunt.builder import Invalid, is_fixed

_SHAPES = (
    *([4, 768], [3, 4096], [5000, 3], [16000], [2, 80, 300], [1, 3, 64, 64], [2, 32, 24, 24]),
    *([1, 2, 9001], [70, 70, 3], [2, 7], [300, 17], [1, 4, 9, 20, 20]),
)
_LONG_SHAPES = ([48000], [2, 1, 160000], [1, 3, 224, 224], [256, 256, 3], [2, 50257], [100003, 2])
_LONGEST_SHAPES = ([1024, 1024, 3], [1, 2, 1024, 1024], [1, 1, 2_000_000], [1, 3, 720, 1280])
_SUMMED = ("flat", "flat", "mostly flat", "mostly flat", "offset", "offset", "uniform", "bytes")
_SUMMED += ("huge", "tiny", "small", "timestamps", "spike", "uneven", "saturated")

_FUNCTIONS = (
    *("x.sigmoid()", "x.sigmoid()", "x.tanh()", "x.erf()", "x.erfc()", "F.gelu(x)", "F.silu(x)"),
    *("F.gelu(x, approximate='tanh')", "F.softplus(x)", "F.softplus(x, 2.5, 8)", "F.mish(x)"),
    *("x.exp()", "x.expm1()", "x.abs().log1p()", "x.exp2()", "F.logsigmoid(x)", "F.elu(x)"),
    *("x.softmax(-1)", "x.softmax(0)", "x.log_softmax(-1)", "x.logsumexp(-1)", "F.selu(x)"),
    *("x.sinh()", "x.cosh()", "x.asinh()", "x.atan()", "x.sin()", "x.cos()", "F.softsign(x)"),
    *("x.abs().log()", "x.abs().log2()", "x.abs().log10()", "x.abs().sqrt()", "x.abs().rsqrt()"),
    *("x.abs() ** 0.3", "x ** -2", "1.5 ** x", "x.reciprocal()", "F.hardswish(x)", "F.glu(x)"),
    *("(x / (1 + x.abs())).atanh()", "(x / (1 + x.abs())).asin()", "torch.logaddexp(x, -x)"),
    *("1 - x.sigmoid()", "(-x).sigmoid()", "1 / (1 + (-x).exp())", "(1 + x.exp()).log()"),
    *("x.exp().log1p()", "x * x.sigmoid()", "F.celu(x, 0.5)", "F.hardsigmoid(x)"),
)
#: Each shows the relative error of a small result.
_MAGNIFIERS = ("x", "x", "x.abs().log()", "x / {0}", "1 / x", "x * 1e12", "(x.abs() + 1e-30).log()")

#: For each kind of input, formulas that hold only if their steps are taken in order.
_ORDERED = {
    "saturated": (
        *("(1 - x + {eps}).log()", "(x + {eps}).log()", "({eps} + (1 - x)).log()"),
        *("(x / (1 - x + {eps}) + {eps}).log()", "1 / (1 - x + {eps})", "(x - 1 - {eps}) * 1e8"),
        *("(1 - x).clamp(min={eps}).log()", "(-x).log1p()", "(1 - x + {eps}).rsqrt()"),
        *("-({y} * (x + {eps}).log() + (1 - {y}) * (1 - x + {eps}).log())", "x.logit(1e-6)"),
        *("(1 - x) * 1e6 + {eps}", "((1 - x) / 3 + {eps}).log()", "torch.xlogy(x, x)"),
        *("F.binary_cross_entropy(x, {y}, reduction='none')", "(1 - x + {small}).log()"),
    ),
    "timestamps": (
        *("(x - 1.7e9) * 1e-3", "(x - 1.7e9) / 3600", "(1.7e9 - x) * 0.37", "x - 1.7e9 + 0.5"),
        *("(x - {epoch}) * {row}", "(x - {epoch}) / {row} + {row}", "(x - {epoch}) + {row}"),
        *("(x - {y}) * 1e-3", "((x - 1.7e9) * 1e-3).sin()", "F.linear(x - 1.7e9, {matrix})"),
        *("F.linear((x - {epoch}) * 1e-3, {matrix}, {row})", "(x - 1.7e9).mean(-1)"),
        *("x.diff() * 0.1", "(x - x[..., :1]) / 7", "(x - 1.7e9).cumsum(-1)", "(x - 1.7e9) ** 2"),
        *("F.conv1d((x - 1.7e9)[:, None], {kernel})", "(x - 1.7e9).relu() * 1e-3", "x.softmax(-1)"),
    ),
    "huge": (
        *("x * 1e-25 * 1e-25 * 1e30", "x / 1e30 / 1e12 * 1e30", "(x * 1e-20) ** 2 * 1e30"),
        *("x * 1e30 * 1e-30", "(x * 1e-12).tanh() * 1e12", "x.clamp(-1e30, 1e30) / 1e5"),
    ),
    "tiny": (
        *("x * 1e25 * 1e25 * 1e-30", "x / 1e-30 / 1e-12", "(x * 1e20) ** 2", "x + 1e-9 - 1e-9"),
        *("x * (1 + 1e-6) - x", "x + 1e-10", "x / (x.abs() + 1e-12)", "x.clamp(min=1e-12).log()"),
        *("F.linear(x * 1e20, {matrix}) * 1e20", "F.normalize(x, dim=-1)", "x.sign() * x.abs()"),
    ),
}
#: These are there to round, so they have to equal eager's to the last bit.
_EXACT = (
    *("x + 12582912.0 - 12582912.0", "(x + 1e4) - 1e4", "x - ((x + 4096.0) - 4096.0)", "x + 1 - 1"),
    *("((x + {y}) - x) - {y}", "(x / 41).floor()", "(x / 0.1).trunc()", "(x / 3).round() * 3"),
    *("(x * 0.1 * 10).floor()", "(x / 255 * 255).ceil()", "(x + 0.5).floor()", "(x / 2).round()"),
    *("(x / {row}).floor()", "(x / 7 >= 1).to(x.dtype)", "x.half().to(x.dtype) - x", "x % 2"),
    *("(x / 6).int().to(x.dtype)", "x.bfloat16().to(x.dtype)", "(x / 5).round().clamp(-8, 7) * 5"),
)


def write(b):
    return b.pick(_summed, _summed, _summed, _summed, _tail, _tail, _tail, _ordered, _ordered)(b)


def _summed(b):
    longest = b.chance(0.02)
    shape = b.pick(*(_LONGEST_SHAPES if longest else _LONG_SHAPES if b.chance(0.2) else _SHAPES))
    kinds = [b.pick(*_SUMMED)] if longest else [b.pick("normal", *_SUMMED), b.pick(*_SUMMED)]
    may_vary = [shape.index(max(shape))]
    b.start(shape, kinds, may_vary, channels_last=b.chance(0.2), most_elements=1 << 23)
    if b.chance(0.15):
        b.attempt(_before)
    b.attempt(lambda b: f"x = {b.pick(*_SUMS)(b)}")
    return b.finish("hard values, sums")


def _before(b):
    rank = len(b.shape) - 2
    if rank < 1 or not is_fixed(b.shape[1]) or b.shape[1] > 32 or b.chance(0.5):
        return f"x = {b.pick('x * x', 'x.abs()', 'x / 255', 'x + 1', 'x.transpose(0, -1)')}"
    return f"x = F.conv{rank}d(x, {b.normal(2, b.shape[1], *[1] * rank)}, {b.normal(2)})"


def _longest_axis(b):
    sizes = [n if is_fixed(n) else n[0] for n in b.shape]
    return b.pick(*[sizes.index(max(sizes))] * 3, b.random.randrange(len(sizes)))


def _axes(b):
    rank = len(b.shape)
    choices = [(_longest_axis(b),), tuple(range(rank)), (_longest_axis(b),)]
    choices += [tuple(range(2, rank)), tuple(range(rank - 1)), (0, *range(2, rank))]
    return b.pick(*filter(None, choices))


def _reduction(b):
    forms = ("x.sum({})", "x.mean({})", "x.mean({})", "x.var({})", "x.std({})", "x.norm(2, {})")
    forms += ("x.norm(1, {})", "(x * x).mean({})", "x.logsumexp({})", "x.var({}, correction=0)")
    axes = _axes(b)
    return b.pick(*forms).format(f"{axes}, keepdim={len(axes) == len(b.shape) or b.chance(0.5)}")


def _norm(b):
    last, eps = b.shape[-b.pick(1, 1, 2) :], b.pick(1e-5, 1e-5, 1e-6, 1e-12)
    last = last if is_fixed(*last) else f"x.shape[-{len(last)}:]"
    axes = f"{_axes(b)}, keepdim=True"
    return b.pick(
        f"F.layer_norm(x, {last}, eps={eps})",
        f"F.rms_norm(x, {last}, eps={eps})",
        f"F.instance_norm(x, eps={eps})",
        f"F.group_norm(x, {b.pick(1, 2, 'x.shape[1]')}, eps={eps})",
        f"F.batch_norm(x, None, None, training=True, eps={eps})",
        f"F.normalize(x, dim={_longest_axis(b)})",
        f"(x - x.mean({axes})) / (x.var({axes}) + {eps}).sqrt()",
        f"x * (x.pow(2).mean({axes}) + {eps}).rsqrt()",
        f"x / x.abs().sum({axes})",
    )


def _along_an_axis(b):
    forms = ("x.cumsum({})", "x.cumsum({})", "x.softmax({})", "x.log_softmax({})")
    return b.pick(*forms).format(_longest_axis(b))


def _pool(b):
    rank = len(b.shape) - 2
    if rank < 1:
        raise Invalid
    window = [max(n // b.pick(1, 1, 2, 5), 1) if is_fixed(n) else 8 for n in b.shape[2:]]
    adaptive = f"F.adaptive_avg_pool{rank}d(x, {b.pick(1, 1, 2)})"
    return b.pick(adaptive, f"F.avg_pool{rank}d(x, {window})")


def _product(b):
    depth, rows = b.shape[-1], math.prod(n if is_fixed(n) else max(n) for n in b.shape[-2:-1])
    if rows <= 80 and len(b.shape) > 1 and b.chance(0.3):
        return b.pick("x @ x.mT", f"F.cosine_similarity(x, {b.alike()}, -1)")
    if not is_fixed(depth) or depth > 200_000:
        raise Invalid
    width = b.pick(1, 3, 16)
    weight = b.pick(torch.randn, torch.rand, torch.ones)(width, depth) / depth
    return f"F.linear(x, {b.weight(weight)})"


def _attention(b):
    """Few queries, and many keys whose values are the input."""
    if len(b.shape) != 2 or not is_fixed(b.shape[1]) or b.shape[1] > 64:
        raise Invalid
    query, key = b.normal(1, 1, 2, b.shape[1]), b.input([1, 1, *b.shape], torch.rand)
    return f"F.scaled_dot_product_attention({query}, {key}, x[None, None])"


_SUMS = (*[_reduction, _norm] * 3, _along_an_axis, _along_an_axis, _pool, _product, _attention)


def _tail(b):
    kinds = [b.pick("normal", "tails"), "tails", b.pick("near zero", "beyond the tails")]
    b.start(b.pick([257], [8, 50], [2, 16, 5, 6]), kinds, [0])
    if b.chance(0.25):  # A layer takes the function into its own kernel.
        b.attempt(_identity_layer)
    argument = b.keep()
    b.attempt(lambda b: f"x = {b.pick(*_FUNCTIONS)}")
    b.attempt(lambda b: f"x = {b.pick(*_MAGNIFIERS).format(argument)}")
    return b.finish("hard values, a tail")


def _identity_layer(b):
    if len(b.shape) == 4:
        return f"x = F.conv2d(x, {b.weight(torch.eye(16)[..., None, None])})"
    if not is_fixed(b.shape[-1]):
        raise Invalid
    return f"x = F.linear(x, {b.weight(torch.eye(b.shape[-1]))})"


def _ordered(b):
    exact, kind = b.chance(0.2), b.pick(*_ORDERED, "saturated", "timestamps")
    kinds = ["wide", b.pick("bytes", "whole")] if exact else [kind, kind]
    width = b.pick(3, 16, 67)
    b.start([b.pick(1, 4, 30), width], kinds, [0])
    operands = {
        "eps": b.pick(1e-8, 1e-8, 1e-7, 1e-12),
        "y": b.input(b.shape),
        "row": b.weight(torch.randint(1, 50, [width]) / b.pick(1, 10)),
        "small": b.weight(torch.full([width], 1e-8)),
        "epoch": b.weight(1.7e9 + 128.0 * torch.randint(9, [width])),
        "matrix": b.normal(width, width),
        "kernel": b.normal(4, 1, 3),
    }
    b.attempt(lambda b: f"x = {b.pick(*(_EXACT if exact else _ORDERED[kind])).format(**operands)}")
    return b.finish("hard values, steps in order", exact=exact)
