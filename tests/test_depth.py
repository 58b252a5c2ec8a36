"""No line of the package runs more often than in proportion to a model's depth."""

import copy

import pytest
import torch

import fxsplit_backend as fxsplit
from benchmarks.deep_models import KINDS, build
from benchmarks.depth import DEPTHS, GOAL
from fxsplit_backend.backend import backend
from fxsplit_backend.placement import Device, place
from tests.visits import Visits

_QUICK = "bare-attention", "openvino"


def assert_is_linear(count):
    """`count` takes a depth, and the visits to count in."""
    few = Visits(most=10**7)
    count(DEPTHS[0], few)
    many = Visits(most=GOAL * few.total)
    count(DEPTHS[1], many)
    assert not many.outgrowing(few)


def compiling(kind, options, *, dynamic=False):
    """From Dynamo's graph, through the first call and its check, to the report."""

    @torch.no_grad()
    def count(depth, visits):
        def counted_backend(graph, inputs):
            with visits:
                compiled = backend(graph, inputs, options=options)

            def run(*args):
                with visits:
                    return compiled(*args)

            return run

        model, args = build(kind, depth)
        want = model(*copy.deepcopy(args))
        torch.compiler.reset()
        fast = torch.compile(model, backend=counted_backend, dynamic=dynamic, fullgraph=True)
        with fxsplit.record() as report:
            torch.testing.assert_close(fast(*args), want, rtol=1e-3, atol=1e-3)
        with visits:
            (graph,) = report.to_dict()["graphs"]
            str(report)
        served = [piece["calls"]["engine"] for piece in graph["pieces"] if piece["target"]]
        assert served and all(served)

    return count


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        pytest.param(*run, marks=() if run == _QUICK else pytest.mark.slow)
        for kind in KINDS
        for run in ((kind, "openvino"), (kind, "onnxruntime"))
    ],
)
def test_compiling(kind, target):
    assert_is_linear(compiling(kind, {"targets": [target]}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kv-cache", "host-cuts"])
def test_compiling_for_all_shapes(kind):
    assert_is_linear(compiling(kind, {"targets": ["openvino"]}, dynamic=True))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "host-cuts"])
def test_splitting(kind):
    def count(depth, visits):
        model, args = build(kind, depth)
        program = torch.export.export(model, args)
        with visits, torch.no_grad():
            result = fxsplit.split(program, args, {"exclude_ops": ["aten.tanh", "aten.erf"]})
        torch.testing.assert_close(result.split_module(*args), model(*args))

    assert_is_linear(count)


@pytest.mark.slow
def test_placing():
    def count(depth, visits):
        model, args = build("attention", depth)
        devices = [Device(f"cpu{i}", depth * 40_000 + 60_000) for i in range(2)]
        with visits:
            assert len(place(model, args, devices=devices).partitions) == 2

    assert_is_linear(count)
