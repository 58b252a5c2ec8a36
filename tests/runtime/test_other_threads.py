"""What the rest of a process sees while a piece is lowered and checked."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxsplit_backend as fxsplit
from fxsplit_backend._torch.tracing import tracing, without_modes
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets import Eager, OnnxRuntime, OpenVINO
from tests.spies import assert_equals_eager, compiled, perceptron, served

pytestmark = pytest.mark.usefixtures("no_grad")

X = torch.linspace(-1, 1, 16).view(2, 8)
DEADLINE = 30


def in_another_thread(work, *args):
    """Fails, rather than hangs, if `work` waits for this thread."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(torch.no_grad()(work), *args).result(DEADLINE)
    finally:
        pool.shutdown(wait=False)


class Vendor(Eager):
    freezes_weights = True


def interrupted(engine, stage):
    """A target that has another thread do its `work`, once, as it lowers or as it is checked."""

    class Interrupted(engine):
        work = result = None

        def interrupt(self, now):
            if now == stage and self.work is not None:
                work, self.work = self.work, None
                self.result = in_another_thread(work)

        def lower(self, region):
            self.interrupt("lower")
            run = super().lower(region)
            return lambda *args: self.interrupt("check") or run(*args)

    return Interrupted()


@pytest.fixture(params=["lower", "check"])
def stage(request):
    return request.param


@pytest.fixture(params=[OpenVINO, OnnxRuntime, Vendor])
def meanwhile(request, stage):
    """Runs some work in another thread while a model is lowered again for a changed weight."""
    target, model = interrupted(request.param, stage), perceptron()
    fast = compiled(model, target, on_error="raise")
    fast(X)

    def run(work):
        target.work = work
        model[0].bias.add_(1)
        fast(X)
        WORKER.join()
        with fxsplit.record() as report:
            assert_equals_eager(fast, model, X)
        assert target.work is None and served(report) == (1, 0)
        return target.result

    run.target = target
    return run


def test_another_threads_random_numbers_do_not_repeat(meanwhile):
    assert meanwhile(lambda: torch.randint(2**62, ())) != torch.randint(2**62, ())


def test_another_thread_is_not_told_that_it_is_compiling(meanwhile):
    assert meanwhile(torch.compiler.is_compiling) is False


def test_another_instance_of_the_class_is_lowered_and_served(meanwhile):
    fast = compiled(other := perceptron(), meanwhile.target, on_error="raise")
    torch.testing.assert_close(meanwhile(lambda: fast(X)), other(X))


def test_another_model_is_traced_lowered_and_served(meanwhile):
    fast = compiled(other := nn.Linear(8, 600))
    torch.testing.assert_close(meanwhile(lambda: fast(X)), other(X))


def test_a_call_of_the_same_model_does_not_wait_for_autotuning():
    rival = interrupted(OnnxRuntime, "lower")
    options = {"targets": ["openvino", rival], "autotune": True, "cache_dir": None}
    fast = torch.compile(model := perceptron(), backend="fxsplit", options=options)
    rival.work = lambda: fast(X)
    assert_equals_eager(fast, model, X)
    torch.testing.assert_close(rival.result, model(X))


@contextlib.contextmanager
def counting_multiplications():
    with torch.profiler.profile() as profile:
        yield lambda: sum(event.name == "aten::mul" for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*left a call to the host")
def test_a_piece_that_always_declines_waits_for_no_compile_and_runs_once_on_the_host():
    def hashed(ids):
        return (ids * 31) % 1000

    fast, ids = compiled(hashed, require_full=True), torch.tensor([2**30])
    with fxsplit.record() as report:
        for _ in range(10):
            assert_equals_eager(fast, hashed, ids)
        with counting_multiplications() as count:
            fast(ids)
        with tracing():
            assert in_another_thread(fast, ids) == hashed(ids)
        assert_equals_eager(fast, hashed, torch.tensor([7]))
    assert (count(), served(report)) == (1, (1, 12))


def _export(region):
    return torch.export.export(region.module, region.example_inputs).module()


def _compile(region):
    function = torch.compile(region.module, backend="aot_eager", fullgraph=True)
    function(*region.example_inputs)
    return function


TRACERS = {
    "symbolic_trace": lambda region: torch.fx.symbolic_trace(region.module),
    "make_fx": lambda region: make_fx(region.module)(*region.example_inputs),
    "export": _export,
    "compile": _compile,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_target_may_use_any_of_torchs_tracers_and_leaves_them_as_they_were(tracer):
    class Traces(Vendor):
        lower = staticmethod(TRACERS[tracer])

    fast = compiled(model := perceptron(), Traces(), on_error="raise")
    trace = torch.fx.Tracer.trace  # The first `torch.compile` wraps it.
    with fxsplit.record() as report:
        assert_equals_eager(fast, model, X)
    assert served(report) == (1, 0) and torch.fx.Tracer.trace is trace


def test_targets_may_export_in_several_threads_at_once():
    together = threading.Barrier(3)

    class Exports(Eager):
        def lower(self, region):
            if region.module.get_buffer("weight_0").any():
                together.wait(60)
            return torch.export.export(region.module, region.example_inputs).module()

        freezes_weights = True

    first, *models = (perceptron().requires_grad_(False) for _ in range(4))
    target, x = Exports(), torch.randn(2, 8)
    for weight in first.parameters():
        weight.zero_()
    compiled(first, target, on_error="raise")(x)

    @torch.no_grad()
    def call(model):
        assert_equals_eager(compiled(model, target, on_error="raise"), model, x)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, models))
    assert not torch.compiler.is_compiling()
    assert not torch.compiler.is_exporting()


def test_setting_modes_aside_leaves_another_threads_export_alone():
    class Pausing(nn.Module):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
                pool.submit(stack.enter_context, without_modes()).result()
                y = x.tanh()
                pool.submit(stack.close).result()
            return y

    exported = torch.export.export(Pausing(), (X,), strict=False).module()
    torch.testing.assert_close(exported(-X), -X.tanh())


def test_a_backward_graph_is_planned_while_other_threads_serve():
    other, backward = compiled(lambda x: x.cos()), threading.Event()
    other(X)

    class Traces(Eager):
        def refusal(self, node):
            def traced(x):
                return in_another_thread(other, X) is not None and x

            if backward.is_set():
                torch.fx.symbolic_trace(traced)

    with torch.enable_grad():
        x = X.clone().requires_grad_()
        loss = compiled(lambda x: x.sin().sum(), Traces(), require_full=True)(x)
        backward.set()
        loss.backward()
    torch.testing.assert_close(x.grad, X.cos())
