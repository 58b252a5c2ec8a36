"""One stage of a traced graph as a module: its nodes and weights, compiled by fxsplit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from fxsplit_backend.placement.trace import Trace
from fxsplit_backend.plan.cut import Excerpt

#: A tensor arrives contiguous, whatever its strides were in the trace, so a view may need a copy.
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class StageGraph:
    """`entering` and `leaving` are what the stage receives and sends, with what it hands on."""

    def __init__(self, traced: Trace, stage_of: Mapping[Node, int], index: int, count: int) -> None:
        self._traced = traced
        self.nodes = [node for node in traced.nodes if stage_of[node] == index]
        outputs = set(traced.outputs)

        def entering(stage: int) -> list[Node]:
            return [
                node
                for node in (*traced.inputs, *traced.nodes)
                if stage_of.get(node, -1) < stage
                and (node in outputs or any(stage_of.get(n, -1) >= stage for n in node.users))
            ]

        self.entering = entering(index) if index else traced.inputs
        self.leaving = entering(index + 1) if index + 1 < count else traced.outputs
        received = set(self.entering)
        self.gives = [node for node in dict.fromkeys(self.leaving) if node not in received]
        used = [source for node in self.nodes for source in node.all_input_nodes]
        self.weights = {traced.weights[n] for n in (*used, *self.gives) if n in traced.weights}

    def module(
        self, weights: Mapping[str, Tensor], device: torch.device
    ) -> tuple[GraphModule, list[Node]]:
        """A module that returns `gives`, and the entering nodes that it takes."""
        excerpt = Excerpt(self.nodes)
        module = excerpt.finish(self._traced.graph, tuple(self.gives))
        graph, takes = module.graph, []
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        body = placeholders[-1].next if placeholders else None
        for original, placeholder in zip(excerpt.inputs, placeholders, strict=True):
            if original not in self._traced.weights:
                takes.append(original)
                continue
            weight = weights[self._traced.weights[original]]
            if isinstance(weight, nn.Parameter):
                module.register_parameter(original.name, weight)
            else:
                module.register_buffer(original.name, weight)
            with graph.inserting_before(body):
                placeholder.replace_all_uses_with(graph.get_attr(original.name))
            graph.erase_node(placeholder)
        for node in graph.nodes:
            if node.target in _VIEWS:
                node.target = torch.ops.aten.reshape.default
            node.args, node.kwargs = map_aggregate(
                (node.args, node.kwargs), lambda a: device if isinstance(a, torch.device) else a
            )
            node.meta.pop("custom", None)
        module.recompile()
        return module.eval(), takes


def compiled(module: GraphModule, options: Mapping[str, Any] | None) -> Callable[..., Any]:
    return torch.compile(module, backend="fxsplit", dynamic=False, options=dict(options or {}))


class StageModule(nn.Module):
    """The schedule cuts the first stage's inputs and joins the last one's results along dimension
    0, so these have one of length 1 in front. `wire` is the device on which tensors are sent."""

    def __init__(
        self,
        graph: StageGraph,
        weights: Mapping[str, Tensor],
        options: Mapping[str, Any] | None,
        *,
        device: torch.device,
        wire: torch.device,
        is_first: bool,
        is_last: bool,
    ) -> None:
        super().__init__()
        module, self._takes = graph.module(weights, device)
        self._run = compiled(module, options) if graph.nodes else module
        self._graph, self._device, self._wire = graph, device, wire
        self._is_first, self._is_last = is_first, is_last

    def forward(self, *received: Tensor) -> tuple[Tensor, ...]:
        values = {
            node: (tensor[0] if self._is_first else tensor).to(self._device).contiguous()
            for node, tensor in zip(self._graph.entering, received, strict=True)
        }
        results = self._run(*(values[node] for node in self._takes))
        values.update(zip(self._graph.gives, results, strict=True))
        if self._is_last:
            return tuple(values[node].contiguous()[None] for node in self._graph.leaving)
        return tuple(values[node].to(self._wire).contiguous() for node in self._graph.leaving)
