import time

import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OnnxRuntime, OpenVINO

X = torch.randn(4, 64)


def slowed(engine):
    """The real engine, made to lose."""

    class Slow(engine):
        def lower(self, region):
            call = super().lower(region)
            return lambda *args: (time.sleep(0.05), call(*args))[1]

    return Slow()


def test_the_faster_target_wins_and_the_choice_is_stored(run, mlp, tmp_path, capsys):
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
    assert capsys.readouterr().err.count("chose onnxruntime") == 1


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
