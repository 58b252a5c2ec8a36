import copy
import gc
import random
import types
import weakref

import numpy
import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import isolated_compile
from tests.report.samples import Picky, Stack, pieces_of, report_of

EAGER = {"targets": ["eager"]}


class Restless(nn.Module):
    """Changes all that it can, on both sides of a graph break and outside any graph."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 8, max_norm=0.1)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("total", torch.zeros(()))
        self.plain = torch.zeros(2)
        self.calls, self.history = 0, []

    @torch.compiler.disable
    def in_eager(self, x):
        self.plain.add_(random.random() + numpy.random.rand())
        self.table.weight.data = self.table.weight.data * 2
        x.unsqueeze_(0)

    def forward(self, x, cache):
        x.add_(1)
        y = self.norm(x + self.table(torch.arange(4))) + torch.rand(8)
        self.in_eager(x)
        self.total = self.total + y.sum()
        self.calls += 1
        self.history.append(y)
        cache.keys = torch.cat([cache.keys, y])
        return y


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), str(numpy.random.get_state())


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_state_inputs_and_randomness_are_as_they_were(grad_mode):
    model, x = Restless(), torch.randn(4, 8)
    cache = types.SimpleNamespace(keys=torch.zeros(0, 8))
    state, x_before, randomness = copy.deepcopy(model.state_dict()), x.clone(), random_states()
    with grad_mode():
        report = fxsplit.preview(model, (x,), {"cache": cache}, EAGER)
    assert len(report.to_dict()["graphs"]) == 2, str(report)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(x, x_before, rtol=0, atol=0)
    assert (model.calls, model.history, model.plain.tolist()) == (0, [], [0, 0])
    assert cache.keys.shape == (0, 8)
    assert random_states() == randomness


def test_state_is_restored_when_the_model_raises():
    def failing(x):
        x.add_(1)
        torch._dynamo.graph_break()
        raise KeyError("the model's own")

    x = torch.zeros(2)
    with pytest.raises(KeyError, match="the model's own"):
        fxsplit.preview(failing, (x,), options=EAGER)
    assert x.tolist() == [0, 0]


def test_a_training_step_shows_its_backward_graph_and_teaches_nothing():
    model = Stack(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    state = copy.deepcopy(model.state_dict())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    report = fxsplit.preview(step, (torch.randn(4, 8),), options=EAGER)
    assert {"forward", "backward"} <= {graph["kind"] for graph in report.to_dict()["graphs"]}
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert not optimizer.state


HIDDEN = types.SimpleNamespace(count=torch.zeros(()))


def test_a_tensor_that_only_the_graph_reaches_is_restored():
    fxsplit.preview(lambda x: x + HIDDEN.count.add_(1), torch.ones(2), options=EAGER)
    assert HIDDEN.count == 0


def test_views_of_one_tensor_and_a_pending_backward_survive():
    weight = torch.ones(4, requires_grad=True)
    base = torch.arange(4.0)
    loss = (weight * base).sum()
    views = (base[:2], base[:1].expand(3))
    fxsplit.preview(torch.compiler.disable(lambda a, b: a.add_(1)), views, options=EAGER)
    loss.backward()
    assert weight.grad.tolist() == base.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, dtype=torch.complex128),
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch.full((2, 3), torch.nan, dtype=torch.bfloat16).T,
        lambda: torch.ones(0),
        lambda: torch.ones(2, requires_grad=True) + 1,
    ],
    ids=["sparse", "complex128", "conjugate", "transposed NaNs", "empty", "not a leaf"],
)
def test_an_unusual_input_is_restored(make):
    x = make()
    with torch.no_grad():
        fxsplit.preview(torch.compiler.disable(lambda x: x.mul_(2)), x, options=EAGER)
    torch.testing.assert_close(x, make(), equal_nan=True, check_stride=not x.is_sparse)


def test_a_lazy_module_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(3))
    assert "aten.addmm.default" in pieces_of(report_of(model))[0]["ops"]
    assert model[0].has_uninitialized_params()


def test_nothing_is_lowered_and_meta_tensors_will_do():
    target = Picky("erf")
    with torch.device("meta"):
        model, x = Stack(2), torch.empty(4, 8)
    with torch.no_grad():
        report = fxsplit.preview(model, (x,), options={"targets": [target]})
        trial = fxsplit.preview(model, (x,), options={"targets": [target]}, trial=True)
    assert pieces_of(report) == pieces_of(report_of(Stack(2), "erf"))
    assert pieces_of(trial)[0]["trial"]["outcome"] == "skipped"
    assert target.lowered == 0


def test_a_constant_made_on_the_meta_device_is_traced():
    def shifted(x):
        return torch.cat([torch.tensor([], device=x.device), x]) + torch.tensor(2, device=x.device)

    report = fxsplit.preview(shifted, torch.empty(3, device="meta"), options=EAGER)
    assert {"aten.cat.default", "aten.add.Tensor"} <= set(pieces_of(report)[0]["ops"])


def test_a_trial_lowers_runs_and_checks_each_acc_piece():
    class Flawed(Picky):
        def lower(self, region):
            code = region.module.code
            if "aten.cos" in code:
                raise RuntimeError("out of registers")
            return lambda x: [y + ("aten.tan" in code) for y in region.module(x)]

    options = {"targets": [Flawed("erf")]}
    report = report_of(lambda x: x.sin().erf().cos().erf().tan(), options=options, trial=True)
    good, unlowered, wrong = (piece["trial"] for piece in pieces_of(report) if piece["target"])
    assert (good["outcome"], unlowered["outcome"], wrong["outcome"]) == ("passed", *["failed"] * 2)
    assert "differs from PyTorch" in wrong["detail"]
    assert "out of registers" in str(report)


def test_a_trial_on_openvino_passes():
    report = report_of(Stack(2), options={"targets": ["openvino"]}, trial=True)
    (piece,) = pieces_of(report)
    assert (piece["target"], piece["trial"]["outcome"]) == ("openvino", "passed")


def engine_calls(fast, x):
    with fxsplit.record() as report:
        fast(x)
    return sum(piece["calls"]["engine"] for piece in pieces_of(report))


@pytest.mark.parametrize("isolated", [True, False], ids=["this torch", "no isolate_recompiles"])
@pytest.mark.parametrize("compiled_before", [False, True])
def test_previews_do_not_use_up_the_recompile_limit(compiled_before, isolated, monkeypatch):
    def function(x):
        return x.sin()

    monkeypatch.setattr(
        isolated_compile, "_CAN_ISOLATE", isolated_compile._CAN_ISOLATE and isolated
    )
    fast = torch.compile(function, backend="fxsplit", options=EAGER)
    with torch._dynamo.config.patch(recompile_limit=3, accumulated_recompile_limit=7):
        if compiled_before:
            fast(torch.ones(2, dtype=torch.float64))
        for _ in range(9):
            assert len(pieces_of(report_of(function))) == 1
        assert engine_calls(fast, torch.ones(2)) == 1


def test_a_live_graph_outlasts_any_number_of_previews():
    def function(x):
        return x.sin()

    target = Picky()
    fast = torch.compile(function, backend="fxsplit", options={"targets": [target]})
    fast(torch.ones(2))
    for _ in range(70):
        fxsplit.preview(function, torch.ones(3), options=EAGER)
    assert (engine_calls(fast, torch.ones(2)), target.lowered) == (1, 1)


def test_a_preview_neither_recompiles_a_model_nor_makes_its_sizes_symbolic():
    target, model = Picky(), Stack(1)
    fast = torch.compile(model, backend="fxsplit", options={"targets": [target]})
    with torch.no_grad():
        fxsplit.preview(model, torch.ones(3, 8), options=EAGER)
        with fxsplit.record() as real:
            fast(torch.ones(4, 8))
        later = fxsplit.preview(fast, torch.ones(5, 8), options=EAGER)
        fast(torch.ones(4, 8))
    assert real.to_dict()["graphs"][0]["nodes"][-1]["value"] == "float32[4, 8]"
    assert later.to_dict()["graphs"][0]["nodes"][-1]["value"] == "float32[5, 8]"
    assert target.lowered == 1


def test_symbolic_sizes_are_shown_and_counted_as_traced():
    graph = report_of(Stack(1), dynamic=True).to_dict()["graphs"][0]
    assert graph["nodes"][-1]["value"].startswith("float32[s")
    assert graph["pieces"][0]["bytes_out"] == 128


def test_a_report_keeps_no_model_alive():
    model = Stack(1)
    weight = weakref.ref(model.layers[0].linear.weight)
    report = report_of(model)
    del model
    gc.collect()
    assert weight() is None
    assert len(pieces_of(report)) == 1


def test_the_report_option_is_written_too(tmp_path):
    report = report_of(Stack(1), options={"report": tmp_path / "plan.txt"})
    assert (tmp_path / "plan.txt").read_text() == f"{report}\n"


def test_a_wrong_call_names_the_mistake():
    with pytest.raises(TypeError, match="module or a function"):
        fxsplit.preview("bert", ())
    with pytest.raises(TypeError, match="pass it as kwargs"):
        fxsplit.preview(Stack(1), {"x": torch.ones(4, 8)})
    with pytest.raises(ValueError, match="Did you mean 'targets'"):
        fxsplit.preview(Stack(1), (), options={"target": "eager"})
