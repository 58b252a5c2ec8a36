"""Whole calls are raced against eager, and a warm-up races the engines against each other."""

import copy
import importlib.metadata
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend.runtime import trials
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.serving import race
from fxsplit_backend.tuning import autotune

slow = pytest.mark.slow


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).eval()


def latest(model, x):
    with fxsplit.record() as report:
        assert_close(model(x), small()(x))
    (graph,) = report.to_dict()["graphs"]
    return graph


def engines(model, x):
    return [p["target"] for p in latest(model, x)["pieces"] if p["calls"]["engine"]]


@pytest.fixture
def graph_calls(monkeypatch):
    calls = []
    for name in ("__call__", "is_all_host"):
        usual = getattr(CompiledGraph, name)
        monkeypatch.setattr(CompiledGraph, name, lambda *a, f=usual: calls.append(1) or f(*a))
    return calls


@pytest.fixture
def eager_takes(monkeypatch, graph_calls):
    """Sets the seconds of a whole call in eager. One through a graph takes 2 ms."""

    def set_clock(seconds):
        def timed(function, *args):
            before, result = len(graph_calls), function(*args)
            return result, 0.002 if len(graph_calls) > before else seconds

        monkeypatch.setattr(race, "_LONG", 0.02)
        monkeypatch.setattr(race, "timed", timed)

    return set_clock


def serve(model, x, calls=150):
    want = small()(x)
    for _ in range(calls):
        assert_close(model(x), want)
        WORKER.join()


def test_a_lost_race_leads_past_the_graph_until_inputs_are_larger(eager_takes, graph_calls, file):
    eager_takes(0.001)
    serve(model := fxsplit.accelerate(small()), x := torch.randn(2, 8))
    graph_calls.clear()
    serve(model, x, 20)
    assert not graph_calls
    fxsplit.save(model, file)
    for each in (model, fxsplit.load(small(), file, {"on_miss": "raise"})):
        refusal = latest(each, x)["refusals"][0]
        assert (
            refusal["rule"] == "slower" and "2 ms with its engines, and 1 ms" in refusal["reason"]
        )
        assert not engines(each, torch.randn(8, 8))
        serve(each, large := torch.randn(9, 8), 3)
        assert engines(each, large) == ["openvino"]


@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        (0.003, {}),
        pytest.param(0.00199, {}, marks=slow),
        pytest.param(0.001, {"targets": ["openvino"]}, marks=slow),
        pytest.param(0.001, {"require_full": True}, marks=slow),
    ],
    ids=["slower", "a tie", "named", "required"],
)
def test_an_engine_stays_unless_eager_wins_and_may(seconds, options, eager_takes, graph_calls):
    eager_takes(seconds)
    serve(model := fxsplit.accelerate(small(), options), x := torch.randn(2, 8))
    graph_calls.clear()
    serve(model, x, 300)
    assert len(graph_calls) >= 300 and engines(model, x) == ["openvino"]


@slow
def test_a_model_in_eager_follows_its_weights_and_leaves_its_copy_right(eager_takes):
    eager_takes(0.001)
    serve(model := fxsplit.accelerate(small()), x := torch.randn(2, 8))
    twin = copy.deepcopy(model)
    model[2].bias.add_(1)
    assert_close(model(x), small()(x) + 1)
    serve(twin, x, 20)


@slow
def test_threads_get_eagers_results_during_a_race(eager_takes):
    eager_takes(0.001)
    model, plain = fxsplit.accelerate(small()), small()

    def check(rows):
        with torch.no_grad():
            assert_close(model(x := torch.randn(rows, 8)), plain(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [2, 3, 2, 40] * 400))


class Tolerant(nn.Sequential):
    def forward(self, x, anything):
        return super().forward(x)


@slow
def test_an_argument_that_holds_itself_is_no_error(eager_takes):
    eager_takes(0.001)
    model, x, circle = fxsplit.accelerate(Tolerant(*small())), torch.randn(2, 8), {}
    circle["self"] = circle
    for _ in range(30):
        assert_close(model(x, circle), small()(x))


@pytest.fixture
def warmed_up(monkeypatch):
    """Gives a model after a warm-up in which `winner` has been the faster engine."""

    def warm_up(winner, **options):
        def choose(piece, names, prepare, wait):
            raced.append(list(names))
            times = iter([1 if name == winner else 2 for name in names] * 99)
            monkeypatch.setattr(autotune, "_burst", lambda call: (call(), next(times))[1])
            return usual(piece, names, prepare, wait)

        monkeypatch.setattr(autotune, "choose", choose)
        with fxsplit.warm_up():
            (model := fxsplit.accelerate(small(), {"cache_dir": None, **options}))(
                torch.randn(3, 8)
            )
        return model

    usual, raced = autotune.choose, []
    monkeypatch.setattr(trials, "_BRIEF", 0)
    warm_up.raced = raced
    return warm_up


@pytest.mark.parametrize("winner", ["onnxruntime", pytest.param("openvino", marks=slow)])
def test_a_warm_up_takes_the_faster_engine_and_a_file_keeps_it(winner, warmed_up, file, work):
    model, x = warmed_up(winner), torch.randn(5, 8)
    fxsplit.save(model, file)
    for each in (model, fxsplit.load(small(), file, {"on_miss": "raise"})):
        with work() as done, fxsplit.warm_up():
            assert_close(each(x), small()(x))
        assert not done & {"plan", "trace"} and engines(each, x) == [winner]
    assert warmed_up.raced == [["openvino", "onnxruntime"]]


@pytest.mark.parametrize("winner", ["onnxruntime", pytest.param("openvino", marks=slow)])
def test_the_next_run_has_the_faster_engine_with_no_plan_or_build(
    winner, warmed_up, work, tmp_path
):
    warmed_up(winner, **(options := {"cache_dir": tmp_path / "cache"}))
    torch.compiler.reset()
    with work() as done:
        assert engines(fxsplit.accelerate(small(), options), torch.randn(5, 8)) == [winner]
    assert not done


@slow
@pytest.mark.parametrize("options", [{"targets": ["openvino"]}, {"verify": False}])
def test_no_engines_are_raced_if_one_is_named_or_none_is_checked(options, warmed_up):
    assert engines(warmed_up("onnxruntime", **options), torch.randn(3, 8)) == ["openvino"]
    assert not warmed_up.raced


@slow
@pytest.mark.parametrize("is_listed", [False, True], ids=["not installed", "broken"])
@pytest.mark.parametrize("winner", ["onnxruntime", "openvino"])
def test_such_a_file_loads_without_onnx_runtime(
    winner, is_listed, warmed_up, file, monkeypatch, recwarn
):
    fxsplit.save(warmed_up(winner), file)
    usual = importlib.metadata.distributions
    for name in [name for name in sys.modules if "targets.onnxruntime." in name]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("engine", "emit"):
        monkeypatch.delattr(f"fxsplit_backend.targets.onnxruntime.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    if not is_listed:
        missing = {"name": "onnxruntime"}
        monkeypatch.setattr(
            importlib.metadata, "distributions", lambda **k: () if k == missing else usual(**k)
        )
    model = fxsplit.load(small(), file, {"on_miss": "raise"})
    with fxsplit.warm_up():
        model(x := torch.randn(5, 8))
    assert engines(model, x) == ["openvino"]
    told = [str(w.message) for w in recwarn if w.category is fxsplit.FxsplitWarning]
    assert any("onnxruntime" in text for text in told) == (winner == "onnxruntime")
