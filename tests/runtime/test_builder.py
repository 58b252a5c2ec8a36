"""Engines that are built beside the requests."""

import contextlib
import copy
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import marks
from fxsplit_backend.precision.quantizer import Quantizer
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets import OnnxRuntime, OpenVINO
from fxsplit_backend.tuning import hot_shapes, timer
from fxsplit_backend.verify.measures import precision_error
from fxsplit_backend.weights import snapshot
from tests.spies import assert_equals_eager, compiled, perceptron, pieces, served

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.skipif(marks.hook_fields() is None, reason="without marks, calls build"),
]

X = torch.linspace(-1, 1, 16).view(2, 8)
DEADLINE = 60


@pytest.fixture
def held_up(monkeypatch):
    """Inside its block, OpenVINO's compiles run in the background, and none ends."""

    @contextlib.contextmanager
    def hold():
        started, released, usual = threading.Event(), threading.Event(), OpenVINO.compile

        def compile_later(*args):
            assert threading.current_thread() is not threading.main_thread()
            started.set()
            assert released.wait(DEADLINE)
            return usual(*args)

        with monkeypatch.context() as patch:
            patch.setattr(OpenVINO, "compile", compile_later)
            try:
                yield lambda: started.wait(DEADLINE) or pytest.fail("nothing is being built")
            finally:
                released.set()
                WORKER.join()

    return hold


def who_serves(fast, model, *calls):
    with fxsplit.record() as report:
        for x in calls:
            assert_equals_eager(fast, model, x)
    return served(report)


def changed(target="openvino", width=8, **options):
    """A model that has been served, and whose weights have changed since."""
    fast = compiled(model := perceptron(width), target, **options)
    fast(X)
    model[0].bias.add_(1)
    return fast, model


def test_pytorch_serves_while_the_engine_for_a_changed_weight_is_built(held_up):
    fast, model = changed()
    with held_up() as building, fxsplit.record() as report:
        assert who_serves(fast, copy.deepcopy(model), X) == (0, 1)
        building()
        assert who_serves(fast, copy.deepcopy(model), X, -X) == (0, 2)
    assert "its engine is being built" in str(report)
    assert who_serves(fast, model, X) == (1, 0)


@pytest.mark.parametrize("count", [1, 4])
def test_nor_does_a_call_wait_after_weights_get_other_memory(held_up, count):
    fast = compiled(model := perceptron())
    fast(X)
    for weight in list(model.parameters())[:count]:
        weight.data = weight.data * 2
    with held_up():
        assert who_serves(fast, copy.deepcopy(model), X) == (0, 1)
    assert who_serves(fast, model, X) == (1, 0)


def test_the_builder_checks_its_own_copy_of_the_call(held_up):
    (fast, model), x = changed(), X.clone()
    with held_up():
        fast(x)
        x.untyped_storage().resize_(0)
    with fxsplit.record() as report:
        assert_equals_eager(fast, model, X)
    assert served(report) == (1, 0) and pieces(report)[0]["notes"]["checks"] == {"new values": 2}


def test_an_engine_that_may_have_read_a_passing_value_is_not_installed(monkeypatch):
    (fast, model), usual = changed(verify=False), OpenVINO.compile
    kept = model[0].bias.clone()

    def compile_during_a_write(*args):
        monkeypatch.undo()
        model[0].bias.data.add_(1)
        session = usual(*args)
        model[0].bias.data.copy_(kept)
        return session

    monkeypatch.setattr(OpenVINO, "compile", compile_during_a_write)
    fast(X)
    WORKER.join()
    assert who_serves(fast, model, X) == (1, 0)


def test_a_weight_whose_writes_may_not_show_is_built_inside_the_call(monkeypatch):
    monkeypatch.setattr(snapshot, "SETTLING_SECONDS", 0)
    fast, model = changed()
    _alias = model[0].weight.detach().numpy()
    assert who_serves(fast, model, X) == (1, 0)


def test_a_target_that_traces_does_so_inside_a_call():
    class Traces(OpenVINO):
        def lower(self, region):
            torch.fx.symbolic_trace(lambda x: threads.add(threading.current_thread()) or x)
            return super().lower(region)

    threads = set()
    fast, model = changed(Traces())
    fast(X)
    WORKER.join()
    assert who_serves(fast, model, X) == (1, 0) and threads == {threading.current_thread()}


def test_a_hot_shape_needs_no_trace_for_an_operator_that_is_taken_apart(monkeypatch):
    class Lerps(nn.Linear):
        def forward(self, x):
            return torch.lerp(super().forward(x), x, 0.3).nan_to_num()

    monkeypatch.setattr(hot_shapes, "_CALLS", 2)
    monkeypatch.setattr(timer, "MARGIN", 0)
    plain = Lerps(8, 8)
    fast = fxsplit.accelerate(copy.deepcopy(plain))
    with fxsplit.record() as report:
        for _ in range(30):
            assert_equals_eager(fast, plain, X)
            WORKER.join()
    assert pieces(report)[0]["notes"]["fixed shapes"] == [[2]]


def test_an_engine_for_a_hot_shape_that_goes_wrong_later_is_dropped_alone(monkeypatch):
    usual = OpenVINO.lower

    def lower(target, region):
        run = usual(target, region)
        spoilt = lambda *args: [y / (args[-1].abs().max() < 5) for y in run(*args)]  # noqa: E731
        return spoilt if region.spec.sizes else run

    monkeypatch.setattr(OpenVINO, "lower", lower)
    monkeypatch.setattr(timer, "MARGIN", 0)
    plain = perceptron()
    with fxsplit.warm_up():
        (fast := fxsplit.accelerate(copy.deepcopy(plain)))(X)
    with pytest.warns(fxsplit.FxsplitWarning, match="drops its engine for one shape"):
        assert who_serves(fast, plain, 9 * X, X) == (2, 0)


@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
def test_a_warm_up_ends_although_each_of_its_calls_is_checked():
    class Biased(nn.Linear):
        def forward(self, x, bias):
            return (super().forward(x) + bias).softmax(-1)

    fast = fxsplit.accelerate(Biased(256, 1024), {"precision": "int8", "tolerance": 0.5})
    with fxsplit.record() as report, fxsplit.warm_up():
        fast(torch.randn(32, 256), torch.randn(1024).index_fill(0, torch.tensor(3), -torch.inf))
    assert pieces(report)[0]["notes"]["precision"]["used"] == "int8"


def test_calls_that_can_show_no_error_are_seldom_tried_and_the_report_says_so(monkeypatch):
    tries, usual = [], Quantizer.choose
    monkeypatch.setattr(Quantizer, "choose", lambda *args: tries.append(1) or usual(*args))
    layer = nn.Linear(8, 8)
    fast = compiled(lambda x: layer(x).log(), precision="int8")
    with fxsplit.record() as report:
        for x in torch.randn(60, 4, 8):
            fast(x)
            WORKER.join()
    assert len(tries) < 8 and pieces(report)[0]["notes"]["precision"]["used"] == "float32"


def test_the_first_image_has_other_sizes_checked_although_it_is_square():
    class Masked(nn.Conv2d):
        def forward(self, image, mask):
            return super().forward(image), mask.sum((1, 2))

    fast = fxsplit.accelerate(Masked(3, 4, 3), dynamic=True)
    with fxsplit.record() as report:
        for sides in [(32, 32), (30, 40), (40, 30), (25, 33), (34, 21)]:
            fast(torch.randn(1, 3, *sides), torch.rand(1, *sides))
    assert served(report) == (5, 0) and "new shape" not in pieces(report)[0]["notes"]["checks"]


class PartlyFloat32(nn.Sequential):
    def forward(self, x):
        y = self[0](x)
        with torch.autocast("cpu", enabled=False):
            return self[2](y.float())


@pytest.mark.parametrize("entry", [compiled, fxsplit.accelerate])
def test_neither_a_call_nor_a_warm_up_lets_autocast_into_the_graph(entry):
    plain = PartlyFloat32(*perceptron())
    with torch.autocast("cpu"), fxsplit.record() as report:
        with fxsplit.warm_up():
            got = entry(copy.deepcopy(plain))(X)
        torch.testing.assert_close(got, plain(X), atol=2e-2, rtol=2e-2)
    assert served(report) == (1, 0)
    assert not {"no fixed shape", "not checked ahead"} & pieces(report)[0]["notes"].keys()


def test_a_call_waits_for_a_models_first_engine_and_in_a_warm_up():
    fast, _ = changed()
    for _ in range(2):  # The second comes after the first has been freed.
        other = perceptron()
        assert who_serves(compiled(other), other, X) == (1, 0)
        del other
        gc.collect()
    with fxsplit.warm_up():
        assert who_serves(fast, fast._orig_mod, X) == (1, 0)


def test_with_on_miss_eager_no_call_waits_for_an_engine(held_up, tmp_path):
    model, other = perceptron(), perceptron()
    plain = copy.deepcopy(other)
    with fxsplit.warm_up():
        fxsplit.accelerate(model)(X)
    fxsplit.save(model, tmp_path / "file")
    with held_up(), warnings.catch_warnings(action="ignore"):
        fxsplit.load(other, tmp_path / "file", {"on_miss": "eager"})
        assert who_serves(other, plain, X) == (0, 1)
    assert who_serves(other, plain, X) == (1, 0)


@pytest.mark.parametrize(("margin", "kept"), [(0, [[4]]), (1e9, None)], ids=["faster", "slower"])
def test_a_hot_shape_is_tried_without_a_warm_up(held_up, monkeypatch, margin, kept):
    monkeypatch.setattr(hot_shapes, "_CALLS", 8)
    monkeypatch.setattr(timer, "MARGIN", margin)
    plain = perceptron()
    fast, x = fxsplit.accelerate(copy.deepcopy(plain)), torch.randn(4, 8)
    fast(x)
    with held_up() as building:
        assert who_serves(fast, plain, *[x] * 12) == (12, 0)
        building()
    with held_up(), fxsplit.record() as report:
        assert who_serves(fast, plain, *[x, x, X[:1]] * 20) == (60, 0)
        assert not WORKER.jobs
    assert pieces(report)[0]["notes"].get("fixed shapes") == kept


def test_a_wrong_engine_for_a_hot_shape_never_serves(monkeypatch):
    usual = OpenVINO.lower

    def lower(target, region):
        run = usual(target, region)
        return (lambda *args: [y + 1 for y in run(*args)]) if region.spec.sizes else run

    monkeypatch.setattr(OpenVINO, "lower", lower)
    monkeypatch.setattr(timer, "MARGIN", 0)
    plain = perceptron()
    with fxsplit.warm_up():
        (fast := fxsplit.accelerate(copy.deepcopy(plain)))(X)
    with fxsplit.record() as report:
        assert who_serves(fast, plain, *[X] * 9) == (9, 0)
    assert "differs from PyTorch" in pieces(report)[0]["notes"]["no fixed shape"]


@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
def test_no_call_waits_for_a_safer_mix(held_up):
    plain = nn.Sequential(nn.Linear(256, 1024, bias=False)).eval()
    fast = fxsplit.accelerate(copy.deepcopy(plain), {"precision": "int8", "cache_dir": None})
    with fxsplit.warm_up():
        for x in torch.randn(8, 2, 64, 256):
            fast(x)
    with held_up() as building:
        with pytest.warns(fxsplit.FxsplitWarning, match="safer mix"):
            assert who_serves(fast, plain, 30 * x) == (0, 1)
        building()
        assert who_serves(fast, plain, 30 * x) == (0, 1)
    assert 1e-3 < precision_error(fast(30 * x), plain(30 * x)) <= 0.1


class Breaks(OpenVINO):
    is_broken = False

    def lower(self, region):
        if self.is_broken:
            raise RuntimeError("the compiler is on fire")
        return super().lower(region)


def test_with_on_error_raise_a_failed_build_raises_in_the_next_call():
    fast, model = changed(target := Breaks(), on_error="raise")
    target.is_broken = True
    assert_equals_eager(fast, model, X)
    WORKER.join()
    for _ in range(2):
        with pytest.raises(fxsplit.FxsplitError, match="on fire"):
            fast(X)
    target.is_broken = False
    assert who_serves(fast, model, X) == (1, 0)


def test_by_default_a_failed_build_warns_in_the_next_call():
    fast, model = changed(target := Breaks())
    target.is_broken = True
    fast(X)
    WORKER.join()
    with pytest.warns(fxsplit.FxsplitWarning, match="on fire"):
        assert_equals_eager(fast, model, X)


def test_with_on_miss_eager_a_late_fault_is_told_at_once_and_searched_later(held_up):
    class Ages(OpenVINO):
        def lower(self, region):
            run = super().lower(region)
            return lambda *args: [y + (args[-1].abs().max() > 5) for y in run(*args)]

    plain = perceptron()
    fast = fxsplit.accelerate(copy.deepcopy(plain), {"targets": [Ages()], "on_miss": "eager"})
    with fxsplit.warm_up():
        fast(X)
    with held_up(), pytest.warns(fxsplit.FxsplitWarning, match="while the cause is sought"):
        assert who_serves(fast, plain, 9 * X, 8 * X) == (0, 2)
    with pytest.warns(fxsplit.FxsplitWarning, match="Earlier results .* on the host"):
        assert_equals_eager(fast, plain, X)


def test_the_builder_leaves_the_programs_random_numbers_alone():
    class Draws(OpenVINO):
        def lower(self, region):
            for _ in range(20):
                torch.rand(3)
            return super().lower(region)

    (fast, model), drawn = changed(Draws()), []
    torch.manual_seed(1)
    fast(X)
    while WORKER.jobs:
        drawn.append(torch.rand(()))
    torch.manual_seed(1)
    assert drawn and drawn == [torch.rand(()) for _ in drawn]
    assert who_serves(fast, model, X) == (1, 0)


def test_ctrl_c_ends_the_wait_for_the_builder_and_loses_nothing(held_up):
    fast, model = changed()
    with held_up() as building:
        fast(X)
        building()
        with pytest.raises(KeyboardInterrupt), fxsplit.warm_up():
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert not WORKER.waits and who_serves(fast, model, X) == (1, 0)


_ENDLESS = """
import os, threading, warnings, torch
from fxsplit_backend.targets import OpenVINO

class Endless(OpenVINO):
    def lower(self, region):
        while threading.current_thread() is not threading.main_thread():
            started.set()
            super().lower(region)
        return super().lower(region)

started, model, x = threading.Event(), torch.nn.Linear(8, 8), torch.randn(2, 8)
fast = torch.compile(model, backend="fxsplit", options={"targets": [Endless()], "cache_dir": None})
with torch.no_grad():
    fast(x)
    model.bias.add_(1)
    fast(x)
    started.wait()
    if (child := os.fork()) == 0:
        warnings.simplefilter("ignore")
        import fxsplit_backend
        with fxsplit_backend.warm_up():
            os._exit(not torch.allclose(fast(x), model(x)))
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_process_forks_and_exits_in_the_middle_of_a_build():
    done = subprocess.run(
        [sys.executable, "-c", _ENDLESS], capture_output=True, text=True, timeout=4 * DEADLINE
    )
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr


@pytest.mark.parametrize("engine", [OpenVINO, OnnxRuntime])
def test_any_order_of_calls_writes_and_builds_gives_eagers_results(engine, monkeypatch):
    monkeypatch.setattr(hot_shapes, "_CALLS", 2)
    plain, rng = perceptron(), random.Random(0)
    fast = fxsplit.accelerate(copy.deepcopy(plain), {"targets": [engine()]})
    writes = [
        lambda p: p.mul_(0.9),
        lambda p: p.data.neg_(),
        lambda p: setattr(p, "data", p.data * 1.1),
    ]
    for _ in range(200):
        if (draw := rng.random()) < 0.04:
            name, write = rng.choice(["0.weight", "0.bias", "2.weight"]), rng.choice(writes)
            for model in (plain, fast):
                write(model.get_parameter(name))
        elif draw < 0.1:
            WORKER.join()
        assert_equals_eager(fast, plain, torch.randn(rng.choice([1, 3, 3]), 8))
    fast(X)
    WORKER.join()
    assert who_serves(fast, plain, X) == (1, 0)
