import gc
import shutil
import signal

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import progress
from fxsplit_backend.files.cache import default_folder
from fxsplit_backend.files.private import private_folder
from fxsplit_backend.ir import passes, verifier
from fxsplit_backend.report import whole_call
from fxsplit_backend.runtime import trials
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.serving import children
from fxsplit_backend.serving import race as call_race
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.tuning import hot_shapes, race


def pytest_collection_finish():
    """Otherwise the collector keeps going through all that torch and transformers have imported."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    # In torch 2.11, threads that overlap in a call leave its `dynamic` and its `fullgraph` set for
    # the whole process.
    if hasattr(frames := torch._C._dynamo.eval_frame, "set_eval_frame_override"):
        frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
    with torch._dynamo.config.patch(assume_static_by_default=True, automatic_dynamic_shapes=True):
        yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _verified_after_every_pass(monkeypatch):
    """A raised error would only become a refusal or a fault, which a test may expect."""
    problems = []

    def verify(stage, program):
        try:
            verifier.verify(stage, program)
        except verifier.InvalidProgram as problem:
            problems.append(str(problem))

    monkeypatch.setattr(passes, "OBSERVERS", [verify])
    yield
    assert not problems, problems[0]


@pytest.fixture(autouse=True)
def _no_plan_depends_on_a_timing(monkeypatch):
    monkeypatch.setattr(race, "_LONG", -1)
    monkeypatch.setattr(race, "_NEAR_PEAK", -1)
    monkeypatch.setattr(call_race, "_LONG", -1)
    monkeypatch.setattr(trials, "_BRIEF", 1e9)
    monkeypatch.setattr(hot_shapes, "_CALLS", 10**9)
    monkeypatch.setattr(whole_call, "_STEADY_CALLS", ())  # Its repeats would add to counts.


@pytest.fixture(autouse=True)
def _no_build_outlives_its_test(monkeypatch):
    yield
    WORKER.join()


@pytest.fixture
def waiting():
    """Each call waits for the engine that it needs, as in a warm-up."""
    with WORKER.waiting():
        yield


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """Subprocesses inherit it too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_trace_outlives_its_test(_own_cache_folder):
    """A test that ran earlier must not spare a later one its tracing."""
    folder = private_folder(default_folder())
    yield
    children.join()
    if folder is not None:
        shutil.rmtree(folder.path, ignore_errors=True)


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_interrupts():
    """A shell's background jobs start with it ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def told(monkeypatch, caplog):
    """Every wait counts as a long one. Gives the lines that have been logged so far."""
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    return lambda: [r.getMessage() for r in caplog.records if r.name == progress.__name__]


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def openvino_programs(monkeypatch):
    """Those that OpenVINO is given to compile."""
    found, usual = [], OpenVINO.compile

    def noting(target, program, entry):
        found.append(program)
        return usual(target, program, entry)

    monkeypatch.setattr(OpenVINO, "compile", noting)
    return found


@pytest.fixture
def mlp():
    layers = [m for _ in range(8) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(*layers).eval()


@pytest.fixture
def run():
    """Compiles afresh and calls once. Returns the result and the report's pieces."""

    def compile_and_call(model, *inputs, mode=None, **options):
        torch.compiler.reset()
        settings = {"mode": mode, "options": options or None, "dynamic": False}
        fast = torch.compile(model, backend="fxsplit", **settings)
        with fxsplit.record() as report:
            result = fast(*inputs)
        return result, [p for graph in report.to_dict()["graphs"] for p in graph["pieces"]]

    return compile_and_call
