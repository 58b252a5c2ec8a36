"""What an engine needs of the process: its environment, care at a fork and at exit, its heap."""

import atexit
import contextlib
import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxsplit_backend.errors import Declined

#: How long an exit waits for a daemon thread that is between two calls. It may be idle for good.
_GRACE_SECONDS = 0.2


class EngineProcess:
    """`with process:` goes round every use of one engine.

    A forked child has the engine's objects without its threads: using or destroying them hangs. And
    a daemon thread that comes back from the engine while Python exits aborts the process.
    """

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._closed: str | None = None
        self._inside: list[None] = []
        self._owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._callers: set[int] = set()
        atexit.register(_AfterAllExitHooks(self._drain))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    @property
    def is_open(self) -> bool:
        return self._closed is None

    def adopt(self, owner: Any) -> None:
        """`owner` holds objects of the engine, and must never be freed in a forked child."""
        self._owners.add(owner)

    def __enter__(self) -> None:
        self._callers.add(threading.get_ident())
        self._inside.append(None)
        if self._closed is not None:
            self._inside.pop()
            if threading.current_thread().daemon and self._closed == _EXITING:
                self._callers.discard(threading.get_ident())
                threading.Event().wait()  # For good: nothing waits for it any more.
            raise Declined(self._closed)

    def __exit__(self, *_exception: object) -> None:
        self._inside.pop()

    def _forked(self) -> None:
        if self._callers:
            self._inside = []
            self._closed = (
                f"this process was forked after {self._engine} had started its threads "
                "(start workers with 'spawn', or make the first call after the fork)"
            )
            for owner in list(self._owners):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))

    def _drain(self) -> None:
        self._closed = self._closed or _EXITING
        while self._inside:
            time.sleep(0.001)
        # Between two calls a thread is in PyTorch's operators, where it would abort as well.
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._has_daemon_callers() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _has_daemon_callers(self) -> bool:
        return any(t.daemon and t.ident in self._callers for t in threading.enumerate())


_EXITING = "Python is exiting"


class _AfterAllExitHooks:
    """An exit hook whose action waits until Python drops it, which is after the last hook has run.

    The program's own hooks may still need a daemon thread that calls a model.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_exiting = action, False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:  # A child of multiprocessing may drop its parent's hooks unrun.
            self._action()


@contextlib.contextmanager
def default_in_environment(variable: str, value: str) -> Iterator[None]:
    """For a setting that an engine reads once, and only from there. The user's own value stays."""
    is_unset = variable not in os.environ
    os.environ.setdefault(variable, value)
    try:
        yield
    finally:
        if is_unset:
            del os.environ[variable]


@functools.cache
def has_vnni() -> bool:
    """Whether the CPU sums products of bytes in 32 bits, as Arm's always do."""
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_vnni") or found.get("avx_vnni") or not found.get("sse2"))
