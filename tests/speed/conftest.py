import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def mlp():
    layers = [m for _ in range(8) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(*layers).eval()


@pytest.fixture
def run():
    """Compiles afresh and calls once. Returns the result and the report's pieces."""

    def compile_and_call(model, *inputs, mode=None, **options):
        torch.compiler.reset()
        settings = {"mode": mode, "options": options or None, "dynamic": False}
        fast = torch.compile(model, backend="fxsplit", **settings)
        with fxsplit.record() as report:
            result = fast(*inputs)
        return result, [p for graph in report.to_dict()["graphs"] for p in graph["pieces"]]

    return compile_and_call
