"""Watching a weight harms no writer, and misses none that is at work while a piece is lowered."""

import copy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.targets.openvino import panels, session
from fxsplit_backend.weights import snapshot
from tests.spies import Borrowing, assert_equals_eager, compiled, perceptron, served
from tests.weights import programs
from tests.weights.marks import needs_marks

pytestmark = pytest.mark.usefixtures("no_grad", "no_samples")

X = torch.linspace(-1, 1, 16).view(2, 8)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_program_that_is_correct_in_eager_neither_crashes_nor_loses_data(name):
    command = [sys.executable, "-m", programs.__name__, name]
    root = Path(__file__).parents[2]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr[-3000:]


def test_a_frozen_weight_may_be_resized():
    fast = compiled(model := perceptron().requires_grad_(False))
    fast(X)
    weight = model[0].weight
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(weight.nbytes)
    weight.normal_()
    assert_equals_eager(fast, model, X)
    weight.resize_(100, 8).normal_().resize_(8, 8)
    assert_equals_eager(fast, model, X)


@pytest.mark.parametrize(
    "move", [lambda s: s.resize_(0), lambda s: s.share_memory_()], ids=["freed", "shared"]
)
def test_save_does_not_read_the_memory_that_a_weight_has_left(move, tmp_path):
    """The weight is so large that its memory goes back to the system."""
    model, x = nn.Linear(3000, 3000).eval(), torch.randn(1, 3000)
    twin = copy.deepcopy(model)
    fxsplit.accelerate(model, {"verify": False, "cache_dir": None})(x)
    move(model.weight.untyped_storage())
    fxsplit.save(model, tmp_path / "model")
    want = twin(x)
    torch.testing.assert_close(fxsplit.load(twin, tmp_path / "model", {"cache_dir": None})(x), want)


@pytest.mark.parametrize("written", ["before", "after"])
def test_a_frozen_weight_may_be_cloned_lazily(written):
    fast = compiled(model := perceptron(), verify=False)
    fast(X)
    weight = model[0].weight
    weight.data.add_(1) if written == "before" else None
    expected, clone = weight.clone(), torch._lazy_clone(weight)
    assert_equals_eager(fast, model, X)
    weight.data.add_(1) if written == "after" else None
    assert_equals_eager(fast, model, X)
    assert clone.equal(expected)


def test_beside_other_threads_a_new_mark_is_not_trusted(monkeypatch):
    """The pointer stands for an operator that another thread began before the first call."""
    monkeypatch.setattr(snapshot, "SETTLING_SECONDS", 1000)
    model, done = perceptron(), threading.Event()
    bias = model[2].bias
    running = torch.empty(0).set_(
        torch._C._construct_storage_from_data_pointer(bias.data_ptr(), bias.device, bias.nbytes)
    )
    threading.Thread(target=done.wait).start()
    try:
        (fast := compiled(model, verify=False))(X)
        running.add_(1)
        assert_equals_eager(fast, model, X)
    finally:
        done.set()


@needs_marks
@pytest.mark.parametrize(("name", "is_trusted"), [("fxsplit-builder", True), ("worker", False)])
def test_only_the_programs_threads_may_be_writing(name, is_trusted, monkeypatch):
    monkeypatch.setattr(snapshot, "SETTLING_SECONDS", 1000)
    threads = [threading.current_thread(), threading.Thread(name=name)]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    weight = torch.ones(4)
    frozen = snapshot.Snapshot(weight)
    assert not snapshot.changed({0: frozen}, [weight])
    assert (frozen.trusted is not None) == is_trusted


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("undone", [pytest.param(True, marks=needs_marks), False])
def test_an_engine_that_was_lowered_during_a_write_serves_no_call(undone, verify):
    model, writes = nn.Linear(512, 512), [1.0]

    class Raced(Borrowing):
        def lower(self, region):
            step = writes.pop() if writes else None
            if step:
                model.weight.data.add_(step)  # As another thread might.
            engine = super().lower(region)
            if step and undone:
                model.weight.data.copy_(original)
            return engine

    original, x = model.weight.clone(), torch.randn(2, 512)
    fast = compiled(model, Raced(), verify=verify)
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning, match="was written"):
        for _ in range(3):
            assert_equals_eager(fast, model, x)
    assert served(report) == (2, 1)


@pytest.mark.parametrize(
    ("owner", "step", "width"), [(session, "OpenVinoModel", 8), (panels, "_pack", 512)]
)
def test_a_write_during_a_lowering_leaves_nothing_wrong_in_the_cache(
    owner, step, width, monkeypatch, tmp_path
):
    if step == "_pack" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("packs only on x86")
    model, x, function = nn.Linear(width, width), torch.randn(2, width), getattr(owner, step)
    original, writes = model.weight.clone(), [1.0]

    def raced(*args):
        if writes:
            model.weight.data.add_(writes.pop())
        return function(*args)

    monkeypatch.setattr(owner, step, raced)
    fast = compiled(model, cache_dir=tmp_path, verify=False)
    with pytest.warns(fxsplit.FxsplitWarning, match="was written"):
        fast(x)
    model.weight.copy_(original)
    with fxsplit.record() as report:
        assert_equals_eager(fast, model, x)
    assert served(report) == (1, 0)
