"""A graph's nodes as plain data."""

from typing import Any

import torch
from torch.fx import Graph, Node

from fxsplit_backend.graph.origin import Source, module_path, source_of
from fxsplit_backend.graph.values import is_call, is_weight, op_name, value_of
from fxsplit_backend.graph.work import flops

Json = dict[str, Any]


def describe_nodes(graph: Graph) -> tuple[list[Json], list[Json]]:
    """Each node but the output, and the distinct source lines that they refer to by index."""
    sources: dict[Source, int] = {}
    nodes = []
    for node in graph.nodes:
        if node.op == "output":
            continue
        call = is_call(node)
        source = source_of(node) if call else None
        nodes.append(
            {
                "name": node.name,
                "kind": "call" if call else "weight" if _is_state(node) else "input",
                "op": op_name(node) if call else None,
                "inputs": [source.name for source in node.all_input_nodes],
                "value": _value(value_of(node)),
                "flops": flops(node),
                "module": module_path(node) if call else None,
                "source_index": source and sources.setdefault(source, len(sources)),
            }
        )
    return nodes, [describe_source(source) for source in sources]


def describe_source(source: Source) -> Json:
    return {"source": str(source), "file": source.file, "line": source.line, "code": source.code}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_state(node: Node) -> bool:
    return is_weight(node) or isinstance(value_of(node), torch.nn.Parameter)


def _value(value: Any) -> str:
    """As in "float32[s77, 384]". A symbolic size prints as its expression, and adds no guard."""
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_value, value))})"
    plain = isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool | None)
    return str(value) if plain else type(value).__name__
