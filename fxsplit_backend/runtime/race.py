"""Times a piece beside the host on its early calls, and gives it up if it stays slower."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend._torch.state import dismiss_threads, without_modes
from fxsplit_backend.graph.values import is_weight, tensors_of
from fxsplit_backend.graph.work import flops
from fxsplit_backend.plan import Refusal
from fxsplit_backend.runtime import threads
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.runtime.piece import AccPiece, Outcome

#: So many calls warm the engine up. Then every other one counts, as the host has evicted its data.
_WARM_CALLS = 2
#: A call of this many seconds hides what threads cost. At this rate, it needs no comparison.
_LONG, _BRISK_FLOPS = 0.02, 2e10
#: A loss is a call that takes this many times the host's time. It scores 1, and a win -2.
_SLOWER, _MOST_ROUNDS = 1.03, 60
_STAYS_AT, _LEAVES_AT = -6, 12
#: A graph that is all one piece stays on its engine if the host takes less than this.
_SMALL_SECONDS = 3e-4


class Race:
    """`run` stands for the piece's own, which is given with its threads."""

    def __init__(self, acc: AccPiece, run: threads.Run, *, is_cut: bool) -> None:
        self._acc, self._run = acc, run
        self._least = 0.0 if is_cut else _SMALL_SECONDS
        self._calls = self._score = 0
        self._rounds: list[tuple[float, float]] = []

    def run(self, args: Sequence[Any]) -> Outcome:
        acc = self._acc
        if not acc.is_on_trial:
            return self._run(args)  # type: ignore[no-any-return]
        threads.were_dismissed()
        before, start = acc.milestones(), time.perf_counter()
        results, reason, move = self._run(args)
        seconds = time.perf_counter() - start
        if reason is None and acc.milestones() == before:
            self._calls += 1
            if self._calls > _WARM_CALLS and self._calls % 2:
                move = self._round(args, seconds)
        return results, reason, move

    @without_modes()
    def _round(self, args: Sequence[Any], seconds: float) -> Move | None:
        if seconds > _LONG and self._flops(args) > _BRISK_FLOPS * seconds:
            self._acc.is_on_trial = False
            return None
        if threads.were_dismissed():  # The code around the piece has to start them again.
            seconds += threads.seconds_to_start()
        on_host = self._on_host(args, seconds)
        self._rounds.append((seconds, on_host))
        self._score += 1 if self._least <= on_host < seconds / _SLOWER else -2
        self._acc.is_on_trial = (
            _STAYS_AT < self._score < _LEAVES_AT and len(self._rounds) < _MOST_ROUNDS
        )
        return self._giving_up() if self._score >= _LEAVES_AT else None

    def _flops(self, args: Sequence[Any]) -> float:
        """Takes the work to grow with the elements of the inputs."""
        pairs = zip(self._acc.module.graph.find_nodes(op="placeholder"), args, strict=True)
        inputs = [(n, arg) for n, arg in pairs if torch.is_tensor(arg) and not is_weight(n)]
        traced = sum(_torch.hint(tensors_of(node)[0].numel()) for node, _ in inputs)
        growth = sum(arg.numel() for _, arg in inputs) / traced if traced else 1
        return sum(map(flops, self._acc.piece.nodes)) * growth

    def _on_host(self, args: Sequence[Any], to_beat: float) -> float:
        """The first run finds the caches cold, so there is a second unless it is long and lost."""
        seconds = math.inf
        for _ in range(2):
            start = time.perf_counter()
            self._acc.on_host(*args)
            seconds = min(seconds, time.perf_counter() - start)
            if seconds > max(_LONG, to_beat * 1.2):
                break
        dismiss_threads()  # They would slow the engine's next call.
        return seconds

    def _giving_up(self) -> Move:
        piece = self._acc.piece
        assert piece.target is not None
        ours, theirs = (statistics.median(side) * 1e3 for side in zip(*self._rounds, strict=True))
        reason = (
            f"its piece took {ours:.3g} ms there, with its cuts, and {theirs:.3g} ms on the host"
        )
        refusals = (Refusal.of(node, piece.target, "slower", reason) for node in piece.nodes)
        return Move(piece, tuple(refusals))
