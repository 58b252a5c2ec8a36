"""What follows when an engine does not serve a call: a warning, an error or a move to the host."""

from fxsplit_backend.errors import Declined, FxsplitError
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.runtime.large_integers import move_large_integers
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.targets.build import Fault
from fxsplit_backend.verify.check import run_on_host
from fxsplit_backend.verify.verdict import judge

EARLIER = "Earlier results may have been wrong."
#: A guard keeps tripping once it has done so this often, and on one call in as many.
_TRIPS = 8


class Pending(Declined):
    """The host serves a call because no engine is ready for it. That needs no warning."""


class Failures:
    """Handles one piece's failures. Once there is a `reason`, the host serves all its calls."""

    def __init__(self, core: Core) -> None:
        self._core, self._trips = core, 0
        self.reason: str | None = None
        self._move: Move | None = None

    def blame(self, fault: Fault, call: Call, is_late: bool) -> None:
        """Finds the nodes at fault, and has them moved to the host."""
        core, example = self._core, self._core.example(call)
        if self._move is not None:
            return
        if core.is_repeatable and fault.stage != "compare":
            run_on_host(example)  # A bad input raises what eager raises.
        verdict = judge(core.piece, example, fault, core.options.repro_dir, core.verifies)
        finding = verdict.finding + f" {EARLIER}" * (is_late and fault.stage == "compare")
        if core.options.on_error == "raise":
            raise FxsplitError(finding) from fault.cause
        self._move = Move(core.piece, verdict.refusals, warning=f"{finding} {verdict.consequence}")
        self.reason = f"on {'a later' if is_late else 'its first'} call it {fault}"

    def explain(self, why: Declined | Fault, call: Call, calls: int) -> tuple[str, Move | None]:
        """Gives the reason and any move, once the host has served the last of `calls`."""
        core = self._core
        if self.reason is not None or isinstance(why, Pending):
            return self.reason or str(why), self._move
        if isinstance(why, Fault) and core.options.on_error == "raise":
            raise FxsplitError(f"{core} {why}") from why.cause
        reason = f"the engine raised {why.detail}" if isinstance(why, Fault) else str(why)
        core.warn(
            f"{core} left a call to the host, because {reason}. The result is PyTorch's, and the "
            "engine stays on; fxsplit_backend.record() counts such calls."
        )
        self._trips += 1
        is_often = self._trips >= _TRIPS and self._trips * _TRIPS >= calls
        # At powers of two, since other guards than those on integers may go on tripping.
        if is_often and self._trips.bit_count() == 1 and not core.options.require_full:
            return reason, move_large_integers(core.piece, core.example(call))
        return reason, None
