"""Under plain `torch.compile`, a second run has Dynamo trace, and does nothing after that."""

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import _torch
from fxsplit_backend.storage import reuse
from fxsplit_backend.targets import ir_target
from tests.serving.test_generate import decoder
from tests.spies import perceptron, served

ALL = {"aot", "translate"}
pytestmark = pytest.mark.usefixtures("no_grad", "waiting")


@pytest.fixture
def run(monkeypatch):
    """Calls a newly compiled function with each of `calls`, and gives the work that it took."""
    done, aot, translate = set(), _torch.through_aot_autograd, ir_target.translate
    monkeypatch.setattr(_torch, "through_aot_autograd", lambda *a: done.add("aot") or aot(*a))
    monkeypatch.setattr(ir_target, "translate", lambda m: done.add("translate") or translate(m))

    def run(function, *calls, fast=None, **settings):
        torch.compiler.reset()
        monkeypatch.setattr(reuse, "_taken", set())
        done.clear()
        fast = fast or torch.compile(function, backend="fxsplit", **settings)
        with fxsplit.record() as report:
            for args in calls:
                mine, eagers = ([arg.clone() for arg in args] for _ in range(2))
                got, want = (fast(*mine), mine), (function(*eagers), eagers)
                torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        on_engine, on_host = served(report)
        assert on_engine and not on_host
        return set(done)

    return run


def rows(*counts):
    return [(torch.randn(count, 8),) for count in counts]


def test_fixed_and_symbolic_graphs_are_kept(run):
    model = perceptron()
    assert run(model, *rows(3, 5)) == ALL
    assert run(model, *rows(3, 7, 9)) == set()
    assert run(perceptron(), *rows(3)) == {"translate"}


def test_another_constant_layout_or_option_is_a_miss(run):
    def scaled(by):
        return lambda x: (x @ x.T).tanh() * by

    assert (run(scaled(2), *rows(3)), run(scaled(2), *rows(3))) == (ALL, set())
    assert run(scaled(3), *rows(3)) == run(scaled(2.0), *rows(3)) == ALL
    assert run(scaled(2), (torch.randn(8, 3).T,)) == ALL
    assert run(scaled(2), *rows(3), options={"exclude_ops": ["aten.tanh"]}) == ALL


def test_a_float_that_is_an_argument_of_the_graph_may_change(run):
    def scaled(by):
        return lambda x: (x @ x.T).tanh() * by

    assert run(scaled(2.5), *rows(3), dynamic=True) == ALL
    assert run(scaled(3.5), *rows(4), dynamic=True) == set()


def test_a_write_to_an_input_is_kept_and_arguments_that_share_memory_get_a_graph(run):
    def function(x, y):
        x.add_((y @ y.T).tanh().sum())
        return x * y

    def overlapping(call):
        return lambda x: call(x[:3], x[1:])

    apart = torch.randn(3, 8), torch.randn(3, 8)
    assert (run(function, apart), run(function, apart)) == (ALL, set())
    for _ in range(2):
        fast = overlapping(torch.compile(function, backend="fxsplit"))
        assert "aot" in run(overlapping(function), *rows(4), fast=fast)


def test_the_guards_that_come_after_dynamos_graph_are_kept(run, monkeypatch):
    def asking(graph, inputs, compiler, decompositions):
        """Bakes a test of the size into the ATen graph, as a decomposition may."""
        [size] = (node.meta["example_value"] for node in graph.graph.nodes if node.name[0] == "s")
        asked.append(bool(size % 2 == 0))
        return usual(graph, inputs, compiler, decompositions)

    asked, usual, model = [], _torch.through_aot_autograd, perceptron()
    monkeypatch.setattr(_torch, "through_aot_autograd", asking)
    run(model, *rows(4), dynamic=True)
    run(model, *rows(6, 10, 5), dynamic=True)
    run(model, *rows(7, 12), dynamic=True)
    assert asked == [True, False]


def test_a_symbolic_size_stays_symbolic_past_a_graph_break(run):
    layer = nn.Linear(8, 8)

    def function(x):
        y = layer(x)
        torch._dynamo.graph_break()
        return layer(y)

    def marked(x):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return fast(x)

    for wanted in (ALL, set()):
        fast, counts = torch.compile(function, backend="fxsplit"), torch._dynamo.utils.counters
        before = counts["stats"]["unique_graphs"]
        assert run(function, *rows(3, 5, 7), fast=marked) == wanted
        assert counts["stats"]["unique_graphs"] == before + 2


@pytest.mark.slow
def test_a_chat_is_kept_and_its_cache_needs_no_further_graph(run):
    def talker(model):
        return lambda ids: model.generate(ids, max_new_tokens=8, do_sample=False)

    for wanted in (ALL, set()):
        fast = decoder()
        fast.forward = torch.compile(fast.forward, backend="fxsplit")
        assert run(talker(decoder()), (torch.arange(1, 10)[None],), fast=talker(fast)) == wanted


def test_a_function_that_dynamo_does_not_look_into_is_not_kept(run):
    def using(inner):
        torch.compiler.allow_in_graph(inner)
        return lambda x: inner(x @ x.T)

    assert run(using(lambda x: x.sin()), *rows(3)) == run(using(lambda x: x.cos()), *rows(3)) == ALL
