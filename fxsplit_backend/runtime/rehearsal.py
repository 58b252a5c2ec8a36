"""Calls that nobody waits for, by which engines are built before the first request."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend.graph.values import acts_on_the_world, is_opaque, is_random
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


def build_ahead(schedule: Schedule, args: Sequence[Any], checks: bool) -> bool:
    """Goes through a copy of a call in the worker, and queues the builds that its pieces need.

    Returns whether it needed none. It stops at a piece whose running anyone could notice.
    With `checks`, engines that are ready are checked at other sizes.
    """
    values, is_ready = list(args), True
    due = [step for step in schedule.steps if not isinstance(step.runner, HostPiece)]
    for step in schedule.steps:
        runner, inputs, nodes = step.runner, step.take(values), step.piece.nodes
        if not due or any(is_opaque(n) or acts_on_the_world(n) or is_random(n) for n in nodes):
            break
        if isinstance(runner, HostPiece):
            # The program may give a weight other memory meanwhile.
            values += runner.on_host(*(x.detach() if torch.is_tensor(x) else x for x in inputs))
            continue
        due.remove(step)
        call, _held = runner.call_of(inputs)
        if runner.builder.build_ahead(call):
            for_the_host(runner.core.module)  # This is slow the first time, as the engine is.
            values += runner.run(inputs)[0]
            if checks:
                runner.builder.check_ahead(call, batches=False)
        else:
            is_ready = False
            values += runner.on_host(call, inputs) if due else ()
    return is_ready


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
