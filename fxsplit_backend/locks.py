"""A lock that survives `fork`."""

import os
import threading


class ForkSafeLock:
    """`with lock():`. Each process has its own, since a child lacks the thread that held it."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._by_process.setdefault(os.getpid(), threading.RLock())
