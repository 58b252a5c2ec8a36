"""What an engine's exit hook waits for."""

import threading
import time

from fxsplit_backend.targets.ir_target import process


def test_a_thread_between_two_calls_is_stopped_before_the_next_exit_hook(monkeypatch):
    monkeypatch.setattr(process, "_GRACE_SECONDS", 60)
    engine, served, steps = process.EngineProcess("engine"), threading.Event(), []

    def serve():
        with engine:
            steps.append("first call")
        served.set()
        while engine.is_open:
            time.sleep(0.001)
        time.sleep(0.05)
        steps.append("guards")
        with engine:
            steps.append("second call")

    threading.Thread(target=serve, daemon=True).start()
    served.wait()
    engine._drain()
    assert steps == ["first call", "guards"]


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
