"""`on_miss="background"`: a child traces a frame while eager serves it.

The worker then proves the child's trace on a snapshot of the frame, and has its engines built.
Only then does the model get the trace, so no call waits for any of that.
"""

import contextlib
import functools
import logging
import os
import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxsplit_backend._torch import frames, pins
from fxsplit_backend._torch.tracing import MustNotTrace, dynamos_lock
from fxsplit_backend.collector import seldom_collecting
from fxsplit_backend.frontend.bytecode import key_of
from fxsplit_backend.options import Options
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.serving import children
from fxsplit_backend.serving.snapshots import Snapshot, kind_of
from fxsplit_backend.serving.tracer import Candidate, Outcome
from fxsplit_backend.storage.kept import keep

#: A prompt's and a step's.
_MOST_CHILDREN = 2
#: A child may fail on a bad input, on which eager fails too.
_MOST_FAILURES = 2
#: Each round of building may lead to another, as when an engine is at fault.
_MOST_ROUNDS = 3

_log = logging.getLogger(__name__)
#: Not empty while the worker has Dynamo's lock, for which each call that misses would wait.
proving: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=proving.clear)


class NoChild(Exception):
    """Says why a frame cannot be left to a child."""


def is_idle() -> bool:
    """Whether no child and no job is under way."""
    return not (children.running or WORKER.jobs)


#: Is given the snapshot, the outcome with its trace, and why no earlier trace fitted.
OnReady = Callable[[frames.Frame, Outcome, str], None]
_DIED = Outcome(obstacle="the process that traced it has died", is_lasting=False)


class Background:
    """For one model, which says whether a trace for a frame still `is_needed`."""

    def __init__(
        self, options: Options, is_needed: Callable[[frames.Frame], bool], on_ready: OnReady
    ) -> None:
        self._options, self._is_needed, self._on_ready = options, is_needed, on_ready
        #: The kinds of frame that a child has, each with the process that waits for it.
        self._pending: set[tuple[int, Hashable]] = set()
        self._failures, self._obstacles = Counter[Hashable](), dict[Hashable, str]()

    def start(
        self,
        frame: frames.Frame,
        work: Callable[[], tuple[Outcome, str]],
        call: contextlib.ExitStack,
    ) -> bool:
        """Has a child do `work` once the `call` has ended. Returns whether one was started now.

        Raises NoChild.
        """
        kind = key_of(frame.f_code), kind_of(dict(frame.f_locals))
        if obstacle := self._obstacles.get(kind) or children.obstacle():
            raise NoChild(obstacle)
        # The worker may hold a lock that the child would need. A later call will ask again.
        is_busy = WORKER.jobs or len(children.running) >= _MOST_CHILDREN
        if (own := (os.getpid(), kind)) in self._pending or is_busy:
            return False
        snapshot = Snapshot(frame)

        def on_end(answer: bytes) -> None:
            WORKER.submit(own, functools.partial(self._arrive, kind, snapshot, answer))
            self._pending.discard(own)

        self._pending.add(own)
        try:
            call.callback(children.start(lambda: pickle.dumps(work()), on_end))
        except OSError as error:
            self._pending.discard(own)
            raise NoChild(f"no process could be started ({error.strerror})") from None
        return True

    def _arrive(self, kind: Hashable, frame: Snapshot, answer: bytes) -> None:
        WORKER.until_idle.enter_context(seldom_collecting(catches_up=False))
        outcome, cause = pickle.loads(answer) if answer else (_DIED, "")
        if outcome.skipped is not None:
            self._on_ready(frame, outcome, cause)
        elif outcome.kept is None:
            self._fail(kind, outcome.obstacle or "Dynamo has declined it", outcome.is_lasting)
        else:
            try:
                if self._prove(frame, outcome, cause):
                    del self._failures[kind]
                else:  # If that recurs, a snapshot lacks what makes the call miss.
                    self._fail(kind, "its arguments cannot be copied exactly", False)
            except (Exception, MustNotTrace) as error:  # It runs the program's code.
                self._fail(kind, f"its trace could not be loaded ({error!r})", True)

    def _fail(self, kind: Hashable, obstacle: str, is_lasting: bool) -> None:
        self._failures[kind] += 1
        if is_lasting or self._failures[kind] >= _MOST_FAILURES:
            self._obstacles[kind] = obstacle

    def _prove(self, frame: Snapshot, outcome: Outcome, cause: str) -> bool:
        """Returns False if the model has got a trace for the frame in another way."""
        assert outcome.kept is not None
        candidate = Candidate(outcome.kept, self._options)
        with frame.modes(), _proving():
            is_adopted, twin = candidate.trace.adopt(frame), Snapshot(frame)
            with WORKER.without_pauses():  # Calls that check their own guards wait meanwhile.
                if not self._is_needed(frame):
                    return False
                # A guard on the identity of one of the snapshot's objects would fit no real call.
                fits = is_adopted and candidate.trace.fits(twin)
            candidate.take()
        trace = candidate.trace if fits else candidate.afresh()
        trace.load()
        ready = functools.partial(self._on_ready, frame, replace(outcome, trace=trace), cause)
        if fits and trace.graph is not None:
            _Build(trace.graph, trace.arguments_of_graph(frame), ready)()
        else:
            ready()
        return True


class _Build:
    """A job that comes back to the end of the queue, behind the builds that it has asked for."""

    def __init__(
        self, graph: CompiledGraph, args: Sequence[Any], then: Callable[[], None], rounds: int = 0
    ) -> None:
        self._graph, self._args, self._then, self._rounds = graph, args, then, rounds

    def __call__(self) -> None:
        with contextlib.ExitStack() as pinned:
            storages = (x.untyped_storage() for x in self._args if torch.is_tensor(x))
            for storage in filter(pins.can_pin, storages):
                pinned.enter_context(pins.pinned(storage))
            if self._is_ready():
                self._then()
                keep(self._graph, if_built=True)
            else:
                again = _Build(self._graph, self._args, self._then, self._rounds + 1)
                WORKER.submit(again, again)

    def _is_ready(self) -> bool:
        try:
            with torch.no_grad():
                return self._rounds >= _MOST_ROUNDS or self._graph.build_ahead(self._args)
        except (Exception, MustNotTrace):  # Such as eager's for a bad input.
            _log.info("A graph's engines could not be built ahead", exc_info=True)
            return True


@contextlib.contextmanager
def _proving() -> Iterator[None]:
    proving.append(None)
    try:
        with dynamos_lock():
            yield
    finally:
        proving.pop()
