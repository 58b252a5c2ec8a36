"""What a server does to a compiled model, on both engines."""

import copy
import io
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import fxsplit_backend as fxsplit
from fxsplit_backend._torch.tracing import tracing
from fxsplit_backend.targets import OpenVINO
from tests.spies import Spy, assert_equals_eager, compiled, perceptron, served

X = torch.linspace(-1, 1, 16).view(2, 8)
DEADLINE = 60

on_both_engines = pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def in_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(torch.no_grad()(work), range(count), timeout=DEADLINE))


@on_both_engines
@pytest.mark.usefixtures("waiting")
def test_eight_threads_make_first_calls_of_two_models_at_many_shapes(engine):
    models, start = [perceptron(), perceptron()], threading.Barrier(8)
    fast = [compiled(model, engine) for model in models]

    def serve(thread):
        start.wait(DEADLINE)
        for call in range(25):
            x = torch.randn(1 + (thread + call) % 5, 8)
            assert_equals_eager(fast[thread % 2], models[thread % 2], x)

    with fxsplit.record() as report:
        in_threads(8, serve)
    engine_calls, host_calls = served(report)
    assert (engine_calls, host_calls) == (8 * 25, 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_eight_first_calls_at_once_lower_one_engine(dynamic):
    model, spy, start = perceptron(), Spy(), threading.Barrier(8)

    def scaled(x):
        return model(x) * torch.tensor([1.0, 2.0, 3.0, 4.0])

    fast = torch.compile(scaled, backend="fxsplit", dynamic=dynamic, options={"targets": [spy]})

    def serve(thread):
        start.wait(DEADLINE)
        assert_equals_eager(fast, scaled, X + thread)

    # In torch 2.11, a thread that returns puts this setting back for those that are still tracing.
    steady = torch._dynamo.config.patch(assume_static_by_default=not dynamic)
    with steady, fxsplit.record() as report:
        in_threads(8, serve)
    assert served(report) == (8, 0)
    assert len(spy.lowered) == len(report.to_dict()["graphs"]) == 1


def test_racing_first_calls_leave_room_for_new_shapes():
    model, start = perceptron(), threading.Barrier(8)
    fast = compiled(model, "openvino")

    def serve(thread):
        start.wait(DEADLINE)
        assert_equals_eager(fast, model, X)

    in_threads(8, serve)
    with fxsplit.record() as report:
        for shape in [(9, 8), (1, 8), (2, 3, 8)]:
            assert_equals_eager(fast, model, torch.randn(shape))
    assert served(report) == (3, 0)


def test_a_guard_that_fails_on_every_request_still_meets_the_recompile_limit():
    def tagged(x, request):
        return x * 2, request.upper()

    fast = torch.compile(tagged, backend="fxsplit")
    fast(X, "warm-up")
    with fxsplit.record() as report:
        in_threads(1, lambda thread: [fast(X, f"request {i}") for i in range(20)])
    assert served(report) == (7, 0)


def test_threads_do_not_share_graphs_that_differ_only_in_a_constant():
    def scaled(x, factors):
        return x * torch.tensor(factors)

    fast = torch.compile(scaled, backend="fxsplit", dynamic=False)
    assert_equals_eager(fast, scaled, X[:, :2], [1.0, 2.0])
    in_threads(1, lambda thread: assert_equals_eager(fast, scaled, X[:, :2], [1.0, 3.0]))


@on_both_engines
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.usefixtures("waiting")
def test_weights_are_swapped_between_requests_under_load(engine, assign):
    fast = compiled(model := perceptron(), engine)
    between_rounds = threading.Barrier(
        4, action=lambda: model.load_state_dict(perceptron().state_dict(), assign=assign)
    )

    def serve(thread):
        try:
            for _ in range(10):
                between_rounds.wait(DEADLINE)
                for _ in range(3):
                    assert_equals_eager(fast, model, X + thread)
        except Exception:
            between_rounds.abort()
            raise

    with fxsplit.record() as report:
        in_threads(4, serve)
    assert served(report) == (120, 0)


@on_both_engines
@pytest.mark.filterwarnings("ignore:.*a weight was written")
@pytest.mark.filterwarnings("ignore:.*another thread wrote to an input or a weight")
def test_a_swap_in_the_middle_of_requests_leaves_nothing_stale(engine):
    fast, done = compiled(model := perceptron(256), engine), threading.Event()
    fast(X)

    def work(thread):
        if thread > 0:
            while not done.is_set():
                fast(X)
            return
        try:
            for _ in range(30):
                model.load_state_dict(perceptron(256).state_dict())
                assert_equals_eager(fast, model, X)
        finally:
            done.set()

    in_threads(3, work)


class Features(Dataset):
    def __init__(self, extract):
        self.extract = extract

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with torch.no_grad():
            return self.extract(X + index)


@on_both_engines
def test_dataloader_workers_run_a_model_that_was_compiled_before_the_fork(engine):
    fast = compiled(model := perceptron(), engine)
    fast(X)
    loader = DataLoader(
        Features(fast), None, num_workers=2, timeout=DEADLINE, multiprocessing_context="fork"
    )
    with fxsplit.record() as report:
        for index, features in enumerate(loader):
            torch.testing.assert_close(features, model(X + index))
            assert_equals_eager(fast, model, X)
    assert served(report) == (4, 0)


@on_both_engines
def test_a_child_is_served_although_another_thread_was_compiling_at_the_fork(engine):
    fast = compiled(model := perceptron(), engine)
    holding, forked = threading.Event(), threading.Event()
    fast(X)

    def compile_slowly():
        with tracing():
            holding.set()
            forked.wait(DEADLINE)

    def in_child():
        torch.set_num_threads(1)  # torch's own OpenMP pool does not survive a fork.
        model[0].bias.add_(1)
        with fxsplit.record() as report:
            assert_equals_eager(fast, model, X)
            assert_equals_eager(fast, model, X[:1])  # A new shape needs Dynamo's lock.
        assert sum(served(report)) == 2

    threading.Thread(target=compile_slowly).start()
    holding.wait(DEADLINE)
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    forked.set()
    child.join(DEADLINE)
    assert child.exitcode == 0


@pytest.mark.parametrize("stage", ["refusal", "lower", "run"])
def test_a_retry_after_ctrl_c_runs_on_the_engine(stage):
    pending = [stage]

    def interrupt(now):
        if now in pending:
            pending.clear()
            signal.raise_signal(signal.SIGINT)

    class Interrupted(OpenVINO):
        def refusal(self, node):
            interrupt("refusal")
            return super().refusal(node)

        def lower(self, region):
            interrupt("lower")
            engine = super().lower(region)
            return lambda *args: interrupt("run") or engine(*args)

    fast = compiled(model := perceptron(), Interrupted())
    with pytest.raises(KeyboardInterrupt):
        fast(X)
    assert not torch.compiler.is_compiling()
    with fxsplit.record() as report:
        in_threads(1, lambda thread: assert_equals_eager(fast, model, X))
        assert_equals_eager(fast, model, X)
    assert served(report) == (2, 0)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("target", ["onnxruntime", OpenVINO], ids=["a name", "an instance"])
@pytest.mark.usefixtures("waiting")
def test_a_copy_of_a_compiled_model_runs_with_its_own_weights(duplicate, target):
    fast = compiled(model := perceptron(), target if isinstance(target, str) else target())
    before = fast(X)
    twin = duplicate(fast)
    model[0].weight.mul_(2)
    with fxsplit.record() as report:
        torch.testing.assert_close(twin(X), before)
        assert_equals_eager(fast, model, X)
        next(twin.parameters()).mul_(2)
        torch.testing.assert_close(twin(X), fast(X))
    assert served(report) == (4, 0)
