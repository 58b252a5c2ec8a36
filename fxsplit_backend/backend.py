"""The entry point that torch.compile calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend import capture
from fxsplit_backend.options import parse_options
from fxsplit_backend.runtime.graph import CompiledGraph


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Dynamo's graph -> functional ATen graphs -> a plan -> pieces, lowered on their first call."""
    settings = parse_options(options, mode)
    return capture.for_each_aten_graph(graph, inputs, settings, CompiledGraph)
