"""How a rule is registered."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Node

from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.ir.eligibility import kind_of
from fxsplit_backend.ir.value import INT, Kind, Value

aten, prims = torch.ops.aten, torch.ops.prims

#: By overload or its name, or by operator for all of its overloads. A rule takes the node and then
#: every argument of the schema, with tensors as values. Its result is cast to the traced dtype.
RULES: dict[Any, Callable[..., Any]] = {}

Rule = TypeVar("Rule", bound=Callable[..., Any])


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def result_kind(node: Node) -> Kind:
    return kind_of(tensors_of(node)[0].dtype)


def unavailable(reason: str) -> Value:
    """Stands for one result of several. The node is refused only if the graph uses it."""
    return Value("unavailable", (), INT, (), reason=reason)
