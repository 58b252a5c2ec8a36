"""Decides whether a piece's building happens inside a call or beside it, and runs it there."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from fxsplit_backend._torch.tracing import MustNotTrace, without_modes
from fxsplit_backend.errors import Declined, FxsplitError
from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.progress import waiting
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.table import Table
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.targets.threads import within_quota

_log = logging.getLogger(__name__)


class Task(NamedTuple):
    """What a job works on. Once `was_written` says so of the weights, its engine is void."""

    table: Table
    call: Call
    was_written: Callable[[], bool]
    is_in_the_call: bool


#: Returns why the call gets no engine, if that needs telling.
Job = Callable[[Task], Declined | None]


class Jobs:
    """Runs one piece's jobs. `error` is from the background, and for the next call to raise."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.error: Exception | None = None

    def do(self, job: Job, table: Table, call: Call, *, waits: bool) -> Declined | None:
        """Has a job done that calls need: now if this one `waits`, or if the worker cannot."""
        if not (waits or WORKER.waits or table.needs_a_call) and self.offer(job, table, call, True):
            return None
        core, why_now = self._core, "a new kind of call" if table.has_served else "its first call"
        shown = waiting(f"building {core}", why_now, is_shown=core.options.progress)
        with shown, without_modes(), WORKER.without_pauses(), table.lock():
            core.interrupted += 1
            why = within_quota(job)(Task(table, call, core.watch_writes(call), True))
            table.needs_a_call = False
            return why

    def offer(self, job: Job, table: Table, call: Call, is_needed: bool = False) -> bool:
        """Gives the worker a job, with a copy of the call. Returns False if it cannot take it."""
        core = self._core
        if (table, job) in WORKER.jobs:
            return True
        with without_modes(), contextlib.ExitStack() as pins:
            if not (self._is_invisible and core.can_copy(call)):
                return False
            if not call.binding.shows_writes(call.inputs):
                return not call.binding.doubts  # New marks soon count, and a later call asks again.
            if (copy := core.copy_of(call, pins)) is None:
                return True  # The weights have just gone.
            task = Task(table, copy, core.watch_writes(call, passively=True), False)
            run = functools.partial(self._run, job, task, pins.pop_all(), is_needed)
            return WORKER.submit((table, job), run)

    @functools.cached_property
    def _is_invisible(self) -> bool:
        """Whether a build and its check draw no random number, have no effect and use no GPU."""
        core, nodes = self._core, self._core.module.graph.nodes
        is_quiet = core.is_repeatable and not core.generators
        is_quiet &= core.abilities.builds_in_background
        return is_quiet and all(tensor.is_cpu for node in nodes for tensor in tensors_of(node))

    def _run(self, job: Job, task: Task, pins: contextlib.ExitStack, is_needed: bool) -> None:
        """Runs it in the worker. If one that is needed fails here, a call has to do it."""
        try:
            with pins, torch.no_grad(), task.table.lock():
                if task.call.binding.stale or within_quota(job)(task) is None:
                    return
        except (FxsplitError, Warning) as error:
            self.error = error
        except (Exception, MustNotTrace):  # Such as eager's for a bad input, which its caller had.
            _log.info("%s could not be built in the background", self._core, exc_info=True)
        task.table.needs_a_call |= is_needed
