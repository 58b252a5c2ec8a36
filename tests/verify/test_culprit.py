import inspect
import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OpenVINO

aten = torch.ops.aten
SOFTPLUS, ERF, SINH = aten.softplus.default, aten.erf.default, aten.sinh.default


class Faulty(fxsplit.Target):
    """An engine that goes wrong at `stage` for the nodes that `guilty` picks out of a graph."""

    name = "faulty"

    def __init__(self, stage, guilty, engine=None):
        self.stage, self.guilty, self.engine = stage, guilty, engine
        self.lowerings = 0

    def refusal(self, node):
        return self.engine and self.engine.refusal(node)

    def lower(self, region):
        self.lowerings += 1
        graph = region.module.graph
        for node in self.guilty(graph):
            if self.stage == "lower":
                graph.erase_node(graph.output_node())  # The graph is the engine's to ruin.
                raise RuntimeError("no kernel fits")
            if self.stage == "run":
                return self.crash
            with graph.inserting_after(node):
                skewed = graph.call_function(aten.mul.Tensor, (None, 1.05))
            node.replace_all_uses_with(skewed)
            skewed.update_arg(0, node)
            skewed.meta["val"] = node.meta["val"]
        region.module.recompile()
        return self.engine.lower(region) if self.engine else region.module

    def crash(self, *_):
        raise RuntimeError("the kernel crashed")


def calls_of(*operators):
    return lambda graph: [node for node in graph.nodes if node.target in operators]


def run(model, target, *args, **options):
    """The messages of the warnings, and the last plan, after two calls that equal eager's."""
    fast = torch.compile(model, backend="fxsplit", options={"targets": [target], **options})
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-5)
        with fxsplit.record() as report:
            assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-5)
    (graph,) = report.to_dict()["graphs"]
    assert all(p["calls"]["engine"] == 1 for p in graph["pieces"] if p["target"])
    return [str(w.message) for w in caught if w.category is fxsplit.FxsplitWarning], graph


def on_host(graph):
    return [op for p in graph["pieces"] if not p["target"] for op in sorted(p["ops"])]


def chain(length, special):
    """A function of `length` operators, with `special[i]` as the i-th."""

    def model(x):
        for index in range(length):
            x = special.get(index, torch.sin if index % 2 else torch.asinh)(x)
        return x

    return model


def softplus(x):
    return nn.functional.softplus(x)


SOFTPLUS_LINE = f"test_culprit.py:{inspect.getsourcelines(softplus)[1] + 1}"


@pytest.mark.parametrize("position", [0, 37, 63])
@pytest.mark.parametrize(
    ("stage", "words"),
    [("compare", "differs from PyTorch by"), ("lower", "no kernel fits"), ("run", "crashed")],
)
def test_one_culprit_is_found_in_logarithmically_many_lowerings(stage, words, position):
    target = Faulty(stage, calls_of(SOFTPLUS))
    (message,), graph = run(chain(64, {position: softplus}), target, torch.randn(8))
    assert words in message and f"aten.softplus.default at {SOFTPLUS_LINE}" in message
    assert 'exclude_ops=["aten.softplus"]' in message
    assert on_host(graph) == ["aten.softplus.default"]
    (refusal,) = graph["refusals"]
    assert words in refusal["reason"] and refusal["source"] == SOFTPLUS_LINE
    # The piece, the halvings, the node, the rest, and the two new pieces.
    assert target.lowerings <= 1 + math.log2(64) + 2 + 2


def test_several_culprits_get_one_warning():
    target = Faulty("compare", calls_of(SOFTPLUS, ERF, SINH))
    model = chain(64, {5: softplus, 30: torch.erf, 60: torch.sinh})
    (message,), graph = run(model, target, torch.randn(8))
    assert on_host(graph) == [str(SOFTPLUS), str(ERF), str(SINH)]
    assert all(op in message for op in on_host(graph))
    assert target.lowerings <= 1 + 3 * (math.log2(64) + 2) + 4


def test_a_fault_in_every_layer_costs_one_small_lowering_a_layer():
    target = Faulty("lower", calls_of(SOFTPLUS))
    (_,), graph = run(chain(64, dict.fromkeys(range(3, 64, 8), softplus)), target, torch.randn(8))
    assert on_host(graph) == [str(SOFTPLUS)] * 8
    assert target.lowerings <= 1 + math.log2(64) + 8 + 1 + 9


def test_innocent_calls_of_a_guilty_operator_stay_on_the_engine():
    def model(x):
        for step in range(32):
            x = x + step
        return x

    target = Faulty("compare", lambda g: [n for n in g.nodes if n.args[1:] in ((7,), (20,))])
    (_,), graph = run(model, target, torch.randn(8))
    assert [refusal["node"] for refusal in graph["refusals"]] == ["add_7", "add_20"]


@pytest.mark.parametrize(("stage", "moved"), [("lower", ERF), ("compare", SOFTPLUS)])
@pytest.mark.parametrize("positions", [(10, 11), (31, 32), (0, 63)])
def test_of_nodes_that_fail_only_together_one_moves_and_both_are_named(stage, moved, positions):
    def guilty(graph):
        return calls_of(ERF)(graph) if calls_of(SOFTPLUS)(graph) else []

    target = Faulty(stage, guilty)
    model = chain(64, dict(zip(positions, (softplus, torch.erf), strict=True)))
    (message,), graph = run(model, target, torch.randn(8))
    assert on_host(graph) == [str(moved)]
    assert str(SOFTPLUS) in message and str(ERF) in message and "together with" in message
    assert target.lowerings <= 3 * math.log2(64) + 6


@pytest.mark.parametrize("length", [1, 3, 64])
@pytest.mark.parametrize("verify", [True, False])
def test_an_engine_that_lowers_nothing_gets_one_warning_with_its_message_and_a_line(length, verify):
    target = Faulty("lower", lambda graph: graph.nodes)
    (message,), graph = run(chain(length, {0: softplus}), target, torch.randn(8), verify=verify)
    assert "RuntimeError: no kernel fits" in message and SOFTPLUS_LINE in message
    assert [piece["target"] for piece in graph["pieces"]] == [None]
    assert target.lowerings <= math.log2(64) + 4


def test_a_fault_that_does_not_show_again_blames_no_operator():
    target = Faulty("lower", lambda graph: graph.nodes if target.lowerings == 1 else [])
    (message,), _ = run(chain(8, {}), target, torch.randn(8))
    assert "All of it now runs on the host" in message and "The cause" not in message


@pytest.mark.parametrize("obstacle", [RuntimeError, fxsplit.Declined])
def test_a_part_that_stumbles_over_its_own_cut_misleads_nobody(obstacle):
    class Fussy(Faulty):
        def lower(self, region):
            def decline(*_):
                raise obstacle("cannot end on erf")

            if region.module.graph.output_node().args[0][0].target is not ERF:
                return super().lower(region)
            return decline if obstacle is fxsplit.Declined else decline()

    model = chain(32, {4: softplus, 15: torch.erf})
    (_,), graph = run(model, Fussy("compare", calls_of(SOFTPLUS)), torch.randn(8))
    assert on_host(graph) == [str(SOFTPLUS)]


def test_a_wrong_view_is_found_too():
    def model(x):
        return x.sin().t().cos()

    (message,), graph = run(model, Faulty("compare", calls_of(aten.t.default)), torch.randn(3, 4))
    assert on_host(graph) == ["aten.t.default"] and "aten.t.default" in message


def test_on_error_raise_names_the_culprit_and_keeps_the_engines_error():
    with pytest.raises(fxsplit.FxsplitError, match=f"no kernel fits.*{SOFTPLUS_LINE}") as raised:
        target = Faulty("lower", calls_of(SOFTPLUS))
        run(chain(8, {3: softplus}), target, torch.randn(8), on_error="raise")
    assert str(raised.value.__cause__) == "no kernel fits"


def test_the_search_mutates_once_and_draws_nothing():
    class Noisy(Faulty):
        def lower(self, region):
            torch.rand(3)
            return super().lower(region)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x):
            x.add_(1)
            return softplus(self.norm(x) + torch.rand_like(x)).sin()

    outcomes = []
    options = {"targets": [Noisy("compare", calls_of(SOFTPLUS))]}
    with torch.no_grad(), pytest.warns(fxsplit.FxsplitWarning, match="softplus"):
        for wrap in (lambda m: m, lambda m: torch.compile(m, backend="fxsplit", options=options)):
            torch.manual_seed(0)
            model, x = Model(), torch.randn(5, 4)
            fast = wrap(model)
            outcomes.append((fast(x), fast(x), x, model.state_dict(), torch.get_rng_state()))
    assert_close(*outcomes)


def test_an_engine_that_writes_to_its_input_does_no_harm():
    class Scribbles(Faulty):
        def lower(self, region):
            for node in calls_of(ERF)(region.module.graph):
                node.target = aten.erf_.default
            return super().lower(region)

    x = torch.randn(8)
    before = x.clone()
    (message,), graph = run(chain(4, {0: torch.erf}), Scribbles("", calls_of()), x)
    assert "wrote to one of its inputs" in message and on_host(graph) == [str(ERF)]
    assert torch.equal(x, before)


def test_a_culprit_in_a_backward_graph_is_found():
    options = {"targets": [Faulty("compare", calls_of(aten.tanh_backward.default))]}
    model, x = chain(6, {2: torch.tanh}), torch.randn(8, requires_grad=True)
    with pytest.warns(fxsplit.FxsplitWarning, match=r"tanh_backward.default at test_culprit"):
        got = torch.autograd.grad(torch.compile(model, backend="fxsplit", options=options)(x)[0], x)
    assert_close(got, torch.autograd.grad(model(x)[0], x))


def test_the_search_works_on_openvino_with_frozen_weights_and_symbolic_sizes():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = nn.LayerNorm(8), nn.Linear(8, 8)

        def forward(self, x):
            y = self.layer(self.norm(x)).view(x.shape[0] * 2, 4)
            return x + nn.functional.gelu(y).view(x.shape)

    x = torch.randn(5, 8)
    torch._dynamo.mark_dynamic(x, 0)
    target = Faulty("compare", calls_of(aten.gelu.default), OpenVINO())
    (message,), graph = run(nn.Sequential(Block(), Block(), Block()), target, x)
    assert [r["op"] for r in graph["refusals"]] == ["aten.gelu.default"] * 3
    assert "These 3 nodes now run on the host" in message
