"""A compiled graph whose pieces choose their targets by timing, on their first call."""

import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.plan import Piece, Plan, Refusal
from fxsplit_backend.runtime import tuning
from fxsplit_backend.runtime.entrant import Entrant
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
                timed = any("stored" not in choice.note for _, choice in self._unsettled)
                self._settle()
            if timed:
                gc.collect()  # The losers are in reference cycles, each with a copy of the weights.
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
        return tuning.Contest(
            self._captured.options,
            plan,
            piece,
            module,
            self._rivals,
            enter=lambda target: graph._enter(plan, piece, module, target),
            decided=lambda choice: graph._decided(piece, module, choice),
        )

    def _enter(self, plan: Plan, piece: Piece, module: GraphModule, target: Target) -> Entrant:
        entry, planned = dataclasses.replace(piece, target=target), target is piece.target
        graph = weakref.proxy(self)
        return Entrant(
            functools.partial(self._new_acc, plan, entry, module, quiet=not planned),
            functools.partial(self._tally.count, identity(entry)),
            lambda *news: graph.evict(*news),
            planned,
        )

    def _decided(self, piece: Piece, module: GraphModule, choice: Choice) -> None:
        self._choices[frozenset(piece.nodes)] = choice
        self._unsettled.append((piece, choice))
        if (winner := choice.winner) is not None:
            winner.has_won = True
            self._acc_pieces[self._key(winner.acc.piece, module)] = winner.acc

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


def _losses(piece: Piece, choice: Choice) -> list[Refusal]:
    assert piece.target is not None
    times, chosen = choice.note["microseconds"], choice.note["chosen"]
    own = times[piece.target.name]
    reason = f"autotuning chose {chosen} for its piece, at {times[chosen]} µs against {own} µs"
    return [Refusal.of(node, piece.target, "autotune", reason) for node in piece.nodes]
