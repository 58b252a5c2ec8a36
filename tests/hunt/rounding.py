"""Runs eager as another correct implementation might: each operator's result is a little off.

The noise is relative to the result, unless the operator adds up terms that may cancel. So it keeps
a function's tail sharp, and a difference of exact numbers exact.
"""

import math

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

#: The standard deviation of an operator's relative error: 8 of float32's steps at 1.
NOISE = 2.0**-20
TINY = torch.finfo(torch.float32).tiny
#: The contract lets either side overflow beyond this.
_NEARLY_INFINITE = 1e38
#: A sum's error grows as the root of its length. Eager adds in blocks, so it stops growing here.
_LONGEST_RUN = 1024
#: The contract lets values disturb their neighbours in Winograd's method, up to this contrast.
_WINOGRAD_CONTRAST = 16

_EXACT = {
    *("abs", "neg", "relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"),
    *("where", "masked_fill", "clone", "floor", "ceil", "round", "trunc", "sign", "threshold"),
}
#: These round, though torch does not tag them as pointwise in every release.
_ALSO_ROUNDED = {"rsub", "leaky_relu", "_prelu_kernel", "elu", "celu", "softplus", "mish"}
_ALSO_ROUNDED |= {"glu", "log_sigmoid_forward"}
_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "_softmax": (0, 1), "_safe_softmax": (0, 1)}
_RANGES |= dict.fromkeys(("tanh", "erf", "sin", "cos"), (-1, 1))


def _drift(result, terms):
    return result.abs() * (math.sqrt(min(terms, _LONGEST_RUN)) / 8)


def _of_absolutes(op, args, kwargs):
    """The operator on the absolute values of its arguments."""
    args = [a.abs() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]
    return op(*args, **{k: abs(v) if k in ("alpha", "beta") else v for k, v in kwargs.items()})


def _sum(op, args, kwargs, y):
    return _of_absolutes(op, args, kwargs) + _drift(y, args[0].numel() / y.numel())


def _running_sum(op, args, kwargs, y):
    return _of_absolutes(op, args, kwargs) + _drift(y, y.shape[args[1]])


def _product(op, args, kwargs, y):
    return _of_absolutes(op, args, kwargs) + _drift(y, args[-2].shape[-1])


def _convolution(op, args, kwargs, y):
    x, weight, *others = args
    if weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= 128:
        near, far = (functional.max_pool2d(x.abs(), 2 * r + 1, 1, r) for r in (1, 5))
        most = near.amax(1, keepdim=True) * _WINOGRAD_CONTRAST
        x = torch.maximum(x.abs(), torch.minimum(far, most) / 8)
    terms = weight.numel() / y.shape[1]
    return _of_absolutes(op, [x, weight, *others], kwargs) + _drift(y, terms)


def _grouped_product(op, args, kwargs, y):
    return _of_absolutes(op, args, kwargs) + _drift(y, args[0].shape[-1])


def _terms(op, args, kwargs, y):
    return _of_absolutes(op, args, kwargs)


def _add(op, args, kwargs, y):
    return y.abs() + (0 if kwargs.get("alpha", 1) == 1 else abs(args[1] * kwargs["alpha"]))


def _normalized(y, x, mean, rstd, weight, bias):
    """Eager itself computes `x * scale + shift`, in which the mean cancels late."""
    size = (x.abs() + mean.abs()) * rstd / 2 + 1
    size = size if weight is None else size * weight.abs()
    return size + _drift(y, _LONGEST_RUN) / 2 + (0 if bias is None else bias.abs())


def _by_channel(x, *rows):
    return [None if row is None else row.reshape(-1, *[1] * (x.dim() - 2)) for row in rows]


def _layer_norm(op, args, kwargs, y):
    _, mean, rstd = op(*args, **kwargs)
    return _normalized(y, args[0], mean, rstd, *args[2:4])


def _group_norm(op, args, kwargs, y):
    x, (_, mean, rstd) = args[0], op(*args, **kwargs)
    shape = [*x.shape[:2], *[1] * (x.dim() - 2)]
    moments = (m.repeat_interleave(x.shape[1] // m.shape[1], 1).view(shape) for m in (mean, rstd))
    return _normalized(y, x, *moments, *_by_channel(x, *args[1:3]))


def _batch_norm(op, args, kwargs, y):
    x, weight, bias, mean, variance, training, _, eps = args
    mean, rstd = op(*args, **kwargs)[1:] if training else (mean, (variance + eps).rsqrt())
    return _normalized(y, x, *_by_channel(x, mean, rstd, weight, bias))


def _spread(op, args, kwargs, y):
    """A mean that is off by `d` adds the square of `d` to a variance."""
    keep = kwargs.get("keepdim", False)
    off = NOISE * args[0].abs().mean(args[1] if args[1:] else None, keepdim=keep)
    added = off**2 if "var" in op.__name__ else torch.hypot(y, off) - y
    return y + _drift(y, args[0].numel() / y.numel()) + added / NOISE


def _softmax(op, args, kwargs, y):
    """The argument of the exponential is rounded too."""
    return y * (1 - y.clamp(min=TINY).log() / 8) + _drift(y, y.shape[args[1]])


def _log_softmax(op, args, kwargs, y):
    return y.abs() + 1 + _drift(torch.ones(()), y.shape[args[1]])


def _attention(op, args, kwargs, y):
    query, key, value, *others = args
    scale = abs(kwargs.get("scale") or query.shape[-1] ** -0.5)
    scores = (query.abs() * key.abs().amax((1, 2), keepdim=True)).sum(-1, keepdim=True) * scale
    terms = op(query, key, value.abs(), *others, **kwargs)[0]
    return terms * (1 + scores / 8) + _drift(y, key.shape[-2])


def _gelu(op, args, kwargs, y):
    """Eager adds 1 to an erf or a tanh near -1, until that is -1 itself."""
    return torch.where(args[0] > -6.5, args[0].abs() / 2, 0) + y.abs()


def _silu(op, args, kwargs, y):
    """The contract lets its exponential be zero from -87 on, which an argument may round to."""
    return torch.where(args[0] < -86.9, y.abs() / NOISE, y.abs())


def _gate(op, args, kwargs, y):
    """The docs let an LSTM's gate that is nearly shut be off by 1e-7."""
    return y + 1e-7 / NOISE


def _ramp(op, args, kwargs, y):
    """`x / 6 + 0.5` cancels near -3."""
    return y.abs() + ((args[0] + 3).abs() < 1) / 2


def _interpolation(op, args, kwargs, y):
    """The place of a sample is rounded, in proportion to the length of the axis."""
    return args[0].abs().amax(tuple(range(2, y.dim())), keepdim=True) * (1 + max(y.shape[2:]) / 8)


#: For each operator whose error is not relative to its result, what it is relative to.
_MAGNITUDES = {
    **dict.fromkeys(("sum", "mean", "linalg_vector_norm", "prod"), _sum),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _sum),
    **dict.fromkeys(("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), _sum),
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "mv", "dot"), _product),
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("var", "std"), _spread),
    **dict.fromkeys(("_softmax", "_safe_softmax"), _softmax),
    **dict.fromkeys(("hardswish", "hardsigmoid"), _ramp),
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d"), _interpolation),
    "upsample_bicubic2d": _interpolation,
    **dict.fromkeys(("addcmul", "index_add"), _terms),
    "grouped_mm_fallback": _grouped_product,
    "cumsum": _running_sum,
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_log_softmax": _log_softmax,
    "logsumexp": lambda op, args, kwargs, y: y.abs() + 1 + _drift(torch.ones(()), _LONGEST_RUN),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "gelu": _gelu,
    **dict.fromkeys(("silu", "mish"), _silu),
}


def _divisor(name, args):
    is_inverse = name == "pow" and isinstance(args[1], int | float) and args[1] < 0
    found = args[1] if name == "div" else args[0] if name == "reciprocal" or is_inverse else None
    return found if isinstance(found, torch.Tensor) else None


class Rounding(TorchDispatchMode):
    """Enter it once for each run of one call. The first run has no noise, and measures the call."""

    def __init__(self, has_gates=False):
        super().__init__()
        self._magnitudes = _MAGNITUDES | ({"sigmoid": _gate} if has_gates else {})
        self._generator = torch.Generator().manual_seed(0)
        self._steps, self._runs = [], -1

    def __enter__(self):
        self._runs += 1
        self._remaining = iter(self._steps)
        return super().__enter__()

    def noise(self, like):
        return torch.randn(like.shape, generator=self._generator).mul_(NOISE)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        results = op(*args, **kwargs)
        y = results[0] if isinstance(results, tuple) else results
        rounds = name in self._magnitudes or name in _ALSO_ROUNDED or torch.Tag.pointwise in op.tags
        if not rounds or name in _EXACT or y.dtype != torch.float32 or not y.numel():
            return results
        divisor = _divisor(name, args)
        if self._runs == 0:
            magnitude = self._magnitudes.get(name)
            size = magnitude(op, args, kwargs, y) if magnitude else y.abs()
            at_limits = bool(((y.abs() < 2 * TINY) & (y != 0)).any() | _nearly_infinite(y).any())
            signs = None if divisor is None else divisor.sign()
            self._steps.append((size.nan_to_num(0, 0, 0), at_limits, signs))
            return results
        size, at_limits, signs = next(self._remaining)
        y.addcmul_(self.noise(y), size)
        if name == "gelu" and self._runs % 2:  # Its tail may cancel to a zero of either sign.
            y.masked_fill_((args[0] < 0) & (y >= 0), 0.0 if self._runs % 4 == 1 else -0.0)
        if name in _RANGES:
            y.clamp_(*_RANGES[name])
        if at_limits and self._runs % 2:
            y.masked_fill_(y.abs() < 2 * TINY, 0)
            y.copy_(torch.where(_nearly_infinite(y), y * math.inf, y))
        if signs is not None:  # Between two divisors of opposite signs lies every quotient.
            y.masked_fill_(divisor.sign() * signs < 0, math.nan)
        return results


def _nearly_infinite(y):
    return (y.abs() > _NEARLY_INFINITE) & (y.abs() < torch.finfo(torch.float32).max * 0.999)
