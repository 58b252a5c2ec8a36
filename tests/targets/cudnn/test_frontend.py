"""NVIDIA's frontend and cuDNN itself accept every graph that the translation makes.

It needs both libraries but no GPU: `make test-cudnn` installs them.
"""

import importlib.util
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxsplit_backend.targets.cudnn import frontend
from fxsplit_backend.targets.cudnn.device import notes_to_avoid
from fxsplit_backend.targets.cudnn.graph import Dtypes
from tests.targets.cudnn.cases import CASES
from tests.targets.cudnn.interpreter import Interpreted

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("cudnn") is None, reason="nvidia-cudnn-frontend is not installed"
)


def graphs_of(name, dtypes=None):
    (program, *args), target = CASES[name].make(), Interpreted(dtypes)
    options = {"targets": [target], "verify": False, "on_error": "raise"}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        torch.compile(program, backend="fxsplit", options=options)(*args)
    assert target.built
    return target.built


def assert_built(graph, sm_version):
    built = frontend.operation_graph(graph, sm_version=sm_version)
    for tensor in (*graph.inputs, *graph.numbers, graph.output):
        known = built.query_tensor_attributes_of_uid(tensor.uid)
        layout = sorted(zip(known.get_dim(), known.get_stride(), strict=True))  # It transposes K.
        assert layout == sorted(zip(tensor.dim, tensor.stride, strict=True))
        assert known.get_is_pass_by_value() == (tensor.value is not None)
        assert not known.get_is_virtual()


@pytest.mark.parametrize("name", CASES)
def test_cudnn_builds_the_operation_graph_for_ampere_hopper_and_blackwell(name):
    for graph in graphs_of(name):
        for sm_version in (80, 90, 100):
            assert_built(graph, sm_version)


@pytest.mark.parametrize("dtypes", [Dtypes(torch.bfloat16), Dtypes(torch.float32, torch.float16)])
def test_cudnn_takes_other_dtypes(dtypes):
    for graph in graphs_of("mlp", dtypes):
        assert_built(graph, 90)


@pytest.mark.parametrize("name", ["conv", "mlp"])
def test_cudnn_rejects_a_result_of_the_wrong_size(name):
    """So the other tests can fail."""
    graph = graphs_of(name)[0]
    head = graph.operations[0]
    wrong = replace(head.output, dim=(*head.output.dim[:-1], head.output.dim[-1] - 1))
    with pytest.raises(Exception, match="BAD_PARAM"):
        assert_built(replace(graph, operations=(replace(head, output=wrong),)), 90)


def test_the_frontend_knows_every_note_that_a_plan_avoids(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    notes = notes_to_avoid(graphs_of("mlp", Dtypes(torch.float32))[0])
    assert set(notes) == {"DOWN_CONVERT_INPUTS", "NONDETERMINISTIC", "TENSOR_CORE"}
    assert frontend.load().numerical_note.__members__.keys() >= set(notes)
