"""Times a plan beside the host on its early calls, and gives up the pieces that stay slower."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend._torch.threads import dismiss_threads
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.graph.values import (
    acts_on_the_world,
    is_opaque,
    is_random,
    is_weight,
    tensors_of,
)
from fxsplit_backend.graph.work import flops
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.runtime import threads
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.runtime.piece import AccPiece, HostPiece, Outcome

#: So many calls warm the engines up. Then every other one counts, as the host evicts their data.
_WARM_CALLS = 2
#: It ends after so many calls that could not be scored, as under load from many threads.
_MOST_SPOILT = 20
#: A call of this many seconds hides what threads cost. At this rate, it needs no comparison.
_LONG, _BRISK_FLOPS = 0.02, 2e10
#: A loss is a call that takes this many times the host's time. It scores 1, and a win -2.
_SLOWER, _MOST_ROUNDS = 1.03, 60
_STAYS_AT, _LEAVES_AT = -6, 12
#: A graph that is all one piece stays on its engine if the host takes less than this.
_SMALL_SECONDS = 3e-4
#: The host needs a few passes to warm its caches and its threads, as a loop in eager does.
_MOST_PASSES = 4
#: A verdict holds for inputs of up to this many times the elements that it was reached on.
_HOLDS_FOR = 4


@dataclass
class _Tally:
    score: int = 0
    rounds: list[tuple[float, float]] = field(default_factory=list)

    def add(self, ours: float, hosts: float, least: float) -> None:
        if self.is_open():
            self.rounds.append((ours, hosts))
            self.score += 1 if least <= hosts < ours / _SLOWER else -2

    def is_open(self) -> bool:
        return _STAYS_AT < self.score < _LEAVES_AT and len(self.rounds) < _MOST_ROUNDS

    def refusals(self, piece: Piece, what: str) -> list[Refusal]:
        if self.score < _LEAVES_AT:
            return []
        assert piece.target is not None
        ours, hosts = (statistics.median(side) * 1e3 for side in zip(*self.rounds, strict=True))
        reason = f"its {what} took {ours:.3g} ms with its cuts, and {hosts:.3g} ms on the host"
        return [Refusal.of(node, piece.target, "slower", reason) for node in piece.nodes]


@dataclass(eq=False)
class _Lap:
    """One step of a call."""

    piece: Piece
    runner: object
    args: Sequence[Any]
    seconds: float
    ended_workers: bool


@dataclass
class Trial:
    """A call that is timed."""

    number: int
    elements: int
    laps: list[_Lap] = field(default_factory=list)

    def run(self, piece: Piece, runner: object, run: threads.Run, args: Sequence[Any]) -> Outcome:
        acc = runner if isinstance(runner, AccPiece) else None
        threads.were_dismissed()
        before, start = acc and acc.milestones(), time.perf_counter()
        results, reason, move = run(args)
        seconds = time.perf_counter() - start
        if acc is None or (reason is None and acc.milestones() == before):
            self.laps.append(_Lap(piece, runner, args, seconds, threads.were_dismissed()))
        return results, reason, move


class Race:
    """Each acc piece is held to the host's time for it, and the whole graph to the host's too,
    since an engine also slows the host pieces around it."""

    def __init__(self, runners: Sequence[object]) -> None:
        pieces = [r.piece for r in runners if isinstance(r, AccPiece) and r.may_be_given_up]
        self._tallies, self._whole = {piece.name: _Tally() for piece in pieces}, _Tally()
        self._steps, self.is_open = len(runners), bool(pieces)
        self._calls = self._spoilt = self._most_elements = 0

    def trial(self, elements: int) -> Trial | None:
        """Asked once for each call. `elements` are those of its inputs whose sizes change."""
        self._calls = number = self._calls + 1
        return Trial(number, elements) if number > _WARM_CALLS and number % 2 else None

    @without_modes()
    def score(self, trial: Trial) -> Move | None:
        """A call with a check, a build or a fallback says nothing, nor does one beside another."""
        if len(trial.laps) < self._steps or trial.number != self._calls:
            self._spoilt += 1
            self.is_open &= self._spoilt < _MOST_SPOILT
            return None
        self._most_elements = max(self._most_elements, trial.elements)
        return self._round(trial.laps)

    def _round(self, laps: list[_Lap]) -> Move | None:
        tallies, least = self._tallies, 0.0 if laps[1:] else _SMALL_SECONDS
        doubted = [lap for lap in laps if lap.piece.name in tallies and not _is_brisk(lap)]
        if not doubted:
            self.is_open = False
            return None
        if any(lap.ended_workers for lap in doubted):  # The code around has to start them again.
            restart = threads.seconds_to_start()
            for lap in doubted:
                lap.seconds += restart * lap.ended_workers
        hosts = {lap.piece.name: lap.seconds for lap in laps}
        hosts |= _on_the_host([lap for lap in laps if lap in doubted or _is_plain_host_code(lap)])
        ours = 0.0
        for lap in laps:
            if tally := tallies.get(name := lap.piece.name):
                tally.add(lap.seconds, hosts[name], least)
            # A piece that loses leaves by itself, which may be enough for the others.
            is_leaving = tally is not None and tally.score > 0
            ours += min(lap.seconds, hosts[name]) if is_leaving else lap.seconds
        self._whole.add(ours, sum(hosts.values()), least)
        refusals = [
            refusal
            for piece in (lap.piece for lap in doubted)
            for refusal in tallies[piece.name].refusals(piece, "piece")
            or self._whole.refusals(piece, "graph")
        ]
        if refusals or not any(tally.is_open() for tally in (self._whole, *tallies.values())):
            self.is_open = False
        up_to = _HOLDS_FOR * self._most_elements or math.inf
        return Move(doubted[0].piece, tuple(refusals), up_to=up_to) if refusals else None


def _is_plain_host_code(lap: _Lap) -> bool:
    unrepeatable = (is_opaque(n) or is_random(n) or acts_on_the_world(n) for n in lap.piece.nodes)
    return isinstance(lap.runner, HostPiece) and not any(unrepeatable)


def _is_brisk(lap: _Lap) -> bool:
    """Takes the work to grow with the elements of the inputs."""
    assert isinstance(lap.runner, AccPiece)
    pairs = zip(lap.runner.module.graph.find_nodes(op="placeholder"), lap.args, strict=True)
    inputs = [(node, arg) for node, arg in pairs if torch.is_tensor(arg) and not is_weight(node)]
    traced = sum(_torch.hint(tensors_of(node)[0].numel()) for node, _ in inputs)
    growth = sum(arg.numel() for _, arg in inputs) / traced if traced else 1
    work = sum(map(flops, lap.piece.nodes)) * growth
    return bool(lap.seconds > _LONG and work > _BRISK_FLOPS * lap.seconds)


def _on_the_host(laps: list[_Lap]) -> dict[str, float]:
    """Each piece's least time. A long pass is repeated only if it may yet win."""
    least = {lap.piece.name: math.inf for lap in laps}
    for done in range(_MOST_PASSES):
        for lap in laps:
            assert isinstance(lap.runner, AccPiece | HostPiece)
            start = time.perf_counter()
            lap.runner.on_host(*lap.args)
            least[lap.piece.name] = min(least[lap.piece.name], time.perf_counter() - start)
        enough = _LONG / 2 if done else max(_LONG, 1.2 * sum(lap.seconds for lap in laps))
        if sum(least.values()) > enough:
            break
    dismiss_threads()  # They would slow the engines' next call.
    return least
