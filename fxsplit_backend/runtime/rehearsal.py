"""Made-up calls, by which `load` has engines built before the first request."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from fxsplit_backend.runtime.piece import HostPiece
from fxsplit_backend.runtime.steps import Schedule

rehearsing_threads: set[int] = set()


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """This thread's calls are made up. They have engines built, and the host computes them.

    So they calibrate, check and time nothing, and no listener hears of them.
    """
    rehearsing_threads.add(thread := threading.get_ident())
    try:
        yield
    finally:
        rehearsing_threads.remove(thread)


def is_rehearsing() -> bool:
    return threading.get_ident() in rehearsing_threads


def rehearse(schedule: Schedule, args: list[Any]) -> Any:
    values = list(args)
    for step in schedule.steps:
        runner, inputs = step.runner, step.take(values)
        if isinstance(runner, HostPiece):
            values += runner.on_host(*inputs)
        else:
            call, _held = runner.call_of(inputs)
            values += runner.on_host(call, inputs)
            runner.builder.prepare(call)
    return schedule.outputs(values)
