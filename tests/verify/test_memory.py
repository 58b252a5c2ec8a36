"""A check needs little memory, and costs only itself if there is none."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from benchmarks.training_memory import peak_of
from fxsplit_backend.targets import Eager
from fxsplit_backend.testing.suite import engine_calls
from fxsplit_backend.verify.rounding import RoundingProbe, Smooth
from fxsplit_backend.verify.side_by_side import side_by_side


def pieces_of(report):
    return [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]


def perceptron(width):
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(width, width), nn.ReLU())))


@pytest.mark.parametrize(("rows", "width"), [(16384, 64), (1024, 1024), (8, 1024)])
@pytest.mark.slow
def test_a_checked_training_step_takes_little_more_memory_than_eagers(rows, width):
    model, x, peaks, gradients = perceptron(width), torch.randn(rows, width), [], []
    held = sum(tensor.nbytes for tensor in (x, *model.parameters()))
    fast = torch.compile(model, backend="fxsplit", options={"targets": ["eager"]})
    with fxsplit.record() as report:
        for function in (model, fast):
            peaks.append(held + peak_of(lambda function=function: function(x).sum().backward()))
            gradients.append([weight.grad for weight in model.parameters()])
            model.zero_grad()
    assert all(piece["notes"]["checks"] for piece in pieces_of(report))
    assert (len(pieces_of(report)) > 2) == (rows == width), "stages only where they save memory"
    assert_close(*gradients)
    assert peaks[1] < 1.3 * peaks[0]


def test_a_probe_of_rounding_makes_no_second_set_of_a_graphs_arguments():
    activations = list(torch.randn(32, 1 << 16))
    module = make_fx(lambda *xs: tuple(x.sum() for x in xs))(*activations)
    runs = side_by_side(module, activations, [Smooth(RoundingProbe(module), 0)])
    found = []
    assert peak_of(lambda: found.extend(runs)) < 8 * activations[0].nbytes
    assert len(found) == 32 and any(want != varied for _, want, (varied,) in found)


class Frugal(Eager):
    """Never makes the huge tensor that the host does."""

    def lower(self, region):
        return lambda x: (x * 2,)


def test_running_out_of_memory_costs_the_check_alone(no_grad):
    def program(x):
        return x.expand(1 << 55, 4).mul(2)[0].clone()

    fast = torch.compile(program, backend="fxsplit", options={"targets": [Frugal()]})
    with (
        pytest.warns(fxsplit.FxsplitWarning, match="no memory") as warned,
        fxsplit.record() as report,
    ):
        for x in torch.randn(5, 4):
            assert_close(fast(x), x * 2)
    assert engine_calls(report) == 5 and len(warned) == 1
    (piece,) = pieces_of(report)
    assert piece["notes"]["checks skipped"] == 3
    assert "checks" not in piece["notes"]


class BrieflyShortOfMemory(Eager):
    def lower(self, region):
        calls = []

        def run(*args):
            calls.append(None)
            if len(calls) == 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return region.module(*args)

        return run


def test_an_engine_that_is_out_of_memory_on_its_first_call_keeps_its_piece(no_grad):
    options = {"targets": [BrieflyShortOfMemory()], "on_error": "raise"}
    fast, x = torch.compile(lambda x: x.sin(), backend="fxsplit", options=options), torch.randn(4)
    with pytest.warns(fxsplit.FxsplitWarning, match="out of memory"), fxsplit.record() as report:
        assert_close([fast(x), fast(x)], [x.sin()] * 2)
    (piece,) = pieces_of(report)
    assert (piece["calls"]["engine"], piece["calls"]["host"]) == (1, 1)
