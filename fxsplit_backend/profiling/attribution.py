"""From an engine's kernel to the user's modules and source line."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.utils.flop_counter import flop_registry

from fxsplit_backend.graph.origin import modules_of, source_of
from fxsplit_backend.graph.work import flops
from fxsplit_backend.plan.cut import ORIGINAL
from fxsplit_backend.target import KernelTime

#: What stands for the outermost module, whose path is empty.
ROOT = "(model)"

_CLONE = torch.ops.aten.clone.default


@dataclass(frozen=True)
class Kernel:
    """One kernel's mean time in a call of a piece. `graph` is a position in the report.

    `modules` has several paths if the engine fused them, and none for the engine's own work.
    """

    name: str
    seconds: float
    graph: int
    piece: str
    nodes: tuple[str, ...]
    modules: tuple[str, ...]
    source: str | None


def attribute(
    times: Sequence[KernelTime], nodes: Mapping[str, Node], graph: int, piece: str
) -> list[Kernel]:
    """`nodes` are the operators of the region that was timed, by name and in order."""
    named = [[nodes[name] for name in time.nodes if name in nodes] for time in times]
    _add_unnamed_products(times, named, nodes.values())
    return [_kernel(*pair, graph, piece) for pair in zip(times, named, strict=True)]


def _add_unnamed_products(
    times: Sequence[KernelTime], named: list[list[Node]], nodes: Iterable[Node]
) -> None:
    """An engine may name a fused kernel for its last operators alone, and lose the one that counts.

    So a matrix product or convolution that no kernel names goes, with the nodes after it, to the
    slowest kernel of the first node that is named. One of weights alone was folded, and takes none.
    """
    quickest_first = sorted(range(len(times)), key=lambda index: times[index].seconds)
    kernel_of = {node: named[index] for index in quickest_first for node in named[index]}
    varying: set[Node] = set()
    for node in nodes:
        if any(source.op == "placeholder" or source in varying for source in node.all_input_nodes):
            varying.add(node)
        if node in varying and getattr(node.target, "overloadpacket", None) in flop_registry:
            chain = [node]
            while chain[-1] not in kernel_of and chain[-1].users:
                chain.append(min(chain[-1].users))
            if kernel := kernel_of.get(chain.pop()):
                kernel += chain
                kernel_of.update(dict.fromkeys(chain, kernel))


def _kernel(time: KernelTime, nodes: list[Node], graph: int, piece: str) -> Kernel:
    """A view or a copy that was folded into a kernel did none of its work, and is not blamed."""
    work = {node: 0 if node.target is _CLONE else flops(node) for node in sorted(nodes)}
    working = [node for node in work if work[node]] or list(work)
    paths = [around[-1][0] or ROOT for node in working if (around := modules_of(node))]
    source = source_of(max(working, key=work.__getitem__)) if working else None
    return Kernel(
        name=time.kernel,
        seconds=time.seconds,
        graph=graph,
        piece=piece,
        nodes=tuple(node.meta[ORIGINAL] for node in work),
        modules=tuple(dict.fromkeys(paths)),
        source=None if source is None else str(source),
    )


def shared_path(modules: Sequence[str]) -> list[str]:
    """The parts of the path of the innermost module that holds them all."""
    levels = zip(*([] if path == ROOT else path.split(".") for path in modules), strict=False)
    return [level[0] for level in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)]


def label(modules: Sequence[str], *, within: bool = False) -> str:
    """As in "stem: conv + norm (fused)". `within` leaves out the path that fused modules share."""
    if len(modules) < 2:
        return modules[0] if modules else "(no module)"
    shared = shared_path(modules)
    parts = " + ".join(".".join(m.split(".")[len(shared) :]) or "itself" for m in modules)
    return f"{'.'.join(shared)}: {parts} (fused)" if shared and not within else f"{parts} (fused)"
