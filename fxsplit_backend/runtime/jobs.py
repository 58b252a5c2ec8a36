"""Decides whether a piece's building happens inside a call or beside it, and runs it there."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import Declined, FxsplitError
from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.table import Table
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets.threads import within_quota


class Order(NamedTuple):
    """What a job works on. Once `was_written` says so of the weights, its engine is void."""

    table: Table
    call: Call
    was_written: Callable[[], bool]
    is_awaited: bool


#: Returns why the call that waits for it gets no engine, if that needs telling.
Job = Callable[[Order], Declined | None]


class Jobs:
    """Belongs to one piece. `error` is from the background, and for the next call to raise."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.error: Exception | None = None

    @functools.cached_property
    def _may_be_background(self) -> bool:
        """Not if a check would draw random numbers, act on the world or use a device."""
        core, nodes = self._core, self._core.module.graph.nodes
        is_quiet = core.is_repeatable and not core.generators
        is_quiet &= core.abilities.builds_in_background
        return is_quiet and all(tensor.is_cpu for node in nodes for tensor in tensors_of(node))

    def has(self, job: Job, table: Table) -> bool:
        return (table, job) in WORKER.jobs

    def can_skip_waiting(self, table: Table, call: Call) -> bool:
        is_possible = not (WORKER.waits or table.needs_a_call) and self._may_be_background
        return is_possible and self._core.can_copy(call)

    def do(self, job: Job, table: Table, call: Call, *, waits: bool) -> Declined | None:
        """Runs the job now if the call `waits` or has to. Else the worker gets the call's copy."""
        if self.has(job, table) and not (waits or WORKER.waits):
            return None
        with without_modes(), contextlib.ExitStack() as pins:
            if waits or not self.can_skip_waiting(table, call):
                with WORKER.hurried(), table.lock():
                    self._core.interrupted += 1
                    why = within_quota(job)(Order(table, call, self._core.watch_writes(call), True))
                    table.needs_a_call = False
                    return why
            if copy := self._core.copy_of(call, pins):
                order = Order(table, copy, self._core.watch_writes(call, passively=True), False)
                WORKER.submit(
                    (table, job), functools.partial(self._run, job, order, pins.pop_all())
                )
        return None

    def _run(self, job: Job, order: Order, pins: contextlib.ExitStack) -> None:
        """What goes wrong here is tried again inside a call, where it shows."""
        try:
            with pins, torch.no_grad(), order.table.lock():
                if not order.call.binding.stale and within_quota(job)(order) is not None:
                    order.table.needs_a_call = True
        except Exception as error:  # Such as eager's own for a bad input, which its caller has had.
            order.table.needs_a_call = True
            if isinstance(error, FxsplitError | Warning):
                self.error = error
