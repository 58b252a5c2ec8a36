"""One contender on one case, in a process of its own.

In a shared process the contenders' thread pools would disturb each other, and none would have a
peak memory or a cold first call of its own.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
import torch
from rich.text import Text

from benchmarks import timing
from benchmarks.contenders import CONTENDERS, Job, Work
from benchmarks.models import CASES

_PATIENCE_SECONDS = 900
_EXIT_SECONDS = 3
_STEADYING_SECONDS = 3
_CAUSE_LENGTH = 300

_Request = Literal["first_call", "burst", "finish"]


@dataclass(frozen=True)
class FirstCall:
    seconds: float
    """From the loaded model to a result for every input, so recompiles and exporting count."""
    outputs: list[np.ndarray]


@dataclass(frozen=True)
class Finish:
    peak_bytes: int
    work: Work | None


@dataclass(frozen=True)
class _Failure:
    cause: str


class Worker:
    """The parent's end. After a failure every request returns None, and `failure` says why."""

    def __init__(self, case: str, contender: str, *, verbose: bool = False) -> None:
        self.failure: str | None = None
        # The fork server imports torch and transformers once, which saves seconds a worker. It runs
        # no model, so a worker inherits no thread pool and no compiled code.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._scratch = tempfile.TemporaryDirectory(prefix="fxsplit-benchmark-")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(far_end, case, contender, Path(self._scratch.name), verbose)
        )
        self._process.start()
        far_end.close()

    def first_call(self) -> FirstCall | None:
        return self._ask("first_call")

    def burst(self) -> float | None:
        """Seconds a call, as a mean over the case's inputs."""
        return self._ask("burst")

    def finish(self) -> Finish | None:
        return self._ask("finish")

    def close(self) -> None:
        self._connection.close()
        self._process.join(_EXIT_SECONDS)
        if self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for compiler in psutil.Process(self._process.pid).children(recursive=True):
                    compiler.kill()
            self._process.kill()
        self._process.join()
        self._scratch.cleanup()

    def _ask(self, request: _Request) -> Any:
        if self.failure is not None:
            return None
        try:
            self._connection.send(request)
            if self._connection.poll(_PATIENCE_SECONDS):
                reply = self._connection.recv()
            else:
                reply = _Failure(f"no answer in {_PATIENCE_SECONDS} s")
        except (EOFError, ConnectionError):
            self._process.join()
            reply = _Failure(f"the process died with exit code {self._process.exitcode}")
        if isinstance(reply, _Failure):
            self.failure = reply.cause
            self.close()
            return None
        return reply


class _Measurement:
    def __init__(self, case: str, contender: str, scratch: Path) -> None:
        chosen = CASES[case]
        self._job = Job(chosen.load().eval(), chosen.inputs(), chosen.dynamic, scratch)
        self._prepare = CONTENDERS[contender]

    def first_call(self) -> FirstCall:
        start = time.perf_counter()
        self._runner = self._prepare(self._job)
        outputs = [output.numpy().copy() for output in self._outputs()]
        seconds = time.perf_counter() - start
        calls = [partial(self._runner.call, *inputs) for inputs in self._job.inputs]
        timing.make_steady(calls, _STEADYING_SECONDS)
        return FirstCall(seconds, outputs)

    def burst(self) -> float:
        return timing.burst(lambda: list(self._outputs())) / len(self._job.inputs)

    def finish(self) -> Finish:
        # Read first, because measuring the work may run the model in eager.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Finish(peak * (1 if sys.platform == "darwin" else 1024), self._runner.measure_work())

    def _outputs(self) -> Iterator[torch.Tensor]:
        return (self._runner.call(*inputs) for inputs in self._job.inputs)


def _serve(connection: Connection, case: str, contender: str, scratch: Path, verbose: bool) -> None:
    if not verbose:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
            os.dup2(nowhere.fileno(), sys.stderr.fileno())
    _empty_caches(scratch)
    try:
        measurement = _Measurement(case, contender, scratch)
        with torch.no_grad():
            for request in _requests(connection):
                connection.send(getattr(measurement, request)())
    except Exception as error:
        traceback.print_exc()
        connection.send(_Failure(_cause(error)))


def _requests(connection: Connection) -> Iterator[_Request]:
    with suppress(EOFError):
        while True:
            yield connection.recv()


def _empty_caches(scratch: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache folder is.
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)


def _cause(error: BaseException) -> str:
    """The innermost error on one line, since exporters wrap theirs in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = " ".join(Text.from_ansi(str(error)).plain.split())
    if len(message) > _CAUSE_LENGTH:
        message = f"{message[: _CAUSE_LENGTH // 2]} ... {message[-_CAUSE_LENGTH // 2 :]}"
    return f"{type(error).__name__}: {message}"
