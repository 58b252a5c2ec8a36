"""What an engine's exit hook waits for."""

import subprocess
import sys
import threading
import time

import pytest

from fxsplit_backend.targets.ir_target import process


def test_a_thread_between_two_calls_is_stopped_before_python_ends(monkeypatch):
    monkeypatch.setattr(process, "_GRACE_SECONDS", 60)
    engine, served, steps = process.EngineProcess("engine"), threading.Event(), []

    def serve():
        with engine:
            steps.append("first call")
        served.set()
        while engine.is_open:
            time.sleep(0.001)
        time.sleep(0.05)
        steps.append("between")
        with engine:
            steps.append("second call")

    threading.Thread(target=serve, daemon=True).start()
    served.wait()
    engine._drain()
    assert steps == ["first call", "between"]


def test_an_idle_thread_does_not_keep_the_process_alive():
    engine, served, request = process.EngineProcess("engine"), threading.Event(), threading.Event()

    def serve():
        with engine:
            served.set()
        request.wait()

    (worker := threading.Thread(target=serve, daemon=True)).start()
    served.wait()
    engine._drain()
    assert worker.is_alive() and not engine.is_open
    request.set()


FLUSHES_AT_EXIT = """
import atexit, queue, sys, threading

requests = queue.Queue()

def flush():
    for rows in range(3):
        requests.put(rows)
    requests.join()
    print(len(graphs), "graph,", len(calls), "calls on the engine")

if sys.argv[1] == "before torch is imported":
    atexit.register(flush)
import torch
from fxsplit_backend.backend import backend
from fxsplit_backend.targets import OnnxRuntime, OpenVINO
if sys.argv[1] == "before the first call":
    atexit.register(flush)

class Counted({"openvino": OpenVINO, "onnxruntime": OnnxRuntime}[sys.argv[2]]):
    def lower(self, region):
        engine = super().lower(region)
        return lambda *args: (engine(*args), calls.append(None))[0]

def counting(graph, inputs):
    graphs.append(graph)
    return backend(graph, inputs, options={"targets": [Counted()], "progress": False})

@torch.no_grad()
def serve():
    while True:
        x = torch.full((2, 8), float(requests.get()))
        torch.testing.assert_close(fast(x), model(x))
        requests.task_done()

model, graphs, calls = torch.nn.Linear(8, 8), [], []
fast = torch.compile(model, backend=counting)
threading.Thread(target=serve, daemon=True).start()
requests.put(0)
requests.join()
"""


@pytest.mark.parametrize(
    ("when", "engine"),
    [("before the first call", "openvino"), ("before torch is imported", "onnxruntime")],
)
@pytest.mark.slow
def test_an_exit_hook_may_flush_a_queue_through_a_daemon_thread(when, engine):
    command = [sys.executable, "-c", FLUSHES_AT_EXIT, when, engine]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "1 graph, 4 calls on the engine\n"


def test_an_exit_waits_for_a_call_that_is_inside_the_engine():
    engine, inside, steps = process.EngineProcess("engine"), threading.Event(), []

    def serve():
        with engine:
            inside.set()
            time.sleep(2 * process._GRACE_SECONDS)
            steps.append("returned")

    threading.Thread(target=serve, daemon=True).start()
    inside.wait()
    engine._drain()
    assert steps == ["returned"]
