"""A pattern: the nodes that become one cuDNN graph, and what they compute, for any sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import unpacked_from, value_of


class Unfit(Exception):
    """Why cuDNN cannot take a node of a kind that it knows."""


@dataclass(frozen=True)
class Derived:
    """An operand that PyTorch prepares from weights: once if they are frozen, else on each call."""

    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Slot:
    """Stands for the argument at this position of a fused call."""

    position: int


@dataclass(frozen=True)
class Action:
    """`kind` and `attributes` are the frontend's names, but for "reshape" and "start".

    Every action but the first also takes the result of the one before it.
    """

    kind: str
    operands: tuple[Any, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(kind: str, *operands: Any, **attributes: Any) -> "Action":
        return Action(kind, operands, tuple(attributes.items()))


@dataclass(frozen=True)
class Link:
    """Nodes that are fused together or not at all. The last one has their result."""

    nodes: tuple[Node, ...]
    actions: tuple[Action, ...]


@dataclass(frozen=True)
class Pattern:
    """A head and its tail. Nothing outside the pattern reads any value but its `result`."""

    links: tuple[Link, ...]

    @property
    def nodes(self) -> list[Node]:
        return [node for link in self.links for node in link.nodes]

    @property
    def result(self) -> Node:
        return self.links[-1].nodes[-1]

    @property
    def head(self) -> Action:
        return self.links[0].actions[0]

    def recipe(self) -> tuple[tuple[Action, ...], list[Node | Derived]]:
        """The actions with slots for operands, and the operands in the order of their slots."""
        operands: list[Node | Derived] = []

        def slot(operand: Any) -> Any:
            if not isinstance(operand, Node | Derived):
                return operand
            operands.append(operand)
            return Slot(len(operands) - 1)

        actions = (action for link in self.links for action in link.actions)
        return tuple(replace(s, operands=tuple(map(slot, s.operands))) for s in actions), operands


def arguments(node: Node) -> list[Any]:
    assert isinstance(node.target, _torch.OpOverload)
    return _torch.all_arguments(node.target, node.args, dict(node.kwargs))


def sizes(node: Node) -> tuple[Any, ...]:
    """A traced shape, to compare with another without adding a guard."""
    return tuple(map(_torch.expression, value_of(node).shape))


def with_first_result(node: Node) -> tuple[Node, ...]:
    """A node that returns a tuple, with its `getitem` nodes, of which the first item's is last."""
    used = [user for user in node.users if user.users or not unpacked_from(user)]
    if len(used) != 1 or not unpacked_from(used[0]) or used[0].args[1] != 0:
        raise Unfit("its statistics are used too, as in training, and the target is for inference")
    return (node, *(user for user in node.users if user is not used[0]), used[0])
