"""Lets the caller of AOTAutograd step in between the nodes of Dynamo's graph, and leave marks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from fxsplit_backend._torch.fakes import laid_out_like

_library = torch.library.Library("fxsplit_tracing", "DEF")
_library.define("mark(int number, Tensor[] inputs, Tensor[] likes) -> Tensor[]")
#: Stays in a trace even if unused, and returns new tensors with the layouts of `likes`.
MARK = torch.fx.node.has_side_effect(torch.ops.fxsplit_tracing.mark.default)


@torch.library.register_fake("fxsplit_tracing::mark", lib=_library)
def _marked(number: int, inputs: list[Any], likes: list[Any]) -> list[Any]:
    return list(map(laid_out_like, likes))


@contextlib.contextmanager
def before_each_node(
    graph: GraphModule, call: Callable[[Node, dict[Node, Any]], None]
) -> Iterator[None]:
    """`call` is given the node and the values so far. A node that it gives a value is not run."""
    run = PropagateUnbackedSymInts.run_node

    def run_node(interpreter: Any, node: Node) -> Any:
        if interpreter.module is graph:
            call(node, interpreter.env)
        return interpreter.env[node] if node in interpreter.env else run(interpreter, node)

    with mock.patch.object(PropagateUnbackedSymInts, "run_node", run_node):
        yield


def traced_from(node: Node) -> str:
    """The name of the node of Dynamo's graph that an ATen node came from, or ""."""
    return next((str(source.name) for source in node.meta.get("from_node", ())), "")
