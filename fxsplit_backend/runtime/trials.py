"""Calls in which a graph's pieces are timed: against the host, or against other targets."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.graph.values import CACHE
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.progress import waiting
from fxsplit_backend.runtime.core import Core
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.runtime.piece import AccPiece, HostPiece, Outcome
from fxsplit_backend.runtime.steps import Runner, Step
from fxsplit_backend.runtime.threads import with_threads
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.target import Target
from fxsplit_backend.targets.registry import target_named
from fxsplit_backend.targets.threads import within_quota
from fxsplit_backend.tuning import autotune
from fxsplit_backend.tuning.race import Race
from fxsplit_backend.tuning.timer import timed

RACED = "it is being timed against its engine"
#: A second engine is not built for a piece that takes fewer seconds, or whose arguments have more
#: bytes: ONNX Runtime keeps a copy of the weights for each graph.
_BRIEF, _MOST_BYTES = 3e-4, 512 << 20


def pieces_to_race(steps: Sequence[Step]) -> list[Piece]:
    """Those that may go to the host for being slower there. Only with `targets="auto"`."""
    cores = (step.runner.core for step in steps if isinstance(step.runner, AccPiece))
    return [core.piece for core in cores if _is_raced(core) and not core.options.require_full]


def _is_raced(core: Core) -> bool:
    is_ours = core.options.targets == "auto" and not core.options.precision
    return is_ours and core.verifies and core.abilities.is_timed_on_cpu


def engines_to_race(piece: AccPiece, args: Sequence[Any]) -> list[Target]:
    """The other CPU engine, if it is installed and a warm-up should time this call on it."""
    core = piece.core
    if not (_is_raced(core) and autotune.can_be_timed(core.piece) and piece.builder.is_ready()):
        return []
    has_a_cache = any(CACHE in node.meta for node in core.module.graph.nodes)
    size = sum(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))
    if has_a_cache or size > _MOST_BYTES or piece.engine_seconds < _BRIEF:
        return []
    try:
        return [target_named("onnxruntime")] if core.target.name == "openvino" else []
    except ImportError:
        return []


class RacedCall:
    """Runs the steps of one call, on their engines or on the host as the race says."""

    def __init__(self, race: Race, steps: Sequence[Step], elements: int) -> None:
        self._race, self._steps, self._elements = race, steps, elements
        self._on_host, self._laps = race.on_host(), dict[str, float]()

    def run(self, step: Step, args: Sequence[Any]) -> Outcome:
        name, runner, run = step.piece.name, step.runner, step.run
        before = isinstance(runner, AccPiece) and runner.core.interrupted
        if isinstance(runner, HostPiece) and self._on_host:
            run = runner.run  # With all threads, as in eager.
        elif isinstance(runner, AccPiece) and name in self._on_host:
            run = functools.partial(_on_the_host, runner)
        (results, reason, move), seconds = timed(within_quota(run), args)
        if isinstance(runner, HostPiece) or (
            reason in (None, RACED) and runner.core.interrupted == before
        ):
            self._laps[name] = seconds
        is_whole, by_host = len(self._laps) == len(self._steps), bool(self._on_host)
        if is_whole and (refusals := self._race.score(self._laps, by_host, self._elements)):
            move = move or Move(step.piece, tuple(refusals), up_to=self._race.holds_up_to)
        elif not is_whole and step is self._steps[-1]:
            self._race.skip(by_host)
        return results, reason, move


def _on_the_host(piece: AccPiece, args: Sequence[Any]) -> Outcome:
    call, _held = piece.call_of(args)
    return piece.on_host(call, args), RACED, None


class Autotuning:
    """Chooses one piece's target, inside the first call that its planned engine can serve.

    So a fault or a declined call has the same effects as without autotuning. Other threads do not
    wait: they run on `best`, which is the planned piece meanwhile. `rival` makes another target's.
    """

    def __init__(
        self,
        planned: AccPiece,
        plan: Plan,
        targets: Sequence[Target],
        rival: Callable[[Target], AccPiece],
        *,
        with_host: bool = True,
    ) -> None:
        self.best: Runner = planned
        self._planned, self._piece, self._plan = planned, planned.core.piece, plan
        with_host &= not planned.core.options.require_full
        self._targets = autotune.candidates_for(self._piece, targets, with_host=with_host)
        self._runners: dict[str, Runner] = {}
        for name, target in self._targets.items():
            if target is None:
                self._runners[name] = HostPiece(planned.module, "autotuning chose the host")
            else:
                self._runners[name] = planned if target is self._piece.target else rival(target)
        self._move: Move | None = None
        self._lock = threading.Lock()

    def run(self, args: Sequence[Any]) -> Outcome:
        may_wait = self._planned.core.options.on_miss == "compile" or WORKER.waits
        if may_wait and self._lock.acquire(blocking=False):
            try:
                if self._move is None and (unserved := self._choose(args)) is not None:
                    return unserved
            finally:
                self._lock.release()
        results, reason, move = self.best.run(args)
        return results, reason, move or self._move

    @without_modes()
    def _choose(self, args: Sequence[Any]) -> Outcome | None:
        """Makes the choice, or returns the outcome of a call that the planned engine missed."""
        planned, piece, options = self._planned, self._piece, self._planned.core.options
        is_cut, before = len(self._plan.pieces) > 1, RandomState(planned.core.generators)
        key = autotune.storage_key(planned.module, args, self._targets, options, is_cut)

        def prepare(name: str) -> Callable[[], object] | str:
            with before:
                return self._failure(name, args) or self._timed_call(name, args)

        timings = autotune.load(options.cache, key)
        if timings is not None and isinstance(prepare(timings["chosen"]), str):
            timings = None
        if timings is None or self._runners[timings["chosen"]] is planned:
            if (outcome := planned.run(args))[1] is not None:
                return outcome
            before.restore()
        if timings is None:
            with before:
                is_shown = self._planned.core.options.progress
                with waiting(f"autotuning {piece.name}", is_shown=is_shown) as wait:
                    timings = autotune.choose(piece, self._runners, prepare, wait)
            autotune.store(options.cache, key, timings)
        self.best, target = self._runners[timings["chosen"]], self._targets[timings["chosen"]]
        self._move = Move(piece, autotune.refusals_for(piece, timings), target, timings=timings)
        self._runners = {}
        return None

    def _failure(self, name: str, args: Sequence[Any]) -> str | None:
        """Why another target than the planned one cannot serve this call."""
        if (runner := self._runners[name]) is self._planned or isinstance(runner, HostPiece):
            return None
        try:
            return runner.run(args)[1]
        except FxsplitError as error:
            if runner.core.options.targets != "auto":  # "raise" is for the user's own targets.
                raise
            return str(error)

    def _timed_call(self, name: str, args: Sequence[Any]) -> Callable[[], object]:
        """As it would run in the plan. At a cut, the host then reads what it has made."""
        piece = Piece(self._piece.name, self._targets[name], self._piece.nodes)
        others = [other for other in self._plan.pieces if other is not self._piece]
        beside_engines = any(each.has_own_threads for each in (piece, *others))
        run = with_threads(piece, self._planned.module, self._runners[name].run, beside_engines)
        if others:
            return lambda: _torch.tree_map_only(torch.Tensor, torch.clone, run(args)[0])
        return functools.partial(run, args)
