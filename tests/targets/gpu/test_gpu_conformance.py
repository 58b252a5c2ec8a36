"""The conformance suite on a GPU."""

import pytest
import torch

from fxsplit_backend.testing import Conformance

if not torch.cuda.is_available():
    pytest.skip("it needs a GPU", allow_module_level=True)


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    """By default eager's convolutions round to TF32, which is past the suite's tolerance."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class TestInductor(Conformance):
    target, device = "inductor", "cuda"


class TestCudaGraphs(Conformance):
    target, device = "cudagraphs", "cuda"


class TestCuDNN(Conformance):
    target, device = "cudnn", "cuda"
