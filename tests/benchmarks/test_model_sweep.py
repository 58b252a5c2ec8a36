"""The architectures equal eager with `verify` off, and no guard trips on them."""

import pytest

from benchmarks.agreement import TOLERANCE
from benchmarks.architectures import ARCHITECTURES
from benchmarks.model_sweep import ENOUGH, measure

QUICK = {
    ("LlamaForCausalLM", "openvino", False),
    ("ConvNextModel", "onnxruntime", False),
}
RUNS = [
    pytest.param(*run, marks=() if run in QUICK else pytest.mark.slow)
    for name in ARCHITECTURES
    for run in ((name, "openvino", False), (name, "openvino", True), (name, "onnxruntime", False))
]


@pytest.mark.parametrize(("name", "target", "dynamic"), RUNS)
def test_an_architecture_equals_eager_on_the_engine(name, target, dynamic):
    row = measure(name, target, dynamic=dynamic)
    assert row["error"] <= TOLERANCE
    experts_on_host = ARCHITECTURES[name].kind == "mixture of experts"
    assert row["share"] >= (0.25 if experts_on_host else ENOUGH), row["refusals"]
