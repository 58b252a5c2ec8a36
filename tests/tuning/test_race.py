"""What does not gain from its engine leaves it."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend.runtime import trials
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.tuning import race
from tests.spies import served

pytestmark = pytest.mark.usefixtures("no_grad")


def latest(fast, *args):
    with fxsplit.record() as report:
        fast(*args)
    return report.to_dict()["graphs"][0]


def set_clocks(monkeypatch, on_host, planned=0.01):
    """A piece takes `planned` seconds as planned, and `on_host(piece)` in the host's turns."""
    usual, taken = trials.RacedCall.run, []

    def run(call, step, args):
        taken.append(on_host(step.piece) if call._on_host else planned)
        return usual(call, step, args)

    monkeypatch.setattr(race, "_NEAR_PEAK", 0.4)
    monkeypatch.setattr(race, "_LONG", 0.02)
    monkeypatch.setattr(trials.RacedCall, "run", run)
    monkeypatch.setattr(trials, "timed", lambda function, args: (function(args), taken.pop()))


@pytest.mark.parametrize(
    ("host", "options", "stays"),
    [
        ([0.002], {}, False),
        ([0.002] * 9 + [9], {}, False),
        ([0.002, 0.011, 0.011], {}, True),
        ([0.0099], {}, True),
        ([0.002], {"targets": ["openvino"]}, True),
        ([0.002], {"require_full": True}, True),
    ],
    ids=["slower", "with an outlier", "noisy", "a tie", "named", "required"],
)
def test_a_piece_leaves_only_if_it_stays_clearly_slower(host, options, stays, mlp, monkeypatch):
    host = itertools.cycle(host)
    set_clocks(monkeypatch, lambda _: next(host))
    fast, x = torch.compile(mlp, backend="fxsplit", options=options), torch.randn(4, 64)
    for _ in range(130):
        assert_close(fast(x), mlp(x), atol=1e-4, rtol=1e-4)
    WORKER.join()
    graph = latest(fast, x)
    assert [p["calls"]["engine"] for p in graph["pieces"]] == [int(stays)]
    assert stays or "10 ms with its cuts, and 2 ms on" in graph["refusals"][0]["reason"]


@pytest.mark.parametrize(
    ("host", "left", "what"),
    [([0.02, 0.01, 0.002], 1, "its piece"), ([0.011, 0.001, 0.011], 0, "its graph")],
    ids=["one piece is slow", "the engines slow the host"],
)
def test_a_cut_graph_keeps_only_the_pieces_that_pay(host, left, what, mlp, monkeypatch):
    def model(x):
        return mlp(mlp(x).cummax(1).values.repeat(1, 64)[:, :64])

    set_clocks(monkeypatch, lambda piece: host[int(piece.name[-1])])
    fast, x = torch.compile(model, backend="fxsplit"), torch.randn(4, 64)
    assert [p["calls"]["engine"] for p in latest(fast, x)["pieces"]] == [1, 0, 1]
    for _ in range(60):
        assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    WORKER.join()
    graph = latest(fast, x)
    assert sum(p["calls"]["engine"] for p in graph["pieces"]) == left
    assert {r["reason"][:9] for r in graph["refusals"] if r["rule"] == "slower"} == {what}


@pytest.mark.parametrize(
    ("options", "islands"), [({}, 1), ({"targets": ["openvino"]}, 2)], ids=["auto", "named"]
)
def test_an_island_that_cannot_pay_for_its_cuts_stays_on_the_host(options, islands, mlp):
    def model(x):
        return mlp(torch.fft.rfft(x + 1).real[:, :64])

    x = torch.randn(4, 128)
    graph = latest(torch.compile(model, backend="fxsplit", options=options), x)
    assert sum(p["calls"]["engine"] for p in graph["pieces"]) == islands
    assert any(r["rule"] == "gain" for r in graph["refusals"]) == (islands == 1)
    (planned,) = fxsplit.preview(model, (x,), options=options).to_dict()["graphs"]
    assert [p["name"] for p in planned["pieces"]] == [p["name"] for p in graph["pieces"]]


def test_a_small_graph_is_never_served_by_the_host(mlp, monkeypatch):
    set_clocks(monkeypatch, lambda _: 1e-5, planned=1e-4)
    fast, x = torch.compile(mlp, backend="fxsplit"), torch.randn(4, 64)
    with fxsplit.record() as report:
        for _ in range(40):
            fast(x)
    assert served(report) == (40, 0)


def test_each_call_of_a_race_is_computed_once_and_the_report_says_by_whom(mlp, monkeypatch):
    set_clocks(monkeypatch, lambda _: 0.011)
    fast, x = torch.compile(mlp, backend="fxsplit"), torch.randn(4, 64)
    fast(x)
    with fxsplit.record() as report, torch.profiler.profile() as profile:
        for _ in range(40):
            fast(x)
    assert served(report) == (36, 4) and trials.RACED in str(report)
    assert sum(event.name == "aten::gelu" for event in profile.events()) == 4 * 8


def test_a_race_is_decided_although_the_sizes_keep_changing(mlp, monkeypatch, waiting):
    set_clocks(monkeypatch, lambda _: 0.002)
    fast = torch.compile(mlp, backend="fxsplit", dynamic=True)
    for rows in torch.randint(2, 60, (120,)).tolist():
        fast(torch.randn(rows, 64))
    assert latest(fast, torch.randn(4, 64))["refusals"][0]["rule"] == "slower"


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(1000, 16), nn.Linear(16, 4)

    def forward(self, ids):
        return self.layer(self.table((ids * 31 + 7) % 1000)).relu()


@pytest.mark.filterwarnings("ignore:.*left a call to the host")
@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(("every", "required"), [(1, False), (20, False), (1, True)])
def test_a_guard_that_keeps_tripping_moves_only_its_integers(target, every, required):
    model, options = Hashed(), {"targets": [target], "require_full": required}
    fast, large = torch.compile(model, backend="fxsplit", options=options), 1 << 40
    for call in range(10 * every):
        ids = torch.randint(1000 if (call + 1) % every else large, (6,))
        assert_close(fast(ids), model(ids), atol=1e-5, rtol=1e-5)
    WORKER.join()
    with WORKER.waiting():
        pieces = latest(fast, torch.randint(large, (6,)))["pieces"]
    if every > 1 or required:
        assert [p["target"] for p in pieces] == [target]
    else:
        assert [p["calls"]["engine"] for p in pieces] == [0, 1]
        assert len(pieces[0]["nodes"]) == 3


class Looping(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        for _ in range(2):
            if x.sum() > 0:
                x = -x
            x = self.layers(x)
        return x


def test_the_children_of_a_forward_that_dynamo_gives_up_on_are_compiled():
    model, x = Looping(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), torch.randn(3, 8)
    want = model(x)
    with fxsplit.warm_up():
        fxsplit.accelerate(model, {"on_miss": "raise"})(x)
    with fxsplit.record() as report:
        assert_close(model(x), want)
    assert [p["calls"]["engine"] for g in report.to_dict()["graphs"] for p in g["pieces"]] == [2]


def test_a_model_that_reaches_no_engine_says_where_dynamo_gave_up():
    model = fxsplit.accelerate(Looping(nn.LayerNorm(8)))
    with pytest.warns(fxsplit.FxsplitWarning, match=r"test_race.py:\d+ \(if x.sum") as seen:
        for _ in range(2):
            model(torch.randn(3, 8))
    assert len(seen) == 1


@pytest.mark.filterwarnings("ignore:.*left a call to the host")
def test_the_host_generates_a_pieces_code_once(monkeypatch):
    fast, ids = torch.compile(Hashed(), backend="fxsplit"), torch.tensor([1, 1 << 40])
    for given in (ids % 9, ids):
        fast(given)
    monkeypatch.delattr(torch.fx.Graph, "python_code")
    assert [p["calls"]["host"] for p in latest(fast, ids)["pieces"]] == [1]


def test_a_graph_that_is_all_on_the_host_makes_eagers_calls(monkeypatch):
    def model(x):
        return x.clone().relu_()

    fast = torch.compile(model, backend="fxsplit", options={"min_acc_module_size": 9})
    x = torch.randn(3)
    assert [p["calls"]["host"] for p in latest(fast, x)["pieces"]] == [1]
    monkeypatch.delattr(CompiledGraph, "_run")
    assert_close(fast(x), model(x))


def test_an_error_on_the_host_leaves_gradients_on():
    def model(table, index):
        with torch.no_grad():
            return table[index] * 2

    fast, table = torch.compile(model, backend="fxsplit"), torch.randn(3, dtype=torch.float64)
    with torch.enable_grad():
        fast(table, torch.tensor([1]))
        with pytest.raises(IndexError):
            fast(table, torch.tensor([7]))
        assert torch.is_grad_enabled()


def test_much_larger_inputs_get_the_engine_back(mlp, monkeypatch, waiting):
    set_clocks(monkeypatch, lambda _: 0.002)
    fast = torch.compile(mlp, backend="fxsplit", dynamic=True)
    with fxsplit.record() as report:
        for _ in range(72):
            fast(torch.randn(2, 64))
    assert "and earlier calls on openvino (" in str(report)
    for rows, calls in [(8, 0), (9, 1)]:
        fast(x := torch.randn(rows, 64))
        assert [p["calls"]["engine"] for p in latest(fast, x)["pieces"]] == [calls]


@pytest.mark.parametrize(("host", "calls"), [(0.002, 0), (9, 1)])
def test_a_warm_up_ends_the_race_and_a_file_keeps_its_verdict(host, calls, tmp_path, monkeypatch):
    set_clocks(monkeypatch, lambda _: host)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(3, 8)
    twin = copy.deepcopy(model)
    with fxsplit.warm_up():
        fxsplit.accelerate(model)(x)
    fxsplit.save(model, tmp_path / "file")
    fxsplit.load(twin, tmp_path / "file")
    monkeypatch.delattr(race.Race, "score")
    for _ in range(9):
        assert [p["calls"]["engine"] for p in latest(twin, x)["pieces"]] == [calls]


def test_a_traced_module_can_be_accelerated(mlp):
    model, x = fxsplit.accelerate(torch.fx.symbolic_trace(mlp)), torch.randn(3, 64)
    assert_close(model(x), mlp(x), atol=1e-4, rtol=1e-4)
    assert [p["calls"]["engine"] for p in latest(model, x)["pieces"]] == [1]
