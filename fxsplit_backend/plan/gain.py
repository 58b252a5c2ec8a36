"""Keeps on the host an island that would gain less on a CPU engine than its cuts cost."""

from torch.fx import Node

from fxsplit_backend.graph import work
from fxsplit_backend.graph.values import is_view, unpacked_from
from fxsplit_backend.graph.work import flops, result_bytes
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.data import Run

# What an engine saves, in seconds: an operator's dispatch, and a share of its bytes and FLOPs.
_PER_NODE, _PER_BYTE = 1 / work.OPERATORS_A_SECOND, 0.25 / work.BYTES_A_SECOND
_PER_FLOP = 0.1 / work.FLOPS_A_SECOND
#: Entering an engine from host code and leaving it again.
_CUTS = 1e-4
#: An island with this share of the graph's work is its model, however small that is.
_MAIN_SHARE = 0.02


def drop_islands(runs: list[Run], assignment: Assignment) -> bool:
    """Returns whether any run moved."""
    if len(runs) < 2:
        return False
    total, moved = sum(flops(node) for _, nodes in runs for node in nodes), False
    for target, nodes in runs:
        if target is None or not target.abilities.is_timed_on_cpu:
            continue
        gain = sum(map(_gain, nodes))
        if gain < _CUTS and sum(map(flops, nodes)) < _MAIN_SHARE * total:
            reason = "its piece would gain less on the engine than its cuts cost"
            for node in nodes:
                assignment.to_host(node, "gain", reason)
            moved = True
    return moved


def _gain(node: Node) -> float:
    if is_view(node) or unpacked_from(node) is not None:
        return 0.0
    return _PER_NODE + _PER_BYTE * result_bytes(node) + _PER_FLOP * flops(node)
