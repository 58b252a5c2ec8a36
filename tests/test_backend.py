"""What both ways into the backend have in common."""

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.runtime.graph import CompiledGraph
from tests.spies import assert_equals_eager, compiled, perceptron, pieces, served


@pytest.mark.parametrize("entry", ["compile", "accelerate"])
def test_a_plan_that_is_all_on_the_host_runs_dynamos_own_graph(entry, no_grad, monkeypatch):
    model, plain, options = perceptron(), perceptron(), {"min_acc_module_size": 99}
    plain.load_state_dict(model.state_dict())
    fast = compiled(model, **options) if entry == "compile" else fxsplit.accelerate(model, options)
    with fxsplit.record() as report:
        assert_equals_eager(fast, plain, torch.randn(2, 8))
    assert [piece["calls"]["host"] for piece in pieces(report)] == [1]
    monkeypatch.delattr(CompiledGraph, "__call__")
    assert_equals_eager(fast, plain, torch.randn(2, 8))


def test_a_view_of_an_input_keeps_its_gradient_beside_an_inference_graph():
    x, y = torch.randn(2, 8, requires_grad=True), torch.randn(2, 8)
    with fxsplit.record() as report:
        view, result = compiled(lambda x, y: (x[0], y.tanh()))(x, y)
    view.sum().backward()
    torch.testing.assert_close((x.grad[0], result), (torch.ones(8), y.tanh()))
    assert served(report) == (1, 0)


def test_a_size_that_the_user_marks_stays_symbolic_after_a_graph_break(no_grad):
    def function(x):
        y = nn.functional.softplus(x)
        torch._dynamo.graph_break()
        return y.tanh()

    fast = compiled(function)
    torch._dynamo.mark_dynamic(x := torch.randn(2, 8), 0)
    with fxsplit.record() as report:
        for each in (x, torch.randn(3, 8)):
            assert_equals_eager(fast, function, each)
    assert len(pieces(report)) == 2 and served(report) == (4, 0)
