import re
import time

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OnnxRuntime, OpenVINO

pytestmark = pytest.mark.usefixtures("no_grad")

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
GELU = torch.ops.aten.gelu.default


def slowed(engine):
    """The real engine, made to lose."""

    class Slow(engine):
        def lower(self, region):
            call = super().lower(region)
            return lambda *args: (time.sleep(0.05), call(*args))[1]

    return Slow()


def test_the_faster_target_wins_and_the_choice_is_stored(run, mlp, tmp_path, told):
    options = {"autotune": True, "require_full": True, "cache_dir": tmp_path}
    for stored in (None, True):
        result, [piece] = run(mlp, X, targets=[slowed(OpenVINO), OnnxRuntime()], **options)
        torch.testing.assert_close(result, mlp(X), rtol=1e-4, atol=1e-4)
        note = piece["notes"]["autotune"]
        assert (piece["target"], piece["calls"]["engine"]) == ("onnxruntime", 1)
        assert (set(note["microseconds"]), note.get("stored")) == (
            {"openvino", "onnxruntime"},
            stored,
        )
    assert " ".join(told()).count("chose onnxruntime") == 1


def test_pieces_that_do_not_pay_go_to_the_host_with_the_reason():
    def function(x):
        return torch.tanh(x.sin() + 1).cos()

    options = {"autotune": True, "targets": [slowed(OpenVINO)], "exclude_ops": "aten.tanh"}
    fast = torch.compile(function, backend="fxsplit", options={**options, "cache_dir": None})
    fast(X)
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(X), function(X))
    [graph] = report.to_dict()["graphs"]
    assert [piece["target"] for piece in graph["pieces"]] == [None]
    assert sum("autotuning chose host" in r["reason"] for r in graph["refusals"]) == 3
    assert "autotuning chose host" in str(report)
    assert report.to_dict()["advice"] == []  # Allowing tanh would not bring the others back.


def test_tuning_mutates_once_and_draws_once(run):
    def function(x):
        x.add_(1)
        return x.sin() + torch.rand_like(x)

    mine, theirs = X.clone(), X.clone()
    torch.manual_seed(1)
    result, pieces = run(function, mine, autotune=True, targets="eager", cache_dir=None)
    following = torch.rand(1)
    torch.manual_seed(1)
    torch.testing.assert_close((result, mine, following), (function(theirs), theirs, torch.rand(1)))
    assert "autotune" in pieces[0]["notes"]


def test_the_mode_times_every_installed_target_and_the_host(run):
    result, [piece] = run(lambda x: x @ x.T, X, mode="max-autotune")
    torch.testing.assert_close(result, X @ X.T, rtol=1e-4, atol=1e-4)
    timed = piece["notes"]["autotune"]["microseconds"]
    assert set(timed) == {"openvino", "onnxruntime", "inductor", "host"}


class WrongGelu(fxsplit.Target):
    name = "wrong"

    def refusal(self, node):
        return None

    def lower(self, region):
        for node in region.module.graph.find_nodes(op="call_function", target=GELU):
            node.target = torch.ops.aten.relu.default
        region.module.recompile()
        return region.module


@pytest.mark.filterwarnings("ignore:.*the engine stays on")
def test_declined_calls_do_not_have_a_stored_winner_lowered_again(tmp_path):
    class Counted(OnnxRuntime):
        lowerings = 0

        def lower(self, region):
            self.lowerings += 1
            return super().lower(region)

    def function(index):
        return index * 3 + 1

    planned = slowed(OpenVINO)
    for index, calls in ((2, 1), (2**40, 5)):
        torch.compiler.reset()
        targets = [planned, winner := Counted()]
        options = {"autotune": True, "require_full": True, "cache_dir": tmp_path}
        fast = torch.compile(function, backend="fxsplit", options={**options, "targets": targets})
        for _ in range(calls):
            assert fast(torch.tensor([index])).item() == function(index)
        assert winner.lowerings == 1


def test_a_declined_first_call_puts_the_choice_off(tmp_path):
    def function(x, index):
        return x.sin(), index * 3 + 1

    options = {"autotune": True, "targets": "openvino", "cache_dir": tmp_path}
    fast = torch.compile(function, backend="fxsplit", options=options)
    huge, small = torch.tensor([2**40]), torch.tensor([2])
    with fxsplit.record() as report:
        with pytest.warns(fxsplit.FxsplitWarning, match="the engine stays on"):
            torch.testing.assert_close(fast(X, huge), function(X, huge))
        torch.testing.assert_close(fast(X, small), function(X, small))
    [piece] = report.to_dict()["graphs"][0]["pieces"]
    assert set(piece["notes"]["autotune"]["microseconds"]) == {"openvino", "host"}


def test_only_the_culprits_leave_a_planned_target_and_their_reasons_fold(mlp):
    options = {"autotune": True, "targets": [WrongGelu()], "cache_dir": None}
    fast = torch.compile(mlp, backend="fxsplit", options=options)
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning, match="aten.gelu"):
        torch.testing.assert_close(fast(X), mlp(X))
    [graph] = report.to_dict()["graphs"]
    assert [refusal["op"] for refusal in graph["refusals"]] == [str(GELU)] * 8
    assert len({refusal["reason"] for refusal in graph["refusals"]}) > 1
    assert re.search(r"8 x aten.gelu.*\n.*differs from PyTorch by \S+ to \S+ ", str(report))


def test_a_faulty_rival_is_left_out_and_moves_nothing(run, mlp, told):
    options = {"autotune": True, "require_full": True, "cache_dir": None}
    result, [piece] = run(mlp, X, targets=["openvino", WrongGelu()], **options)
    torch.testing.assert_close(result, mlp(X), rtol=1e-4, atol=1e-4)
    assert (piece["target"], piece["calls"]["engine"]) == ("openvino", 1)
    assert "differs from PyTorch" in piece["notes"]["autotune"]["failed"]["wrong"]
    assert "left out wrong" in " ".join(told())
    with pytest.raises(fxsplit.FxsplitError, match="on wrong differs"):
        run(mlp, X, targets=["openvino", WrongGelu()], on_error="raise", **options)


def test_preview_and_split_say_that_they_time_nothing(mlp):
    assert "not timed in a preview" in str(fxsplit.preview(mlp, (X,), mode="max-autotune"))
    with pytest.warns(fxsplit.FxsplitWarning, match="'autotune' has no effect"):
        fxsplit.split(torch.fx.symbolic_trace(mlp), (X,), {"autotune": True})
