"""Has Python's garbage collector make fewer passes while a graph's many objects are made.

A full pass goes through all that torch and transformers have imported, and stops every thread for
tenths of a second.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

from fxsplit_backend.locks import ForkSafeLock

#: Only the youngest objects are looked at.
_THRESHOLDS = 20_000, 1 << 30, 1 << 30

_lock = ForkSafeLock()
#: The program's thresholds, once for each block that is open.
_usual: list[tuple[int, ...]] = []


@contextlib.contextmanager
def seldom_collecting(*, catches_up: bool = True) -> Iterator[None]:
    """Unless it `catches_up`, what is left at the end counts as old, and brings on no full pass."""
    process = os.getpid()
    with _lock():
        _usual.append(_usual[0] if _usual else gc.get_threshold())
        if _usual[0][0]:  # 0 is the program's way to turn it off.
            gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        if not (catches_up or gc.get_freeze_count()):
            gc.freeze()
            gc.unfreeze()
        with _lock():
            if process == os.getpid():
                _close(1)


def _close(count: int) -> None:
    if len(_usual) == count > 0 and gc.get_threshold()[:2] == _THRESHOLDS[:2]:
        gc.set_threshold(*_usual[0])
    del _usual[:count]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _close(len(_usual)))
