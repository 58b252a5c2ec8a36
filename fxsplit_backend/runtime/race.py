"""Times a piece that looks slow beside the host, and gives it up if it stays clearly slower."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from fxsplit_backend._torch.state import dismiss_threads, without_modes
from fxsplit_backend.graph.work import flops
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.runtime.moves import Move

#: So many calls warm the engine up. After them, one that reaches this rate ends the race.
_WARM_CALLS, _BRISK_FLOPS = 3, 2e10
#: The engine has to take this many times as long in so many calls, before it keeps up in a few.
_CLEARLY, _LOSSES, _WINS = 1.1, 30, 3
#: A graph that is all one piece stays on its engine if the host takes less than this.
_SMALL_SECONDS = 3e-4


class Race:
    """It is over once `is_over` is set, and lost if there is a `move` too."""

    def __init__(self, piece: Piece, host: Callable[..., Any], *, is_cut: bool) -> None:
        self._host, self._flops = host, sum(map(flops, piece.nodes))
        self._least = 0.0 if is_cut else _SMALL_SECONDS
        self._calls = self._wins = 0
        self._losses: list[tuple[float, float]] = []
        self.is_over = False
        self.move: Move | None = None

    def enter(self, piece: Piece, args: Sequence[Any], seconds: float) -> None:
        """The engine has served this call in `seconds`, with no check."""
        self._calls += 1
        if self._calls <= _WARM_CALLS:
            return
        if self._flops > _BRISK_FLOPS * seconds:
            self.is_over = True
        elif self._least <= (on_host := self._on_host(args)) < seconds / _CLEARLY:
            self._losses.append((seconds, on_host))
        else:
            self._wins += 1
            self.is_over = self._wins >= _WINS
        if len(self._losses) >= _LOSSES and not self.is_over:
            self.move, self.is_over = self._giving_up(piece), True

    @without_modes()
    def _on_host(self, args: Sequence[Any]) -> float:
        start = time.perf_counter()
        self._host(*args)
        seconds = time.perf_counter() - start
        dismiss_threads()  # They would slow the engine's next call.
        return seconds

    def _giving_up(self, piece: Piece) -> Move:
        assert piece.target is not None
        ours, theirs = (statistics.median(side) * 1e3 for side in zip(*self._losses, strict=True))
        reason = f"its piece took {ours:.3g} ms there and {theirs:.3g} ms on the host"
        refusals = (Refusal.of(node, piece.target, "slower", reason) for node in piece.nodes)
        return Move(piece, tuple(refusals))
