"""An acc piece that competes in autotuning."""

from collections.abc import Callable, Sequence
from typing import Any

from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.runtime.piece import AccPiece

Count = Callable[[str | None], None]
Evict = Callable[[Piece, Sequence[Refusal], str], None]


class _Unfit(Exception):
    """Stops a rival before it warns of consequences that its failure does not have."""


class Entrant:
    """Passes a piece's news on to `count` and `evict` once it has won.

    The planned target's failures are passed on from the start, since it serves the calls so far.
    """

    def __init__(
        self, make: Callable[[Count, Evict], AccPiece], count: Count, evict: Evict, planned: bool
    ) -> None:
        self._count, self._evict, self._planned = count, evict, planned
        self._screening = False
        self.has_won = False
        #: Whether the engine served the latest call.
        self.was_served = False
        self.acc = make(self._counted, self._evicted)

    def failure_on(self, args: Sequence[Any]) -> str | None:
        self._screening = True
        try:
            self.acc.run(*args)
        except _Unfit as unfit:
            return str(unfit)
        finally:
            self._screening = False
        return None

    def _counted(self, reason: str | None) -> None:
        self.was_served = reason is None
        if self.has_won or (self._planned and reason is not None):
            self._count(reason)
        elif self._screening and reason is not None:
            raise _Unfit(reason)

    def _evicted(self, piece: Piece, culprits: Sequence[Refusal], reason: str) -> None:
        if self._screening:
            raise _Unfit(reason)
        self.was_served = False
        self._evict(piece, culprits, reason)
