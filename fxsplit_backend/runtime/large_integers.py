"""Finds the nodes whose integers keep tripping an engine's guard, such as those that hash ids."""

from typing import Any

import torch
from torch.fx import Interpreter, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.host import for_the_host
from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.runtime.moves import Move
from fxsplit_backend.targets.build import Example


@without_modes()
def move_large_integers(piece: Piece, call: Example) -> Move | None:
    """All that reads or makes one on this call goes to the host, and the rest stays."""
    if piece.target is None or not (bits := piece.target.abilities.int_bits):
        return None
    large: set[Node] = set()

    class Watching(Interpreter):
        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            if any(_reaches(leaf, 1 << bits) for leaf in _torch.tree_leaves(result)):
                large.add(node)
            return result

    Watching(for_the_host(call.module)).run(*call.args)
    names = {user.name for node in large for user in (node, *node.users)}
    reason = f"its integers keep reaching 2^{bits}, from where the engine is inexact"
    refusals = [
        Refusal.of(n, piece.target, "guard", reason) for n in piece.nodes if n.name in names
    ]
    return Move(piece, tuple(refusals)) if refusals else None


def _reaches(value: Any, limit: int) -> bool:
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64):
        return False
    return bool(value.numel()) and max(-int(value.min()), int(value.max())) >= limit
