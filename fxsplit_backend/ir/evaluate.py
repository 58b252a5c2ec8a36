"""Runs a program in PyTorch, so that its inner values can be looked at and differentiated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxsplit_backend._torch.recurrent import RECURRENT
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.value import BOOL, FLOAT, INT, Value

#: Is shown each value as it is computed, and returns the tensor to go on with.
Watch = Callable[[Value, Tensor], Tensor]

_DTYPES = {BOOL: torch.bool, INT: torch.int64, FLOAT: torch.float32}


def evaluate(program: Program, args: Sequence[Any], watch: Watch) -> list[Tensor]:
    """The results, with their axes in the engine's order."""
    values = program.values()
    last_user = {source: value for value in values for source in value.inputs}
    results = set(program.results)
    known: dict[Value, Tensor] = {}
    for value in values:
        if value.op == "input":
            port = program.arguments[value.attrs["position"]]
            assert port is not None
            tensor = torch.as_tensor(args[value.attrs["position"]]).detach().permute(port.order)
            tensor = tensor.to(_DTYPES[value.kind], copy=True)
        else:
            tensor = compute(value, known)
        known[value] = watch(value, tensor)
        for source in value.inputs:
            if last_user[source] is value and source not in results:
                known.pop(source, None)
    return [known[value] for value in program.results]


def compute(value: Value, known: dict[Value, Tensor] | None = None) -> Tensor:
    """From constants and the `known` values, to which it adds all that it computes."""
    known = {} if known is None else known
    if value not in known:
        known[value] = _OPERATIONS[value.op](value, *(compute(x, known) for x in value.inputs))
    return known[value]


def _constant(value: Value) -> Tensor:
    """On the array's own memory, which may be a model's, and is never written."""
    array = value.attrs["array"]
    tensor = torch.from_numpy(array) if array.flags.writeable else torch.tensor(array)
    return tensor.view(value.attrs["stored"]).float() if "stored" in value.attrs else tensor


def _quantize(value: Value, x: Tensor, factor: Any = None, shift: Any = 0) -> Tensor:
    """Gradients pass as if nothing were rounded."""
    x = x if factor is None else x * factor + shift
    step, zero = value.attrs["step"], value.attrs["zero"]
    rounded = (x.detach() / step).round_().clamp_(-zero, 255 - zero).mul_(step)
    return x + (rounded - x.detach()) if x.requires_grad else rounded


def _dequantize(value: Value, codes: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    blocks = codes.unflatten(0, (len(scale), -1))
    blocks = blocks if zero is None else blocks - zero[:, None]
    return (blocks * scale[:, None]).flatten(0, 1)


def rounded_by_groups(x: Tensor, size: int) -> Tensor:
    groups = x.unflatten(-1, (-1, size))
    step = (groups.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
    return ((groups / step).round() * step).flatten(-2)


def _matmul(value: Value, a: Tensor, b: Tensor) -> Tensor:
    return (rounded_by_groups(a, value.attrs["group"]) if "group" in value.attrs else a) @ b


def _reshape(value: Value, x: Tensor, pattern: Tensor) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(pattern.tolist())])


def _slice(value: Value, x: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    axis = value.attrs["axis"]
    kept = range(x.shape[axis])[int(start) : int(stop) : value.attrs["step"]]
    return x.index_select(axis, torch.tensor(kept, dtype=torch.int64))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: Any = 0) -> Tensor:
    widths = [width for side in zip(before[::-1], after[::-1], strict=True) for width in side]
    return functional.pad(x, widths, value=fill) if any(widths) else x


def _take(value: Value, x: Tensor, index: Tensor) -> Tensor:
    return x[(slice(None),) * value.attrs["axis"] + (index[None],)].squeeze(value.attrs["axis"])


def _scatter(value: Value, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    axis, how = value.attrs["axis"], value.attrs["how"]
    if how == "none":
        return x.scatter(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, "amax" if how == "max" else how)


def _prod(value: Value, x: Tensor) -> Tensor:
    for axis in reversed(value.attrs["axes"]):
        x = x.prod(axis, value.attrs["keep"])
    return x


def _largest(value: Value, x: Tensor) -> Tensor:
    axis = value.attrs["axis"]
    count: Any = len(x) if "distinct" in value.attrs else value.shape[axis]
    return x.argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, count)


def _convolution(value: Value, x: Tensor, weight: Tensor) -> Tensor:
    attrs, none = value.attrs, [0] * (x.dim() - 2)
    padding = attrs["padding"]
    if attrs.get("after", padding) != padding:
        x, padding = _padded(x, padding, attrs["after"]), none
    window = attrs["stride"], padding, attrs["dilation"], "extra" in attrs, attrs.get("extra", none)
    return torch.convolution(x, weight, None, *window, attrs["groups"])


def _max_pool(value: Value, x: Tensor) -> Tensor:
    attrs = value.attrs
    x = _padded(x, attrs["padding"], attrs["after"], -torch.inf)
    pool = getattr(functional, f"max_pool{x.dim() - 2}d")
    result: Tensor = pool(x, attrs["kernel"], attrs["stride"], 0, attrs["dilation"])
    return result


def _avg_pool(value: Value, x: Tensor) -> Tensor:
    attrs = value.attrs

    def mean(image: Tensor) -> Any:
        pool = getattr(functional, f"avg_pool{x.dim() - 2}d")
        image = _padded(image, attrs["padding"], attrs["after"])
        return pool(image, attrs["kernel"], attrs["stride"])

    result: Tensor = mean(x) if attrs["count_padding"] else mean(x) / mean(torch.ones_like(x))
    return result


def _norm(norm: Callable[..., Tensor], value: Value, x: Tensor, *affine: Tensor) -> Tensor:
    return norm(x, x.shape[value.attrs["axes"][0] :], *affine, eps=value.attrs["eps"])


def _attention(value: Value, q: Tensor, k: Tensor, v: Tensor, scale: Tensor, *mask: Tensor) -> Any:
    added = mask[0] if mask else None
    return functional.scaled_dot_product_attention(q, k, v, added, scale=float(scale))


def _recurrent(value: Value, x: Tensor, *others: Tensor) -> Tensor:
    cell, flipped = value.attrs["cell"], [0] * value.attrs["reverse"]
    weights, states = others[:4], others[4:] if cell == "lstm" else others[4]
    layer = RECURRENT[cell]
    output, _, *last = layer(x.flip(flipped), states, weights, True, 1, 0, False, False, False)
    return torch.cat([output.flip(flipped), *last[: value.attrs["last"]]])


def _reduce(reduce: Callable[..., Tensor], value: Value, x: Tensor) -> Tensor:
    return reduce(x, value.attrs["axes"], value.attrs["keep"])


def _plain(function: Callable[..., Tensor], value: Value, *inputs: Tensor) -> Tensor:
    return function(*inputs)


def _along(function: Callable[..., Tensor], value: Value, x: Tensor, *others: Tensor) -> Tensor:
    return function(x, value.attrs["axis"], *others)


_SAME_NAME = """add sub mul div pow abs sqrt exp log sin cos tan asin acos atan sinh cosh tanh erf
    floor ceil round sigmoid relu maximum minimum eq lt le isnan where"""
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{f"bit_{name}": getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "hardswish": functional.hardswish,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "range": lambda size: torch.arange(int(size)),
    "expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "pad": lambda x, before, after, fill: _padded(x, before.tolist(), after.tolist(), fill.item()),
}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(_plain, function) for name, function in _PLAIN.items()},
    **{
        name: functools.partial(_reduce, getattr(torch, name))
        for name in ("sum", "mean", "amax", "amin")
    },
    **{
        name: functools.partial(_along, getattr(torch, name))
        for name in ("softmax", "log_softmax", "cumsum", "gather")
    },
    "constant": _constant,
    **dict.fromkeys(("within", "only_if"), lambda v, x, *_: x),
    "cast": lambda v, x: x.to(_DTYPES[v.kind]),
    "clamp": lambda v, x: x.clamp(v.attrs["low"], v.attrs["high"]),
    "leaky_relu": lambda v, x: functional.leaky_relu(x, v.attrs["slope"]),
    "silu": lambda v, x: x * torch.sigmoid(x * v.attrs.get("slope", 1)),
    "dim": lambda v, x: torch.tensor(x.shape[v.attrs["axis"]]),
    "permute": lambda v, x: x.permute(v.attrs["order"]),
    "concat": lambda v, *parts: torch.cat(parts, v.attrs["axis"]),
    "quantize": _quantize,
    "dequantize": _dequantize,
    "matmul": _matmul,
    "reshape": _reshape,
    "slice": _slice,
    "take": _take,
    "scatter": _scatter,
    "prod": _prod,
    "largest": _largest,
    "conv": _convolution,
    "conv_transpose": _convolution,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "normalize": functools.partial(_norm, functional.layer_norm),
    "rms_norm": functools.partial(_norm, functional.rms_norm),
    "attention": _attention,
    "recurrent": _recurrent,
}
