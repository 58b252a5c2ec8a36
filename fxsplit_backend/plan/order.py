"""What each node must wait for: its inputs, and the side effects that came before it."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch.fx import Graph, Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.sizes import through_sizes
from fxsplit_backend.graph.values import is_opaque, is_random
from fxsplit_backend.plan.assignment import Assignment

#: The key in `meta` for the `Effects` that were seen while a plain FX node ran.
EFFECTS = "fxsplit_effects"

#: Stands for torch's generator, and for whatever else an opaque operator may touch.
WORLD = "world"

Needs = dict[Node, list[Node]]


@dataclass(frozen=True)
class Effects:
    """The state that a node reads and writes, each named by any key, such as a storage's id.

    No node moves across a `barrier`. `reshapes` means that it changes a tensor's shape in place.
    """

    reads: tuple[Hashable, ...] = ()
    writes: tuple[Hashable, ...] = ()
    barrier: bool = False
    reshapes: bool = False


def effects_of(node: Node) -> Effects:
    if EFFECTS in node.meta:
        effects: Effects = node.meta[EFFECTS]
        return effects
    if _torch.mutates(node.target):
        return Effects(barrier=True)
    return Effects(writes=(WORLD,)) if is_random(node) or is_opaque(node) else _PURE


_PURE = Effects()


def reshapes_in_place(graph: Graph) -> bool:
    return any(EFFECTS in node.meta and node.meta[EFFECTS].reshapes for node in graph.nodes)


def dependencies(assignment: Assignment) -> Needs:
    """For each scheduled node, the scheduled nodes that must run first."""
    needs: Needs = {}
    writer: dict[Hashable, Node] = {}
    readers: dict[Hashable, list[Node]] = {}
    for node in assignment.target_of:
        effects = effects_of(node)
        # Every node reads the key None, and a barrier writes it.
        reads = (*effects.reads, None)
        writes = (*effects.writes, None) if effects.barrier else effects.writes
        first = [n for n in through_sizes(node, assignment.sizes) if n in assignment.target_of]
        first += [writer[key] for key in (*reads, *writes) if key in writer]
        for key in writes:
            first += readers.pop(key, ())
            writer[key] = node
        for key in reads:
            readers.setdefault(key, []).append(node)
        needs[node] = list(dict.fromkeys(first))
    return needs
