"""Stands in for an acc piece until autotuning has chosen its target."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.plan import Plan
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.runtime.piece import AccPiece, HostPiece, Outcome
from fxsplit_backend.runtime.threads import with_threads
from fxsplit_backend.target import Target
from fxsplit_backend.tuning import autotune
from fxsplit_backend.verify.side_by_side import generators_of

_log = logging.getLogger(__name__)


class Tuner:
    """Runs the piece as planned until its engine has served a call, and then on the fastest.

    So a fault or a declined call has the same effects as without autotuning. Other threads do not
    wait for the timing: they run on `best`, which is the planned piece meanwhile.
    """

    def __init__(self, planned: AccPiece, plan: Plan, targets: Sequence[Target]) -> None:
        self.best: AccPiece | HostPiece = planned
        self._planned, self._plan = planned, plan
        self._targets = autotune.candidates_for(planned.piece, targets, planned.options)
        #: Kept until the choice is made, so that a declined call has nothing lowered again.
        self._runners = {name: self._runner_on(target) for name, target in self._targets.items()}
        self._move: Move | None = None
        self._tuning = threading.Lock()

    def candidates(self) -> list[AccPiece | HostPiece]:
        return [self.best, *self._runners.values()]

    def run(self, args: Sequence[Any]) -> Outcome:
        if self._tuning.acquire(blocking=False):
            try:
                if self._move is None and (unserved := self._tune(args)) is not None:
                    return unserved
            finally:
                self._tuning.release()
        results, reason, move = self.best.run(args)
        return results, reason, move or self._move

    @without_modes()
    def _tune(self, args: Sequence[Any]) -> Outcome | None:
        """Makes the choice, or returns the outcome of a call that the planned engine missed."""
        piece, module, options = self._planned.piece, self._planned.module, self._planned.options
        targets, runners = self._targets, self._runners
        key = autotune.storage_key(module, args, targets, options, len(self._plan.pieces) > 1)
        before = RandomState(generators_of(module))

        def prepare(name: str) -> Callable[[], object] | str:
            runner = runners[name]
            with before:
                return self._failure(runner, args) or self._timed_call(runner, targets[name], args)

        timings = autotune.load(options.cache, key)
        if timings is not None and isinstance(prepare(timings["chosen"]), str):
            timings = None
        if timings is None or runners[timings["chosen"]] is self._planned:
            results, reason, move = self._planned.run(args)
            if reason is not None:
                return results, reason, move
            before.restore()
        if timings is None:
            with before:
                timings = autotune.choose(piece, runners, prepare)
            autotune.store(options.cache, key, timings)
        self.best, target = runners[timings["chosen"]], targets[timings["chosen"]]
        if isinstance(self.best, AccPiece):
            self.best.warn = self._planned.warn
        self._move = Move(piece, autotune.refusals_for(piece, timings), target, timings=timings)
        self._runners = {}
        return None

    def _runner_on(self, target: Target | None) -> AccPiece | HostPiece:
        """A candidate that may lose gives no warnings."""
        planned = self._planned
        if target is None:
            return HostPiece(planned.module, "autotuning chose the host")
        if target is planned.piece.target:
            return planned
        piece = dataclasses.replace(planned.piece, target=target)
        return AccPiece(piece, planned.module, planned.options, planned.share, _log.info)

    def _failure(self, runner: AccPiece | HostPiece, args: Sequence[Any]) -> str | None:
        """Why another target than the planned one cannot serve this call."""
        if runner is self._planned or isinstance(runner, HostPiece):
            return None
        try:
            _, reason, _ = runner.run(args)
        except FxsplitError as error:
            if runner.options.targets != "auto":  # on_error="raise" is for the user's own targets.
                raise
            return str(error)
        return reason

    def _timed_call(
        self, runner: AccPiece | HostPiece, target: Target | None, args: Sequence[Any]
    ) -> Callable[[], object]:
        """As it would run in the plan. At a cut, the host then reads what it has made."""
        piece = dataclasses.replace(self._planned.piece, target=target)
        others = [other for other in self._plan.pieces if other is not self._planned.piece]
        run = with_threads(piece, runner.run, any(p.has_own_threads for p in (piece, *others)))

        def call() -> None:
            results, _, _ = run(args)
            if others:
                _torch.tree_map_only(torch.Tensor, torch.clone, results)

        return call
