"""Forces cuts, by keeping nodes on the host for their position in the graph alone."""

import weakref
from collections.abc import Callable, Mapping

import torch
from torch.fx import Graph, Node
from torch.fx.passes.operator_support import OperatorSupportBase

from fxsplit_backend.graph.values import is_call, tensors_of, unpacked_from


class HostAt(OperatorSupportBase):
    """`on_host` is asked about a node's position among those that compute tensors."""

    def __init__(self, on_host: Callable[[int], bool]) -> None:
        self._on_host = on_host
        self._names: weakref.WeakKeyDictionary[Graph, set[str]] = weakref.WeakKeyDictionary()

    def is_node_supported(self, submodules: Mapping[str, torch.nn.Module], node: Node) -> bool:
        graph = node.graph
        if graph not in self._names:
            steps = [
                n for n in graph.nodes if is_call(n) and tensors_of(n) and not unpacked_from(n)
            ]
            self._names[graph] = {n.name for at, n in enumerate(steps) if self._on_host(at)}
        return node.name not in self._names[graph]


#: Between them, "even" and "odd" cut every pair of neighbours in both directions.
CUTS: dict[str, Callable[[int], bool]] = {
    "uncut": lambda position: False,
    "even": lambda position: position % 2 == 0,
    "odd": lambda position: position % 2 == 1,
    "thirds": lambda position: position % 3 == 2,
}
