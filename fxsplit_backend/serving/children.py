"""Has a forked child do a piece of work, and hands its answer to a function in this process.

A child sees the program as it stood at the fork, and nothing that it changes reaches the program:
not the generators, `is_compiling()` or a KV cache. It has its own GIL, and runs no `__main__`.
"""

import atexit
import contextlib
import gc
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import torch

from fxsplit_backend._torch.threads import keep_process_to_one_thread
from fxsplit_backend.collector import seldom_collecting
from fxsplit_backend.runtime.worker import WORKER

#: A child that computes nothing for so long waits for a lock of a thread that it does not have.
_STALL_SECONDS = 60
#: The program comes first, but a child still gets a quarter of a core from a busy one.
_NICENESS = 5
#: For so long at most, the call that has forked has the cores to itself.
_HEAD_START_MS = 2000

#: The thread that waits for each child, by the child's process id.
running: dict[int, threading.Thread] = {}
_ended: dict[int, threading.Event] = {}


def obstacle() -> str | None:
    """Why this process cannot fork safely."""
    if sys.platform != "linux":
        return "only on Linux can a process be forked safely"
    return "a forked process cannot use CUDA" if torch.cuda.is_initialized() else None


def start(work: Callable[[], bytes], on_end: Callable[[bytes], None]) -> Callable[[], None]:
    """Returns the function that lets the child begin, so that the caller can finish first.

    `on_end` is called in another thread, with no bytes if the child died. Raises OSError.
    """
    (reading, writing), gate = os.pipe(), os.eventfd(0)
    try:
        if (child := os.fork()) == 0:
            _live(work, writing, gate)
    except OSError:
        os.close(reading)
        os.close(gate)
        raise
    finally:
        os.close(writing)

    def begin() -> None:
        os.eventfd_write(gate, 1)
        os.close(gate)

    def wait() -> None:
        try:
            with open(reading, "rb") as pipe:  # Another child may hold the other end open.
                size = int.from_bytes(pipe.read(8))
                answer = pipe.read(size)
            with contextlib.suppress(ChildProcessError):  # The program may reap all children.
                os.waitpid(child, 0)
            ended.set()
            # Beside both the worker and a child, the program's threads would crowd each other.
            for other in list(_ended.values()):
                other.wait()
            on_end(answer if len(answer) == size else b"")
        finally:
            ended.set()
            del running[child], _ended[child]

    ended = _ended[child] = threading.Event()
    running[child] = threading.Thread(target=wait, name="fxsplit-child", daemon=True)
    running[child].start()
    return begin


def join() -> None:
    """Waits for all children, and for the worker, which takes their answers."""
    for thread in list(running.values()):
        thread.join()
    WORKER.join()


def _live(work: Callable[[], bytes], pipe: int, gate: int) -> NoReturn:
    try:
        gc.freeze()  # Collecting would run the program's finalizers, and copy all its pages.
        _let_go({pipe, gate})
        os.nice(_NICENESS)
        poll = select.poll()
        poll.register(gate, select.POLLIN)
        poll.poll(_HEAD_START_MS)
        clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=_watch, args=(os.getppid(), clock), name="fxsplit-watch").start()
        keep_process_to_one_thread()  # So do its engines, which would crowd the program's threads.
        with seldom_collecting():
            answer = work()
        with open(pipe, "wb") as file:
            file.writelines([len(answer).to_bytes(8), answer])
    finally:
        os._exit(0)


def _let_go(own: set[int]) -> None:
    """Of the program's signal handlers, files and connections. Their numbers stay taken."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A Ctrl-C may only cut one answer short.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {*own, nothing}:
        os.dup2(nothing, descriptor)


def _watch(parent: int, clock: int) -> None:
    """The alarm ends the child even if this thread never gets the GIL again."""
    used = None
    while os.getppid() == parent:
        if used != (used := time.clock_gettime_ns(clock)):
            signal.alarm(_STALL_SECONDS)
        time.sleep(0.5)
    os._exit(0)


@atexit.register
def _stop() -> None:
    for child in [child for child, ended in list(_ended.items()) if not ended.is_set()]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)
    os.register_at_fork(after_in_child=_ended.clear)
