"""A planned graph as the callable that AOTAutograd runs."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.errors import warn
from fxsplit_backend.plan import Piece, Plan, Refusal
from fxsplit_backend.plan.cut import cut
from fxsplit_backend.profiling.ranges import in_range
from fxsplit_backend.runtime.lowering import Lowering
from fxsplit_backend.runtime.piece import AccPiece
from fxsplit_backend.runtime.recording import Tally, identity
from fxsplit_backend.runtime.threads import sharing_cores
from fxsplit_backend.targets.gpu import check_machine

_PLANNED_FOR_HOST = "the plan puts it on the host"

_log = logging.getLogger(__name__)


class CompiledGraph:
    """Plans and cuts at once, and does both again when a piece names a culprit."""

    def __init__(self, captured: CapturedGraph) -> None:
        check_machine(captured.targets)
        self._captured = captured
        self._tally = Tally(captured)
        self._culprits: list[Refusal] = []
        self._acc_pieces: dict[Hashable, AccPiece] = {}
        self._warned: set[str] = set()
        self._install(self._plan_with(()))

    def __call__(self, args: list[Any]) -> Any:
        self._tally.runs(self._plan)
        results = self._forward(*args)
        self._tally.ran()
        return results

    def _plan_with(self, culprits: Sequence[Refusal]) -> Plan:
        return self._captured.plan(culprits)

    def _install(self, plan: Plan) -> None:
        module = cut(plan, return_tuple=True)
        earlier, self._acc_pieces = self._acc_pieces, {}
        for piece in plan.pieces:
            run = self._runner(plan, piece, module.get_submodule(piece.name), earlier)
            run = sharing_cores(piece, run, plan)
            run = in_range(piece, run, self._captured.options)
            delattr(module, piece.name)
            setattr(module, piece.name, run)
        self._plan, self._forward = plan, module.forward

    def _runner(
        self, plan: Plan, piece: Piece, module: Any, earlier: dict[Hashable, AccPiece]
    ) -> Callable[..., Any]:
        count = functools.partial(self._tally.count, identity(piece))
        if piece.target is None:
            return functools.partial(_run_on_host, module, count)
        key = self._key(piece, module)
        acc = earlier.get(key)
        if acc is None:
            graph = weakref.proxy(self)
            acc = self._new_acc(plan, piece, module, count, lambda *a: graph.evict(*a))
        acc.piece = piece
        self._acc_pieces[key] = acc
        return acc.run

    @staticmethod
    def _key(piece: Piece, module: GraphModule) -> Hashable:
        return identity(piece), tuple(n.name for n in module.graph.find_nodes(op="placeholder"))

    def _new_acc(
        self, plan: Plan, piece: Piece, module: GraphModule, *listeners: Any, quiet: bool = False
    ) -> AccPiece:
        """What a `quiet` piece has to say of its precision goes only in the report."""
        assert piece.target is not None
        options, note = self._captured.options, functools.partial(self._tally.note, identity(piece))
        share = 1 / sum(other.target is not None for other in plan.pieces)
        say = _log.info if quiet else functools.partial(_warn_once, self._warned)
        lowering = Lowering(piece.target, options, share, note, say)
        return AccPiece(piece, module, options, lowering, *listeners)

    def evict(self, faulty: Piece, culprits: Sequence[Refusal], reason: str) -> None:
        """Plan again with `culprits` on the host, which has just served a call of `faulty`."""
        plan = self._plan_with([*self._culprits, *culprits])
        self._culprits += culprits
        self._install(plan)
        self._tally.runs(plan)
        nodes = set(faulty.nodes)
        for piece in plan.pieces:
            if not nodes.isdisjoint(piece.nodes):
                self._tally.count(identity(piece), reason)


def _warn_once(warned: set[str], message: str) -> None:
    """Once for all of a graph's pieces, whose messages differ only after the colon."""
    if (kind := message.partition(":")[0]) not in warned:
        warned.add(kind)
        warn(message)


def _run_on_host(module: GraphModule, count: Callable[[str], None], *args: Any) -> Any:
    count(_PLANNED_FOR_HOST)
    return module.forward(*args)
