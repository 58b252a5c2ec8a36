import pytest
import torch

import fxsplit_backend as fxsplit


class OnEngine:
    """A function compiled with no check and no fallback. A declined call warns, and so fails."""

    def __init__(self, target, function, **settings):
        options = {"targets": [target], "verify": False, "on_error": "raise"}
        self._function = function
        self._compiled = torch.compile(
            function, backend="fxsplit", options=options, fullgraph=True, **settings
        )

    def _call(self, *args):
        with torch.no_grad(), fxsplit.record() as report:
            got = self._compiled(*args)
        (graph,) = report.to_dict()["graphs"]
        self.reasons = [r["reason"] for r in graph["refusals"] if r["rule"] == "target"]
        self.engine_calls = sum(piece["calls"]["engine"] for piece in graph["pieces"])
        return got

    def result(self, *args):
        got = self._call(*args)
        assert self.engine_calls and not self.reasons, self.reasons
        return got

    def equals_eager(self, *args, rtol=1e-4, atol=1e-6):
        got = self._call(*args)
        with torch.no_grad():
            want = self._function(*args)
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)

    def serves(self, *args, **tolerances):
        self.equals_eager(*args, **tolerances)
        assert self.engine_calls and not self.reasons, self.reasons


@pytest.fixture(params=["openvino", "onnxruntime"])
def target(request):
    return request.param


@pytest.fixture
def on_engine(target):
    return lambda function, **settings: OnEngine(target, function, **settings)
