"""A compiled graph whose pieces choose their targets by timing, on their first call."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.plan import Piece, Plan, Refusal
from fxsplit_backend.runtime import tuning
from fxsplit_backend.runtime.graph import CompiledGraph
from fxsplit_backend.runtime.piece import AccPiece
from fxsplit_backend.runtime.recording import identity
from fxsplit_backend.runtime.tuning import Choice
from fxsplit_backend.target import Target


class TunedGraph(CompiledGraph):
    """The choices of one call become a new plan when that call has returned."""

    def __init__(self, captured: CapturedGraph) -> None:
        self._rivals = tuning.rivals(captured)
        self._choices: dict[frozenset[Node], Choice] = {}
        self._unsettled: list[tuple[Piece, Choice]] = []
        super().__init__(captured)

    def __call__(self, args: list[Any]) -> Any:
        results = super().__call__(args)
        if self._unsettled:
            with _torch.compiling():
                self._settle()
        return results

    def _plan_with(self, culprits: Sequence[Refusal]) -> Plan:
        plan = super()._plan_with(culprits)
        pieces, refusals = [], list(plan.refusals)
        for piece in plan.pieces:
            choice = self._choices.get(frozenset(piece.nodes))
            if piece.target and choice and choice.target and choice.target is not piece.target:
                refusals += _losses(piece, choice)
                piece = dataclasses.replace(piece, target=choice.target)
            pieces.append(piece)
        targets = dict.fromkeys([*plan.targets, *(p.target for p in pieces if p.target)])
        return dataclasses.replace(
            plan, targets=tuple(targets), pieces=tuple(pieces), refusals=tuple(refusals)
        )

    def _runner(
        self, plan: Plan, piece: Piece, module: Any, earlier: dict[Hashable, AccPiece]
    ) -> Callable[..., Any]:
        decided = frozenset(piece.nodes) in self._choices
        if piece.target is None or decided or not tuning.can_be_timed(piece):
            return super()._runner(plan, piece, module, earlier)
        graph = weakref.proxy(self)
        return lambda *args: graph._choose(plan, piece, module, args).run(*args)

    def _choose(self, plan: Plan, piece: Piece, module: GraphModule, args: Sequence[Any]) -> Choice:
        nodes = frozenset(piece.nodes)
        entrants: dict[int, tuple[_Entrant, AccPiece]] = {}

        def build(target: Target, failed: Callable[[str], None]) -> Callable[..., Any]:
            entry = dataclasses.replace(piece, target=target)
            entrant = _Entrant(self, entry, failed)
            acc = self._new_acc(plan, entry, module, entrant.count, entrant.evict)
            entrants[id(target)] = entrant, acc
            return acc.run

        with _torch.compiling():
            if nodes not in self._choices:
                contest = tuning.Contest(self._captured, plan, piece, module, self._rivals)
                choice = self._choices[nodes] = contest.decide(args, build)
                if choice.target is not None:
                    winner, acc = entrants[id(choice.target)]
                    winner.win()
                    self._acc_pieces[self._key(winner.piece, module)] = acc
                self._unsettled.append((piece, choice))
        return self._choices[nodes]

    def _settle(self) -> None:
        made, self._unsettled = self._unsettled, []
        self._culprits += [r for p, c in made if c.target is None for r in _losses(p, c)]
        plan = self._plan_with(self._culprits)
        self._install(plan)
        self._tally.runs(plan)
        for piece in plan.pieces:
            notes = [choice.note for tuned, choice in made if tuned.nodes[0] in piece.nodes]
            if notes:
                self._tally.note(identity(piece), "autotune", notes if notes[1:] else notes[0])
                if piece.target is None:
                    self._tally.count(identity(piece), "autotuning chose the host")


class _Entrant:
    """Listens to a candidate: for its failures while it is timed, and as usual once it has won."""

    def __init__(self, graph: TunedGraph, piece: Piece, failed: Callable[[str], None]) -> None:
        self.piece = piece
        self._graph = weakref.proxy(graph)
        self._failed: Callable[[str], None] | None = failed

    def win(self) -> None:
        self._failed = None

    def count(self, reason: str | None) -> None:
        if self._failed is None:
            self._graph._tally.count(identity(self.piece), reason)
        elif reason is not None:
            self._failed(reason)

    def evict(self, piece: Piece, culprits: Sequence[Refusal], reason: str) -> None:
        if self._failed is None:
            self._graph.evict(piece, culprits, reason)
        else:
            self._failed(reason)


def _losses(piece: Piece, choice: Choice) -> list[Refusal]:
    assert piece.target is not None
    times, chosen = choice.note["microseconds"], choice.note["chosen"]
    own = times.get(piece.target.name)
    reason = f"autotuning chose {chosen} for its piece" + (
        f", at {times[chosen]} µs against {own} µs" if own else ", which failed here"
    )
    return [Refusal.of(node, piece.target, "autotune", reason) for node in piece.nodes]
