"""Runs a small graph in PyTorch and on an engine. Exits with status 1 if the engine is at fault.

The inputs are in the .pt file of the same name.
"""

import importlib
import math
import operator  # noqa: F401
import sys
from math import inf, nan  # noqa: F401
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import device  # noqa: F401

FINDING = 'aten.tanh.default on openvino differs from PyTorch by 2.5e+00 (allowed 1e-04)'
VERSIONS = 'torch 2.13.0+cpu; OpenVINO 2026.5.1; devices: CPU'
TOLERANCE = 0.0001

data = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
assert data["format"] == 1
inputs = data["inputs"]
self = SimpleNamespace(**data["constants"])


def graph(addmm):
    tanh = torch.ops.aten.tanh.default(addmm)
    return (tanh,)


def recorded_results():
    print("The engine cannot be loaded here, so this is what it did when the fault was found.")
    if data["engine_results"] is None:
        sys.exit(FINDING)
    return data["engine_results"]


def engine_results():
    try:
        from fxsplit_backend import Region

        home = importlib.import_module('fxsplit_backend.targets.openvino')
        target = home.OpenVINO(**{'device': 'CPU', 'config': {}, 'share_weights': True})
    except ImportError:
        return recorded_results()
    from torch.fx.experimental.proxy_tensor import make_fx

    weights = {name: inputs[name] for name in []}  # Constants to the engine.
    given = {name: value for name, value in inputs.items() if name not in weights}

    def with_weights(*args):
        return graph(**weights, **dict(zip(given, args)))

    args = tuple(given.values())
    trace = make_fx(with_weights, tracing_mode='fake', _allow_non_fake_inputs=True)
    return target.lower(Region(trace(*args), args))(*args)


def relative_error(got: Any, want: Any) -> float:
    """The largest |got - want| / (|want| + the root mean square of want).

    Where `want` is all zeros it is the largest difference.
    For integers and booleans it is the share of elements that differ. A different shape, dtype, or
    pattern of NaNs and infinities is an infinite error.
    """
    if not isinstance(want, torch.Tensor):
        return 0.0 if not isinstance(got, torch.Tensor) and same_number(got, want) else math.inf
    if not isinstance(got, torch.Tensor) or signature(got) != signature(want):
        return math.inf
    if want.numel() == 0 or want.is_meta:
        return 0.0
    got, want = (t.detach().to_dense().resolve_conj() for t in (got, want))
    if want.is_complex():
        got, want = torch.view_as_real(got), torch.view_as_real(want)
    # In parts, so that the temporaries are small whatever the result's size.
    order = sorted(range(want.dim()), key=want.stride, reverse=True)
    flat = (t.permute(order).reshape(-1).split(1 << (18 if t.is_cpu else 22)) for t in (got, want))
    parts = list(zip(*flat, strict=True))
    if not want.is_floating_point():
        return sum(int((mine != theirs).sum()) for mine, theirs in parts) / want.numel()
    wide = torch.float32 if want.element_size() < 4 else want.dtype
    mask = 1e30  # Values this large are masks, and say nothing about the scale of the others.
    norm, has_masks = 0.0, False
    for _, theirs in parts:
        size = theirs.to(wide).abs()
        if not (peak := float(size.max())) < mask:
            has_masks, peak = True, float(size.masked_fill_(~(size < mask), 0).max())
        peak = max(peak, torch.finfo(wide).tiny)  # Divided by it, no square overflows.
        norm = math.hypot(norm, peak * float(torch.linalg.vector_norm(size.div_(peak))))
    scale = max(norm / want.numel() ** 0.5, torch.finfo(wide).tiny) if norm else 1.0
    worst = 0.0
    for mine, theirs in ((a.to(wide), b.to(wide)) for a, b in parts):
        errors = (mine - theirs).abs_().div_(theirs.abs().add_(scale))
        if has_masks:
            errors.masked_fill_((mine == theirs) | (mine.isnan() & theirs.isnan()), 0)
        error = float(errors.max())
        worst = math.inf if math.isnan(error) else max(worst, error)
    return worst


def same_number(got: Any, want: Any) -> bool:
    if not isinstance(got, int | float | complex | None):
        return False
    if isinstance(got, float) and isinstance(want, float) and math.isclose(got, want, rel_tol=1e-4):
        return True
    return bool(got == want or (got != got and want != want))


def signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def is_wrong(got, want):
    is_exact = torch.is_tensor(want) and not (want.is_floating_point() or want.is_complex())
    return relative_error(got, want) > (0 if is_exact else TOLERANCE)


if __name__ == "__main__":
    print(f"Reported: {FINDING}\nWith: {VERSIONS}")
    with torch.no_grad():
        before = {name: x.clone() for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        torch.manual_seed(0)
        expected = graph(**inputs)
        torch.manual_seed(0)
        actual = engine_results()
    written = [name for name, x in before.items() if relative_error(inputs[name], x)]
    faults = [f"The engine wrote to {name}." for name in written]
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if index not in [] and is_wrong(got, want):
            faults.append(
                f"Result {index} differs from PyTorch by {relative_error(got, want):.1e}.\n"
                f"PyTorch: {want}\nEngine:  {got}"
            )
    print("\n".join(faults) or "The engine agrees with PyTorch.")
    sys.exit(1 if faults else 0)
