"""Runs a small graph in PyTorch and on an engine. Exits with status 1 if the engine is at fault.

The inputs are in the .pt file of the same name.
"""

import importlib
import math  # noqa: F401
import operator  # noqa: F401
import sys
from math import inf, nan  # noqa: F401
from pathlib import Path
from types import SimpleNamespace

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


def error(got, want):
    """The largest difference, relative to the element plus the result's root mean square."""
    got, want = torch.as_tensor(got), torch.as_tensor(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return inf
    differs = (got != want) & ~(got.isnan() & want.isnan())
    if not differs.any():
        return 0.0
    if not (want.is_floating_point() or want.is_complex()):
        return inf
    size = want.abs().double()
    scale = float(size.where(size < 1e30, 0).square().mean().sqrt()) or 1.0
    return float(((got - want).abs() / (size + scale))[differs].nan_to_num(inf, inf).max())


if __name__ == "__main__":
    print(f"Reported: {FINDING}\nWith: {VERSIONS}")
    with torch.no_grad():
        before = {name: x.clone() for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        torch.manual_seed(0)
        expected = graph(**inputs)
        torch.manual_seed(0)
        actual = engine_results()
    faults = [f"The engine wrote to {name}." for name, x in before.items() if error(inputs[name], x)]
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if index not in [] and error(got, want) > TOLERANCE:
            faults.append(
                f"Result {index} differs from PyTorch by {error(got, want):.1e}.\n"
                f"PyTorch: {want}\nEngine:  {got}"
            )
    print("\n".join(faults) or "The engine agrees with PyTorch.")
    sys.exit(1 if faults else 0)
