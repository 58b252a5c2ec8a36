"""The immutable result of planning."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import GraphModule, Node

from fxsplit_backend.graph.origin import module_path, source_of
from fxsplit_backend.graph.values import op_name
from fxsplit_backend.graph.work import flops
from fxsplit_backend.target import Target

#: What made a refusal. The first five judge the node itself; the rest, its surroundings.
Rule = Literal[
    "target",
    "exclude_ops",
    "exclude_modules",
    "operator_support",
    "culprit",
    "non_tensor_input",
    "non_tensor_output",
    "fusion_group",
    "move_non_tensor_nodes_on_boundary",
    "views",
    "min_acc_module_size",
    "max_acc_splits",
    "autotune",
    "slower",
    "guard",
    "gain",
]

#: A piece that has no name yet: its target (None for the host) and its nodes.
Run = tuple[Target | None, list[Node]]


@dataclass(frozen=True)
class Refusal:
    """Why one node is not on one target. `cause` names the node that pulled it away, if any."""

    node: str
    op: str
    target: str
    reason: str
    source: str | None
    module: str | None
    rule: Rule
    cause: str | None = None

    @staticmethod
    def of(
        node: Node, target: Target, rule: Rule, reason: str, cause: Node | None = None
    ) -> "Refusal":
        source = source_of(node)
        return Refusal(
            node=node.name,
            op=op_name(node),
            target=target.name,
            reason=reason,
            source=None if source is None else str(source),
            module=module_path(node),
            rule=rule,
            cause=None if cause is None else cause.name,
        )

    @property
    def where(self) -> str:
        """As in "aten.softplus.default at model.py:88, in decoder.gate"."""
        source = f" at {self.source}" if self.source else f" (node {self.node})"
        return self.op + source + (f", in {self.module}" if self.module else "")

    def __str__(self) -> str:
        return f"{self.where} is not on {self.target}: {self.reason}"


@dataclass(frozen=True)
class Piece:
    """One submodule of the split graph. Its target is None on the host."""

    name: str
    target: Target | None
    nodes: tuple[Node, ...]

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for a piece that a new plan leaves as it was, whatever its new number."""
        return id(self.target), frozenset(self.nodes)

    @functools.cached_property
    def flops(self) -> int:
        return sum(map(flops, self.nodes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Piece, (self.name, self.target, self.nodes)

    @property
    def has_own_threads(self) -> bool:
        return self.target is not None and self.target.has_own_threads


@dataclass(frozen=True)
class Plan:
    """Pieces in running order. `sizes` are in no piece: each piece that uses one recomputes it."""

    graph: GraphModule
    targets: tuple[Target, ...]
    pieces: tuple[Piece, ...]
    pieces_before_limits: tuple[Piece, ...]
    refusals: tuple[Refusal, ...]
    sizes: frozenset[Node]
