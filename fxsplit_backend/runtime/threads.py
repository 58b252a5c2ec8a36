"""Keeps PyTorch's threads off the cores that an engine's threads need.

After an operator, PyTorch's workers spin in wait for the next, and halve the speed of an engine
that starts meanwhile. So a small host piece never wakes them, and a large acc piece dismisses them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit_backend import _torch
from fxsplit_backend._torch.threads import dismiss_threads, on_one_thread
from fxsplit_backend.graph.arguments import picker
from fxsplit_backend.graph.sizes import changing_elements
from fxsplit_backend.graph.values import is_opaque, is_view
from fxsplit_backend.graph.work import BYTES_A_SECOND, FLOPS_A_SECOND, result_bytes
from fxsplit_backend.plan import Piece
from fxsplit_backend.targets.threads import within_quota

#: Seconds of work on one core, below which a host piece is not worth starting the workers for.
_WORTH_STARTING = 1e-3
#: Below this, an acc piece is not worth ending them for. New ones may start on their caller's core,
#: and then stall it for several time slices.
_WORTH_ENDING = 2e-2

Run = Callable[[Sequence[Any]], Any]


def with_threads(piece: Piece, module: GraphModule, run: Run, beside_engines: bool) -> Run:
    """`run`, with the threads that suit the piece's work at each call's sizes.

    `beside_engines` says that some piece of the plan has an engine with threads of its own.
    """
    run = within_quota(run)
    if piece.has_own_threads:
        return _by_size(piece, module, _WORTH_ENDING, run, partial(_after_dismissing, run))
    # Nothing says how much work is inside an opaque node.
    if beside_engines and piece.target is None and not any(map(is_opaque, piece.nodes)):
        return _by_size(piece, module, _WORTH_STARTING, partial(on_one_thread, run), run)
    return run


def _after_dismissing(run: Run, args: Sequence[Any]) -> Any:
    dismiss_threads()
    return run(args)


def _by_size(piece: Piece, module: GraphModule, limit: float, brief: Run, long: Run) -> Run:
    inside = set(piece.nodes)
    sources = {s for node in piece.nodes for s in node.all_input_nodes if s not in inside}
    moved = sum(
        result_bytes(n) for n in (*sources, *piece.nodes) if not (n in inside and is_view(n))
    )
    seconds = piece.flops / FLOPS_A_SECOND + moved / BYTES_A_SECOND
    changing = changing_elements(module.graph)
    if not changing or (piece.target is not None and seconds >= limit):
        return brief if seconds < limit else long
    # Take the work to grow with the elements of the inputs.
    most = sum(map(_torch.hint, changing.values())) * limit / max(seconds, 1e-9)
    pick, numel = picker(list(changing)), torch.Tensor.numel
    return lambda args: (brief if sum(map(numel, pick(args))) < most else long)(args)
