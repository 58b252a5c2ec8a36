"""A planned graph as the callable that AOTAutograd runs."""

import dataclasses
import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend._torch.breaks import Tracing, breaks_on_the_way
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend._torch.tracing import MustNotTrace
from fxsplit_backend.errors import WarnOnce, about, warn
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.graph.sizes import changing_elements
from fxsplit_backend.graph.values import acts_on_the_world, is_opaque
from fxsplit_backend.locks import ForkSafeLock
from fxsplit_backend.plan import Piece, Plan
from fxsplit_backend.precision.graph_calibration import GraphCalibration, joined, places_in
from fxsplit_backend.precision.halves import shares_of_tolerance
from fxsplit_backend.runtime.events import GraphNotes, Listener, audience, inside, working
from fxsplit_backend.runtime.moves import Move, note_timings, plan_after
from fxsplit_backend.runtime.piece import PLANNED_FOR_HOST, AccPiece, HostPiece
from fxsplit_backend.runtime.rehearsal import (
    build_ahead,
    is_rehearsing,
    rehearse,
    rehearsing_threads,
)
from fxsplit_backend.runtime.steps import Run, Runner, Schedule, schedule_of
from fxsplit_backend.runtime.stored import StoredTable, store
from fxsplit_backend.runtime.trials import Autotuning, RacedCall, engines_to_race, pieces_to_race
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.target import Target
from fxsplit_backend.targets.gpu import check_machine
from fxsplit_backend.tuning.autotune import can_be_timed, targets_to_time
from fxsplit_backend.tuning.race import Race, holds_up_to, slower
from fxsplit_backend.verify.side_by_side import generators_of

#: A call can bring out a fault, whose move makes new pieces, and so on.
_MOST_REPEATS = 4

_Change = Callable[[list[Move]], list[Move]]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredGraph:
    """All that a graph has worked out. Without a `plan`, only its trace is still valid.

    `engines` are by the names of the acc pieces.
    """

    notes: GraphNotes
    plan: Plan | None = None
    moves: Sequence[Move] = ()
    engines: Mapping[str, dict[Hashable, StoredTable]] = field(default_factory=dict)
    calibration: GraphCalibration | None = None
    is_raced: bool = False
    beats_eager: bool = False
    #: The first node of each piece that has been timed on both engines.
    on_both_engines: frozenset[str] = frozenset()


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
        self._to_time = targets_to_time(captured, targets)
        self._notes = stored.notes
        self._warn = WarnOnce(captured.model.name)
        self._lock = ForkSafeLock()
        self._changing = changing_elements(captured.graph.graph)
        self._inherited, self._deferred = stored.calibration, list[_Change]()
        self._arrange(list(stored.moves), [], stored.plan)
        self._race.is_open &= not (stored.plan and stored.is_raced)
        self.beats_eager, self._on_both_engines = stored.beats_eager, stored.on_both_engines
        for acc in self.acc_pieces():
            acc.builder.stored = stored.engines.get(acc.core.piece.name, {})

    def start_from(self, calibration: GraphCalibration) -> None:
        """Its pieces take the ranges and the mix of another trace of the same layers."""
        self._inherited = calibration
        self._hand_down(self.acc_pieces())

    def _hand_down(self, pieces: Sequence[AccPiece]) -> None:
        if self._inherited and self._inherited.precision == self.captured.options.precision:
            places = places_in(self.captured.graph)
            for acc in pieces:
                if (quantizer := acc.builder.quantizer) and not quantizer.latest:
                    own = {n.name: places[n.name] for n in acc.core.piece.nodes if n.name in places}
                    quantizer.saved = self._inherited.for_piece(own, quantizer.share)
                    quantizer.latest = quantizer.saved

    def calibration(self) -> GraphCalibration | None:
        """What its pieces have learnt, over what it started from."""
        quantizers = filter(None, (acc.builder.quantizer for acc in self.acc_pieces()))
        total = self.captured.options.tolerance
        learnt = [(c, total * (c.tolerance / q.tolerance)) for q in quantizers if (c := q.latest)]
        return joined(self.captured.graph, learnt, self._inherited) if learnt else self._inherited

    def store(self, *, only_cached: bool = False) -> StoredGraph:
        """With the engines that it has now, or only those that are in the cache."""
        with self._lock():
            plan, moves, pieces = self._schedule.plan, list(self._moves), self.acc_pieces()
        tables = (store(acc.core, acc.builder.tables(), only_cached=only_cached) for acc in pieces)
        pairs = zip(pieces, tables, strict=True)
        stored = {acc.core.piece.name: own or acc.builder.stored for acc, own in pairs}
        learnt = self.calibration()
        notes = GraphNotes(self.captured, breaks=self._notes.breaks, tracing=Tracing())
        verdicts = not self._race.is_open, self.beats_eager or self._race.is_clear
        return StoredGraph(notes, plan, moves, stored, learnt, *verdicts, self._on_both_engines)

    def was_traced_now(self) -> None:
        """For a stored graph that stands in for the one which Dynamo is compiling."""
        self._notes.breaks, self._notes.tracing = breaks_on_the_way(), Tracing.now()

    def mark_as_the_whole_call(self) -> None:
        """A report may then repeat a call of its model, to time that against eager."""
        self._notes.is_the_whole_call = True

    def was_needed_because(self, cause: str) -> None:
        self._notes.tracing = self._notes.tracing._replace(cause=cause)

    @property
    def plan(self) -> Plan:
        return self._schedule.plan

    @property
    def has_moved(self) -> bool:
        """Whether its plan has changed, other than by the race of the engines."""
        return any(self._to_time or not move.timings for move in self._moves)

    def target_names(self) -> set[str]:
        return {target.name for target in self._schedule.plan.targets}

    def is_all_host(self, args: Sequence[Any]) -> bool:
        """Whether all of it is plain host code for this call, and nobody would hear of it."""
        if not self._schedule.is_plain or audience(self._listeners):
            return False
        return self._up_to == math.inf or self.elements(args) <= self._up_to

    @property
    def is_plain(self) -> bool:
        return self._schedule.is_plain

    def is_heard(self) -> bool:
        """Whether a report or a profiler would hear of a call."""
        return bool(audience(self._listeners))

    def is_settled(self) -> bool:
        """Whether nothing in it is being timed, and no new plan is due."""
        tables = (table for acc in self.acc_pieces() for table in acc.builder.tables().values())
        is_timed = any(variant.timing for table in tables for variant in table.variants)
        return not (is_timed or self._race.is_open or self._deferred or self._autotunings)

    def may_lose_to_eager(self) -> bool:
        """Whether all its engines are ours to give up, and they have not won yet."""
        is_ours = len(pieces_to_race(self._schedule.steps)) == len(self.acc_pieces())
        return is_ours and not (self.beats_eager or self._race.is_clear)

    def leave_to_the_host(self, reason: str, elements: int) -> None:
        """All its pieces were slower than eager, on calls of up to so many `elements`."""
        up_to = holds_up_to(elements)
        pieces = [acc.core.piece for acc in self.acc_pieces()]
        moves = [Move(piece, tuple(slower(piece, reason)), up_to=up_to) for piece in pieces]
        self._change("eager", lambda old: [*old, *moves])

    def race_engines(self, planned: AccPiece, args: Sequence[Any]) -> AccPiece:
        """Times a call of a piece on each engine, and returns the piece that serves it now."""
        is_decided = (first := planned.core.piece.nodes[0].name) in self._on_both_engines
        if self._to_time or is_decided or not (rivals := engines_to_race(planned, args)):
            return planned
        rival = partial(self._new_piece, planned.core.piece, planned.module, planned.share, True)
        trial = Autotuning(planned, self.plan, rivals, rival, with_host=False)
        if (move := trial.run(args)[2]) is None or not move.timings:
            return planned
        self._on_both_engines |= {first}
        planned.core.notes["autotune"] = move.timings
        if trial.best is not planned:
            self._autotunings.append(trial)
            self._replan(lambda old: [*old, move], may_wait=True)
        return trial.best if isinstance(trial.best, AccPiece) else planned

    def acc_pieces(self) -> list[AccPiece]:
        """With the winners of autotuning, which the next plan takes over."""
        runners = [step.runner for step in self._schedule.steps]
        runners += [autotuning.best for autotuning in self._autotunings]
        return [runner for runner in dict.fromkeys(runners) if isinstance(runner, AccPiece)]

    def settle(self, args: Sequence[Any], *, races: bool) -> None:
        """Repeats a call that it has served, unseen, until no piece is left to build or to time."""
        nodes = self.captured.graph.graph.nodes
        races &= not any(map(is_opaque, nodes))
        repeats = _MOST_REPEATS * (not any(map(acts_on_the_world, nodes)))
        while repeats:
            is_ready = all(acc.builder.is_ready() for acc in self.acc_pieces())
            if is_ready and not (races and self._race.is_open):
                return
            race, scored = self._race, self._race.calls
            with RandomState(generators_of(self.captured.graph)):
                self._run(self._schedule, list(args), (), [])
            repeats -= not is_ready or race.calls == scored

    def build_ahead(self, args: Sequence[Any], *, checks: bool = False) -> bool:
        return build_ahead(self._schedule, args, checks)

    def __call__(self, args: list[Any]) -> Any:
        if rehearsing_threads and is_rehearsing():
            return rehearse(self._schedule, args)
        if self._up_to < math.inf and (elements := self.elements(args)) > self._up_to:
            self.beats_eager = False
            self._change("larger", lambda moves: [m for m in moves if m.up_to >= elements])
        while self._deferred:
            self._replan(self._deferred.pop(), may_wait=False)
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
        values, moves, raced = list(args), [], None
        if (race := self._race).is_open and not WORKER.jobs and schedule is self._schedule:
            raced = RacedCall(race, schedule.steps, self.elements(args))
        if self.captured.kind == "backward":
            args.clear()  # Autograd has let go of the activations, so each is freed after its use.
        try:
            for step in schedule.steps:
                inputs, run = step.take(values), partial(raced.run, step) if raced else step.run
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
        finally:
            if moves:
                is_due = any(move.warning or move.timings for move in moves)
                self._change(moves[0], lambda old: list(dict.fromkeys([*old, *moves])), is_due)
        return schedule.outputs(values)

    def elements(self, args: Sequence[Any]) -> int:
        """Of a call's inputs whose sizes change."""
        return sum(args[position].numel() for position in self._changing)

    def _change(self, key: Hashable, change: _Change, is_due: bool = False) -> None:
        """Plans again: at once after a fault or autotuning, and otherwise beside the requests."""
        job = partial(self._replan_in_the_background, change)
        if is_due or WORKER.waits or not WORKER.submit((self, key), job):
            with WORKER.without_pauses(), working("checks"):
                self._replan(change, may_wait=True)

    def _replan_in_the_background(self, change: _Change) -> None:
        try:
            self._replan(change, may_wait=False)
        except MustNotTrace:  # A target may have to take an operator apart to judge it.
            self._deferred.append(change)

    def _replan(self, change: _Change, *, may_wait: bool) -> None:
        with self._lock():
            before, moves = self._moves, change(self._moves)
            if moves != before:
                self._arrange(moves, self.acc_pieces(), may_wait=may_wait)
        for move in moves:
            if move.warning is not None and move not in before:
                warn(about(self.captured.model.name, move.warning))

    def _new_piece(
        self, piece: Piece, module: GraphModule, share: float, may_wait: bool, target: Target
    ) -> AccPiece:
        """It gives no warnings until it is in a plan."""
        piece = dataclasses.replace(piece, target=target)
        acc = AccPiece(piece, module, self.captured.options, share, _log.info)
        acc.builder.may_wait &= may_wait
        self._hand_down([acc])
        return acc

    def _arrange(
        self,
        moves: list[Move],
        earlier: list[AccPiece],
        plan: Plan | None = None,
        may_wait: bool = True,
    ) -> None:
        """An acc piece that the new plan leaves as it was keeps its engines."""
        plan = plan or plan_after(moves, self.captured, self.targets)
        options, autotunings = self.captured.options, []
        shares = shares_of_tolerance(plan, options.precision)
        kept = {_key(acc.core.piece, acc.module): acc for acc in earlier}
        tuned = {frozenset(move.piece.nodes) for move in moves if move.timings}

        def runner_for(piece: Piece, module: GraphModule) -> tuple[Runner, Run | None]:
            if piece.target is None:
                return HostPiece(module), None
            waits = may_wait or bool(self._to_time)
            new = partial(self._new_piece, piece, module, shares[piece.name], waits)
            acc = kept.get(_key(piece, module)) or new(piece.target)
            acc.core.piece, acc.core.warn = piece, self._warn  # Its number may have changed.
            acc.core.weight_notes.warn = self._warn
            self._notes.pieces[piece.identity] = acc.core.notes
            if self._to_time and frozenset(piece.nodes) not in tuned and can_be_timed(piece):
                autotunings.append(Autotuning(acc, plan, self._to_time, new))
                return acc, autotunings[-1].run
            return acc, None

        schedule = schedule_of(plan, runner_for)
        note_timings(moves, plan, self._notes.pieces)
        traced = sum(map(_torch.hint, self._changing.values()))
        race = Race([] if self._to_time else pieces_to_race(schedule.steps), traced)
        self._schedule, self._race, self._autotunings = schedule, race, autotunings
        self._moves, self._up_to = moves, min((move.up_to for move in moves), default=math.inf)


def _carried_over(reasons: list[str | None], old: Plan, new: Plan) -> list[str | None]:
    """A call that ran under an old plan counts once for each piece of the new one."""
    pairs = zip(old.pieces, reasons, strict=True)
    fell_back = {node: r for piece, r in pairs if r != PLANNED_FOR_HOST for node in piece.nodes}
    usual = [PLANNED_FOR_HOST if piece.target is None else None for piece in new.pieces]
    found = [filter(None, map(fell_back.get, piece.nodes)) for piece in new.pieces]
    return list(map(next, found, usual))


def _key(piece: Piece, module: GraphModule) -> Hashable:
    return piece.identity, tuple(node.name for node in module.graph.find_nodes(op="placeholder"))
