"""Which target has each node, while the planner is still changing its mind."""

from torch.fx import GraphModule, Node

from fxsplit_backend.plan.data import Refusal, Rule
from fxsplit_backend.target import Target


class Assignment:
    """`target_of` holds every call except the sizes, in graph order. None is the host."""

    def __init__(self, graph: GraphModule, sizes: set[Node]) -> None:
        self.graph = graph
        self.sizes = sizes
        self.target_of: dict[Node, Target | None] = {}
        self._refusals: dict[Node, list[Refusal]] = {}

    def refuse(self, node: Node, refusal: Refusal) -> None:
        self._refusals.setdefault(node, []).append(refusal)

    def to_host(self, node: Node, rule: Rule, reason: str, cause: Node | None = None) -> None:
        """Take a node away from its target, and record why."""
        target = self.target_of[node]
        assert target is not None
        self.refuse(node, Refusal.of(node, target, rule, reason, cause))
        self.target_of[node] = None

    def restore(self, node: Node, target: Target) -> None:
        """Undo `to_host`, if the node is on the host."""
        if self.target_of[node] is None:
            self._refusals[node].pop()
            self.target_of[node] = target

    def refusals(self) -> tuple[Refusal, ...]:
        return tuple(r for node in self.target_of for r in self._refusals.get(node, ()))
