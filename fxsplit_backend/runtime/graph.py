"""A planned graph as the callable that AOTAutograd runs."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend.capture import CapturedGraph
from fxsplit_backend.cut import cut
from fxsplit_backend.plan import Piece, Plan, Refusal
from fxsplit_backend.runtime.piece import AccPiece
from fxsplit_backend.runtime.ranges import in_range
from fxsplit_backend.runtime.recording import Tally, identity

_PLANNED_FOR_HOST = "the plan puts it on the host"


class CompiledGraph:
    """Plans and cuts at once, and does both again when a piece names a culprit."""

    def __init__(self, captured: CapturedGraph) -> None:
        self._captured = captured
        self._tally = Tally(captured)
        self._culprits: list[Refusal] = []
        self._acc_pieces: dict[Hashable, AccPiece] = {}
        self._install(captured.plan())

    def __call__(self, args: list[Any]) -> Any:
        self._tally.runs(self._plan)
        results = self._forward(*args)
        self._tally.ran()
        return results

    def _install(self, plan: Plan) -> None:
        module = cut(plan, return_tuple=True)
        earlier, self._acc_pieces = self._acc_pieces, {}
        for piece in plan.pieces:
            run = self._runner(piece, module.get_submodule(piece.name), earlier)
            run = in_range(piece, run, self._captured.options)
            delattr(module, piece.name)
            setattr(module, piece.name, run)
        self._plan, self._forward = plan, module.forward

    def _runner(
        self, piece: Piece, module: Any, earlier: dict[Hashable, AccPiece]
    ) -> Callable[..., Any]:
        count = functools.partial(self._tally.count, identity(piece))
        if piece.target is None:
            return functools.partial(_run_on_host, module, count)
        key = identity(piece), tuple(n.name for n in module.graph.find_nodes(op="placeholder"))
        acc = earlier.get(key)
        if acc is None:
            graph = weakref.proxy(self)
            acc = AccPiece(piece, module, self._captured.options, count, lambda *a: graph.evict(*a))
        acc.piece = piece
        self._acc_pieces[key] = acc
        return acc.run

    def evict(self, faulty: Piece, culprits: Sequence[Refusal], reason: str) -> None:
        """Plan again with `culprits` on the host, which has just served a call of `faulty`."""
        plan = self._captured.plan([*self._culprits, *culprits])
        self._culprits += culprits
        self._install(plan)
        self._tally.runs(plan)
        nodes = set(faulty.nodes)
        for piece in plan.pieces:
            if not nodes.isdisjoint(piece.nodes):
                self._tally.count(identity(piece), reason)


def _run_on_host(module: GraphModule, count: Callable[[str], None], *args: Any) -> Any:
    count(_PLANNED_FOR_HOST)
    return module.forward(*args)
