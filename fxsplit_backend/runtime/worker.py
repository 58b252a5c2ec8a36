"""The one thread in which engines are built while requests are served."""

import atexit
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from types import FrameType

from fxsplit_backend._torch.tracing import MustNotTrace, without_tracing

#: A thread that wants the GIL waits 5 ms for it, and a call in eager wants it after each operator.
#: So the worker runs for a slice, and then pauses until that is its share of the time.
_SLICE, _SHARE, _LONGEST_PAUSE = 0.002, 0.2, 0.05
#: If no other thread has computed in the pauses for a while, slices and pauses are this long. The
#: system may add up their time only at each of its ticks.
_LONE_SLICE, _LONE_PAUSE = 0.05, 0.015
_NAME = "fxsplit-builder"


class _Cancelled(BaseException):
    """Python is exiting."""


class Worker:
    """Runs jobs in order. Its thread lives only while there are any."""

    def __init__(self) -> None:
        self._start_afresh()
        #: The open `waiting` blocks.
        self.waits: list[None] = []
        self._is_exiting = False
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        #: By their keys. The first is under way.
        self.jobs: dict[Hashable, Callable[[], object]] = {}
        self._changed = threading.Condition()
        self._waiters: list[None] = []
        #: A job may enter contexts here, which are left once no job is.
        self.until_idle = contextlib.ExitStack()

    def submit(self, key: Hashable, job: Callable[[], object]) -> bool:
        """Queues a job, unless one has this key. Returns False if no thread can run it."""
        with self._changed, contextlib.suppress(RuntimeError):
            if not self._is_exiting:
                if not self.jobs:
                    threading.Thread(target=self._work, name=_NAME, daemon=True).start()
                self.jobs.setdefault(key, job)
                return True
        return False

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Inside, calls from any thread wait for all that they need built."""
        self.waits.append(None)
        try:
            yield
        finally:
            self.waits.pop()

    @contextlib.contextmanager
    def without_pauses(self) -> Iterator[None]:
        """Inside, the worker makes no pauses, since someone waits for it."""
        (waiters := self._waiters).append(None)
        try:
            yield
        finally:
            waiters.pop()

    def join(self) -> None:
        """Waits until no job is left."""
        with self.without_pauses(), self._changed:
            self._changed.wait_for(lambda: not self.jobs)

    def _work(self) -> None:
        while True:
            with self._changed:
                key = next(iter(self.jobs), None)  # A Ctrl-C may have cut `submit` short.
            with contextlib.suppress(_Cancelled):
                if key is not None and not self._is_exiting:
                    self._run(self.jobs[key])
            with self._changed:
                self.jobs.pop(key, None)
                key = None  # It may hold an engine.
                if not self.jobs:
                    self.until_idle.close()
                    return self._changed.notify_all()

    def _run(self, job: Callable[[], object]) -> None:
        resumed, used, length = time.perf_counter(), time.thread_time(), _SLICE
        quiet = 0.0

        def on_each_function_call(frame: FrameType, _event: str, _arg: object) -> None:
            nonlocal resumed, used, length, quiet
            if (elapsed := time.perf_counter() - resumed) > length:
                if self._is_exiting and not frame.f_code.co_name.startswith("__"):
                    # Raising ends the tracing, and a weak reference's callback would swallow it.
                    sys.setprofile(lambda *_: sys.settrace(on_each_function_call))
                    resumed = time.perf_counter()
                    raise _Cancelled
                pause = (time.thread_time() - used) / _SHARE - elapsed
                if pause > 0 and not self._waiters:
                    pause = min(pause, _LONGEST_PAUSE) if length == _SLICE else _LONE_PAUSE
                    before = time.process_time()
                    time.sleep(pause)
                    quiet = quiet + pause if time.process_time() - before < pause / 10 else 0
                    length = _LONE_SLICE if quiet >= _LONE_SLICE else _SLICE
                resumed, used = time.perf_counter(), time.thread_time()

        sys.settrace(on_each_function_call)
        try:
            with without_tracing():
                job()
        except (Exception, MustNotTrace):
            logging.getLogger(__name__).exception("fxsplit failed in the background")
        finally:
            sys.setprofile(None)
            sys.settrace(None)

    def _stop(self) -> None:
        """A thread that comes back from torch or an engine during shutdown aborts the process."""
        self._is_exiting = True
        self.join()


WORKER = Worker()
