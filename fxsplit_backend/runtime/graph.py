"""A planned graph as the callable that AOTAutograd runs."""

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend._torch.breaks import Tracing
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.errors import WarnOnce, warn
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.graph.values import acts_on_the_world, is_opaque, is_tensor, value_of
from fxsplit_backend.locks import ForkSafeLock
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.precision.graph_calibration import (
    GraphCalibration,
    by_place,
    inputs_of,
    places_in,
)
from fxsplit_backend.precision.halves import shares_of_tolerance
from fxsplit_backend.runtime.events import GraphNotes, Listener, audience, inside
from fxsplit_backend.runtime.moves import Move, plan_after
from fxsplit_backend.runtime.piece import PLANNED_FOR_HOST, AccPiece, HostPiece, StoredSlot
from fxsplit_backend.runtime.steps import Runner, Schedule, schedule_of
from fxsplit_backend.runtime.tuning import Tuner
from fxsplit_backend.target import Target
from fxsplit_backend.targets.gpu import check_machine
from fxsplit_backend.tuning import autotune
from fxsplit_backend.verify.side_by_side import generators_of

#: A call can bring out a fault, whose move makes new pieces, and so on.
_MOST_REPEATS = 4

_rehearsing_threads: set[int] = set()


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """This thread's calls are made up. They have engines built, and the host computes them.

    So they calibrate, check and time nothing, and no listener hears of them.
    """
    _rehearsing_threads.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _rehearsing_threads.remove(thread)


def is_rehearsing() -> bool:
    return threading.get_ident() in _rehearsing_threads


@dataclass(frozen=True)
class StoredGraph:
    """All that a graph has worked out. Without a `plan`, only its trace is still valid.

    `engines` are by the names of the acc pieces.
    """

    notes: GraphNotes
    plan: Plan | None = None
    moves: Sequence[Move] = ()
    engines: Mapping[str, dict[Hashable, StoredSlot]] = field(default_factory=dict)
    calibration: GraphCalibration | None = None
    is_raced: bool = False


class CompiledGraph:
    """Plans at once, and again at the end of any call in which a piece has asked for a move."""

    def __init__(
        self,
        captured: CapturedGraph,
        targets: Sequence[Target],
        listeners: Sequence[Listener] = (),
        stored: StoredGraph | None = None,
    ) -> None:
        check_machine(targets)
        stored = stored or StoredGraph(GraphNotes(captured))
        self.captured, self.targets, self._listeners = captured, targets, listeners
        self._to_time = autotune.targets_to_time(captured, targets)
        self._notes = stored.notes
        self._warn = WarnOnce()
        self._lock = ForkSafeLock()
        self._moves = list(stored.moves)
        self._up_to = min((move.up_to for move in self._moves), default=math.inf)
        inputs = captured.graph.graph.find_nodes(op="placeholder")
        counts = (value_of(node).numel() if is_tensor(node) else 0 for node in inputs)
        self._changing = [i for i, count in enumerate(counts) if isinstance(count, torch.SymInt)]
        self._inherited = stored.calibration
        self._schedule = self._arrange(self._moves, [], stored.plan)
        self._schedule.race.is_open &= not (stored.plan and stored.is_raced)
        for acc in self._acc_pieces():
            acc.stored = stored.engines.get(acc.piece.name, {})

    def start_from(self, calibration: GraphCalibration) -> None:
        """Its pieces take the ranges and the mix of another trace of the same layers."""
        self._inherited = calibration
        self._hand_down(self._schedule)

    def _hand_down(self, schedule: Schedule) -> None:
        if not self._inherited or self._inherited.precision != self.captured.options.precision:
            return
        places = places_in(self.captured.graph)
        for step in schedule.steps:
            for acc in (
                step.runner.candidates() if isinstance(step.runner, Tuner) else [step.runner]
            ):
                if isinstance(acc, AccPiece) and acc.quantizer and not acc.quantizer.latest:
                    own = {n.name: places[n.name] for n in acc.piece.nodes if n.name in places}
                    acc.quantizer.saved = self._inherited.for_piece(own, acc.share)
                    acc.quantizer.latest = acc.quantizer.saved

    def calibration(self) -> GraphCalibration | None:
        """What its pieces have learnt, over what it started from."""
        graph, options, earlier = self.captured.graph, self.captured.options, self._inherited
        quantizers = filter(None, (acc.quantizer for acc in self._acc_pieces()))
        if not (learnt := [(q.latest, q.tolerance) for q in quantizers if q.latest]):
            return earlier
        places, precision = places_in(graph), learnt[0][0].precision
        layers = dict(earlier.layers) if earlier and earlier.precision == precision else {}
        for own, tolerance in learnt:
            layers |= by_place(own, places, options.tolerance * (own.tolerance / tolerance))
        return GraphCalibration(precision, inputs_of(graph), layers) if layers else None

    def store(self) -> StoredGraph:
        with self._lock():
            plan, moves, pieces = self._schedule.plan, list(self._moves), self._acc_pieces()
        stored = {acc.piece.name: acc.store() for acc in pieces}
        learnt = self.calibration()
        notes = GraphNotes(self.captured, breaks=self._notes.breaks, tracing=Tracing())
        return StoredGraph(notes, plan, moves, stored, learnt, not self._schedule.race.is_open)

    def was_needed_because(self, cause: str) -> None:
        self._notes.tracing = self._notes.tracing._replace(cause=cause)

    def target_names(self) -> set[str]:
        return {target.name for target in self._schedule.plan.targets}

    def is_all_host(self, args: Sequence[Any]) -> bool:
        """Whether all of it is plain host code for this call, and nobody would hear of it."""
        if not self._schedule.is_plain or audience(self._listeners):
            return False
        return self._up_to == math.inf or self._elements(args) <= self._up_to

    def _acc_pieces(self) -> list[AccPiece]:
        return _acc_pieces([step.runner for step in self._schedule.steps])

    def settle(self, args: Sequence[Any]) -> None:
        """Repeat a call that it has served, unseen, until no piece is left to build or to time."""
        if any(map(acts_on_the_world, self.captured.graph.graph.nodes)):
            return
        builds, may_race = 0, not any(map(is_opaque, self.captured.graph.graph.nodes))
        while builds < _MOST_REPEATS:
            runners = [step.runner for step in self._schedule.steps]
            is_ready = all(
                isinstance(r, HostPiece) or (isinstance(r, AccPiece) and r.is_ready())
                for r in runners
            )
            if is_ready and not (may_race and self._schedule.race.is_open):
                return
            builds += not is_ready
            with RandomState(generators_of(self.captured.graph)):
                self._run(self._schedule, list(args), (), [])

    def _rehearse(self, args: list[Any]) -> Any:
        values, schedule = list(args), self._schedule
        for step in schedule.steps:
            inputs = step.take(values)
            runner = step.runner.best if isinstance(step.runner, Tuner) else step.runner
            values += runner.on_host(*inputs)
            if isinstance(runner, AccPiece):
                runner.prepare(inputs)
        return schedule.outputs(values)

    def __call__(self, args: list[Any]) -> Any:
        if _rehearsing_threads and is_rehearsing():
            return self._rehearse(args)
        if self._up_to < math.inf and (elements := self._elements(args)) > self._up_to:
            self._replan(lambda moves: [move for move in moves if move.up_to >= elements])
        schedule, listeners = self._schedule, audience(self._listeners)
        if not listeners:
            return self._run(schedule, args, listeners, [])
        reasons: list[str | None] = []
        for listener in listeners:
            listener.call_arrives(self, args)
        with inside(listener.graph_runs(self._notes, schedule.plan) for listener in listeners):
            now = audience(self._listeners) or listeners  # A profiler may just have started.
            results = self._run(schedule, args, now, reasons)
        if (plan := self._schedule.plan) is not schedule.plan:
            reasons = _carried_over(reasons, schedule.plan, plan)
        for listener in listeners:
            listener.graph_ran(self._notes, plan, reasons)
        return results

    def _run(
        self,
        schedule: Schedule,
        args: list[Any],
        listeners: Sequence[Listener],
        reasons: list[str | None],
    ) -> Any:
        values, moves, race = list(args), [], schedule.race
        trial = race.trial(self._elements(args)) if race.is_open else None
        if self.captured.kind == "backward":
            args.clear()  # Autograd has let go of the activations, so each is freed after its use.
        try:
            for step in schedule.steps:
                inputs, run = step.take(values), step.run
                if trial is not None:
                    run = partial(trial.run, step.piece, step.runner, run)
                if listeners:
                    with inside([listener.piece_runs(step, inputs) for listener in listeners]):
                        results, reason, move = run(inputs)
                    reasons.append(reason)
                else:
                    results, _, move = run(inputs)
                values += results
                for position in step.last_uses:
                    values[position] = None
                if move is not None:
                    moves.append(move)
            if trial is not None:
                with inside([listener.host_is_timed() for listener in listeners]):
                    moves += filter(None, [race.score(trial)])
        finally:
            if moves:
                self._apply(moves)
        return schedule.outputs(values)

    def _elements(self, args: Sequence[Any]) -> int:
        return sum(args[position].numel() for position in self._changing)

    def _apply(self, asked: list[Move]) -> None:
        for move in self._replan(lambda moves: list(dict.fromkeys([*moves, *asked]))):
            if move.warning is not None:
                warn(move.warning)

    def _replan(self, change: Callable[[list[Move]], list[Move]]) -> list[Move]:
        """Returns the moves that are new."""
        with self._lock():
            before, moves = self._moves, change(self._moves)
            if moves != before:
                runners = [step.runner for step in self._schedule.steps]
                self._schedule, self._moves = self._arrange(moves, runners), moves
                self._up_to = min((move.up_to for move in moves), default=math.inf)
        return [move for move in moves if move not in before]

    def _arrange(
        self, moves: list[Move], earlier: list[Runner], plan: Plan | None = None
    ) -> Schedule:
        """An acc piece that the new plan leaves as it was keeps its engines."""
        plan, options = (
            plan or plan_after(moves, self.captured, self.targets),
            self.captured.options,
        )
        shares = shares_of_tolerance(plan, options.precision)
        kept = {_key(acc.piece, acc.module): acc for acc in _acc_pieces(earlier)}
        tuned = {frozenset(move.piece.nodes) for move in moves if move.timings}

        def runner_for(piece: Piece, module: GraphModule) -> Runner:
            if piece.target is None:
                return HostPiece(module)
            acc = kept.get(_key(piece, module))
            acc = acc or AccPiece(piece, module, options, shares[piece.name], self._warn)
            acc.piece = piece  # Its number may have changed.
            self._notes.pieces[piece.identity] = acc.notes
            acc.may_be_given_up &= not self._to_time
            waits = self._to_time and frozenset(piece.nodes) not in tuned
            return (
                Tuner(acc, plan, self._to_time) if waits and autotune.can_be_timed(piece) else acc
            )

        self._hand_down(schedule := schedule_of(plan, runner_for))
        timings = {move.piece.nodes[0]: move.timings for move in moves if move.timings}
        for piece in plan.pieces:
            if found := [timings[node] for node in piece.nodes if node in timings]:
                notes = self._notes.pieces.setdefault(piece.identity, {})
                notes["autotune"] = found if found[1:] else found[0]
        return schedule


def _acc_pieces(runners: Sequence[Runner]) -> list[AccPiece]:
    serving = (runner.best if isinstance(runner, Tuner) else runner for runner in runners)
    return [acc for acc in serving if isinstance(acc, AccPiece)]


def _carried_over(reasons: list[str | None], old: Plan, new: Plan) -> list[str | None]:
    """A call that ran under an old plan counts once for each piece of the new one."""
    pairs = zip(old.pieces, reasons, strict=True)
    fell_back = {node: r for piece, r in pairs if r != PLANNED_FOR_HOST for node in piece.nodes}
    usual = [PLANNED_FOR_HOST if piece.target is None else None for piece in new.pieces]
    found = [filter(None, map(fell_back.get, piece.nodes)) for piece in new.pieces]
    return list(map(next, found, usual))


def _key(piece: Piece, module: GraphModule) -> Hashable:
    return piece.identity, tuple(node.name for node in module.graph.find_nodes(op="placeholder"))
