"""`on_miss="background"`."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import types
import warnings

import psutil
import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import marks
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.serving import children, snapshots, tracer
from tests.serving.test_generate import decoder
from tests.spies import perceptron, served

BACKGROUND = {"on_miss": "background"}
builds_beside_calls = pytest.mark.skipif(
    marks.hook_fields() is None, reason="without marks, calls build"
)
X = torch.linspace(-1, 1, 24).reshape(3, 8)


def traces():
    return torch._dynamo.utils.counters["frames"]["total"]


def settled(call, most=8):
    """Repeats a call until it has started no child. Gives all its results."""
    results = []
    for _ in range(most):
        results.append(call())
        if not (children.running or WORKER.jobs):
            return results
        children.join()
    raise AssertionError("it keeps tracing")


@pytest.fixture
def held(monkeypatch, tmp_path):
    """Children wait until it is called."""

    def waiting(self, miss):
        while not (tmp_path / "go").exists():
            threading.Event().wait(0.02)
        return usual(self, miss)

    usual = tracer.Tracer.in_a_child
    monkeypatch.setattr(tracer.Tracer, "in_a_child", waiting)
    yield (tmp_path / "go").touch
    (tmp_path / "go").touch()


@pytest.mark.parametrize("options", [{}, {"targets": ["onnxruntime"], "cache_dir": None}])
@builds_beside_calls
def test_eager_serves_at_once_and_then_the_engine_with_no_work_in_a_call(held, work, options):
    want, before, usual = (model := perceptron())(X), traces(), gc.get_threshold()
    fxsplit.accelerate(model, BACKGROUND | options)
    assert all(torch.equal(model(x), want[: len(x)]) for x in (X, X, X.clone()))
    assert len(children.running) == 1
    held()
    children.join()
    with work() as done:
        torch.testing.assert_close(model(X[:2]), want[:2])
    assert not done and traces() == before and gc.get_threshold() == usual


@builds_beside_calls
@pytest.mark.slow
def test_a_seeded_chat_samples_eagers_tokens_before_during_and_after(work):
    def chat(model):
        torch.manual_seed(3)
        ids = torch.arange(1, 10)[None]
        tokens = model.generate(ids, max_new_tokens=6, do_sample=True).tolist()
        assert not torch.compiler.is_compiling()
        return tokens, torch.get_rng_state().tolist()

    want, model, before = chat(decoder()), fxsplit.accelerate(decoder(), BACKGROUND), traces()
    assert chat(model) == want and len(children.running) == 2
    while children.running or WORKER.jobs:
        assert chat(model) == want
        threading.Event().wait(0.3)  # Calls without a pause leave the children little time.
    with work() as done:
        assert chat(model) == want
    assert not done and traces() == before


@builds_beside_calls
def test_a_childs_trace_is_kept_and_a_child_finds_a_kept_one(work, monkeypatch):
    def new(options):
        torch.compiler.reset()
        torch.manual_seed(0)
        return fxsplit.accelerate(perceptron(), options)

    model = new(BACKGROUND)
    settled(lambda: model(X))
    monkeypatch.setattr(tracer.Tracer, "trace", None)
    with work() as done:
        new({})(X)
        model = new(BACKGROUND)
        settled(lambda: model(X))
    assert not done


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(8, 8), nn.Buffer(torch.zeros(()))

    def forward(self, x, log):
        x.mul_(2)
        self.total += 1
        log.append(len(log))
        y = self.layer(x) + torch.rand(8)
        return self.layer(y) if y.sum() > -1e6 else y


def test_effects_happen_once_in_a_model_with_graph_breaks():
    def call(model):
        torch.manual_seed(1)
        return model(x := X.clone(), log := []), x, log

    want = call(model := Counting())
    with fxsplit.record() as report:
        fxsplit.accelerate(model, BACKGROUND)
        results = settled(lambda: call(model))
    torch.testing.assert_close(results, [want] * len(results))
    assert model.total == 1 + len(results) and served(report)[0]


def test_a_second_size_of_image_makes_the_size_symbolic():
    model = fxsplit.accelerate(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), BACKGROUND)
    counts = [len(settled(lambda n=n: model(torch.randn(2, 3, n, n)))) for n in (8, 11, 14)]
    assert counts[0] > 1 and counts[2] == 1


def test_a_model_that_changes_meanwhile_gets_no_stale_trace(held):
    model = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1))
    fxsplit.accelerate(model, BACKGROUND)(X)
    model[1].negative_slope = 0.7
    model[0].weight.mul_(2)
    held()
    children.join()
    with fxsplit.record() as report:
        results = settled(lambda: model(X))
    torch.testing.assert_close(results, [model[1](model[0](X))] * len(results))
    assert served(report)[0]


def test_an_argument_that_requires_gradients_gets_its_trace():
    model = fxsplit.accelerate(perceptron().requires_grad_(False), BACKGROUND)
    settled(lambda: model(X))
    with fxsplit.record() as report:
        assert len(settled(lambda: model(X.clone().requires_grad_()))) == 2
    assert served(report)[0]


def test_a_snapshot_copies_only_the_elements_and_meets_each_object_once():
    peers = [types.SimpleNamespace(row=torch.arange(1000.0)[5:8].expand(2, 3)) for _ in range(300)]
    for peer in peers:
        peer.peers = peers
    frame = types.SimpleNamespace(f_code=None, f_globals={}, f_locals={"peer": peers[0]})
    row = snapshots.Snapshot(frame).f_locals["peer"].row
    assert torch.equal(row, peers[0].row) and row.stride() == (0, 1)
    assert row.untyped_storage().nbytes() == 12
    assert repr(snapshots.kind_of(frame.f_locals)).count("row") == len(peers)


def test_a_bad_input_raises_eagers_error_and_spoils_nothing():
    model = fxsplit.accelerate(perceptron(), BACKGROUND)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.randn(3, 9))
    children.join()
    with fxsplit.record() as report:
        settled(lambda: model(X))
    assert served(report)[0]


def test_if_children_die_or_cannot_be_had_a_call_waits_and_says_why(held, work, monkeypatch):
    model = fxsplit.accelerate(perceptron(), BACKGROUND | {"cache_dir": None})
    for _ in range(2):
        model(X)
        os.kill(*children.running, signal.SIGKILL)
        children.join()
    with pytest.warns(fxsplit.FxsplitWarning, match="so this call waits: .* has died"):
        model(X)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert "CUDA" in children.obstacle()


class Looping(nn.Linear):
    def forward(self, x):
        for _ in range(2):
            x = x if x.sum() > 0 else -x
        return x


def test_a_model_that_reaches_no_graph_is_told_of():
    model = fxsplit.accelerate(Looping(8, 8), BACKGROUND)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fxsplit.FxsplitWarning)
        settled(lambda: model(X))
        model(X)
    assert ["No part of Looping" in str(each.message) for each in caught] == [True]


def test_a_warm_up_and_save_wait_for_the_children(file, work):
    model = fxsplit.accelerate(perceptron(), BACKGROUND)
    model(X)
    fxsplit.save(model, file)
    with work(), fxsplit.warm_up():
        fxsplit.load(perceptron(), file)(X)
        fxsplit.accelerate(perceptron(16), BACKGROUND)(X)
        assert not children.running


def test_a_child_holds_none_of_the_programs_connections(held):
    ours, theirs = socket.socketpair()
    fxsplit.accelerate(perceptron(), BACKGROUND)(X)
    ours.close()
    with theirs:
        theirs.settimeout(30)
        assert theirs.recv(1) == b"" and children.running


def test_it_does_not_go_with_require_full():
    with pytest.raises(ValueError, match="require_full"):
        fxsplit.accelerate(perceptron(), BACKGROUND | {"require_full": True})


PROGRAM = """
import atexit, torch, fxsplit_backend as fxsplit
from fxsplit_backend.serving import children
from fxsplit_backend.targets import ir_target

print("start")
atexit.register(print, "end")
torch.set_grad_enabled(False)
torch.set_num_threads(2)
model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU())
want = model(x := torch.randn(256, 512))
fxsplit.accelerate(model, {"on_miss": "background"})(x)
ir_target.translate = None  # The child has built the engine.
children.join()
with fxsplit.record() as report:
    torch.testing.assert_close(model(x), want, rtol=1e-4, atol=1e-4)
print(report.to_dict()["graphs"][0]["pieces"][0]["calls"]["engine"])
model(x[None])
print(*children.running)
"""


def test_a_script_runs_once_gets_its_engine_from_the_child_and_leaves_none_behind():
    command = [sys.executable, "-W", "error:::fxsplit_backend", "-c", PROGRAM]
    start, calls, child, end = subprocess.check_output(command, text=True).split()
    assert (start, calls, end) == ("start", "1", "end")
    with pytest.raises(psutil.NoSuchProcess):
        if (process := psutil.Process(int(child))).status() == psutil.STATUS_ZOMBIE:
            raise psutil.ZombieProcess(process.pid)
        process.wait(10)
        process.status()
