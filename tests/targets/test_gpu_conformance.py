"""The conformance suite on a GPU."""

import pytest
import torch

from fxsplit_backend.testing import Conformance

if not torch.cuda.is_available():
    pytest.skip("it needs a GPU", allow_module_level=True)


class TestInductor(Conformance):
    target, device = "inductor", "cuda"


class TestCudaGraphs(Conformance):
    target, device = "cudagraphs", "cuda"


class TestCuDNN(Conformance):
    target, device = "cudnn", "cuda"
