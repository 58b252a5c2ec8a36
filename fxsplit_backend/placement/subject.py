"""What is placed: a model and an example call, traced."""

import functools
import hashlib
from dataclasses import dataclass

from torch import nn

from fxsplit_backend.graph.values import op_name, value_of
from fxsplit_backend.placement.packing import Call, Shape
from fxsplit_backend.placement.skeleton import Skeleton
from fxsplit_backend.placement.trace import Trace, name_of, trace


@dataclass(frozen=True, eq=False)
class Subject:
    skeleton: Skeleton
    call: Call
    traced: Trace

    @classmethod
    def of(cls, model: nn.Module, call: Call) -> "Subject":
        skeleton = Skeleton(model)
        return cls(skeleton, call, trace(skeleton, call))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the graph and the shapes of its weights, not of their values or their device."""
        weights = [
            (name, str(Shape.of(value_of(node))))
            for node, name in self.traced.weights.items()
            if node.users
        ]
        nodes = [
            (name_of(node), op_name(node), [source.name for source in node.all_input_nodes])
            for node in self.traced.nodes
        ]
        return hashlib.sha256(repr((sorted(weights), nodes)).encode()).hexdigest()
