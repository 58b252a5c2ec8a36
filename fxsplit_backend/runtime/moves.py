"""The changes to a plan that pieces ask for at run time, after a fault or autotuning."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.plan import Piece, Plan, Refusal, make_plan
from fxsplit_backend.target import Target
from fxsplit_backend.tuning.autotune import Timings


@dataclass(frozen=True, eq=False)
class Move:
    """The nodes of `refusals` go to the host or, if there is a `target`, all of `piece` goes there.

    A piece repeats its move on every call until its graph has planned again. It is taken back by a
    call whose inputs of changing size have more elements than `up_to`.
    """

    piece: Piece
    refusals: tuple[Refusal, ...]
    target: Target | None = None
    warning: str | None = None
    timings: Timings | None = None
    up_to: float = math.inf


def plan_after(moves: Sequence[Move], captured: CapturedGraph, targets: Sequence[Target]) -> Plan:
    to_host = [refusal for move in moves if move.target is None for refusal in move.refusals]
    plan = make_plan(captured.graph, targets, captured.options, culprits=to_host)
    to_target = {move.piece.identity: move for move in moves if move.target is not None}
    pieces, refusals = [], list(plan.refusals)
    for piece in plan.pieces:
        if move := to_target.get(piece.identity):
            refusals += move.refusals
            piece = dataclasses.replace(piece, target=move.target)
        pieces.append(piece)
    in_use = dict.fromkeys([*targets, *(piece.target for piece in pieces if piece.target)])
    return dataclasses.replace(
        plan, targets=tuple(in_use), pieces=tuple(pieces), refusals=tuple(refusals)
    )


def note_timings(moves: Sequence[Move], plan: Plan, notes: dict[Hashable, dict[str, Any]]) -> None:
    """Adds autotuning's timings to the notes of the pieces that now hold the timed nodes."""
    timings = {move.piece.nodes[0]: move.timings for move in moves if move.timings}
    for piece in plan.pieces:
        if found := [timings[node] for node in piece.nodes if node in timings]:
            notes.setdefault(piece.identity, {})["autotune"] = found if found[1:] else found[0]
