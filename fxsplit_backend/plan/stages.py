"""Cuts a backward pass into stages, between which the activations that it is done with are freed.

A piece holds its inputs until it ends. Uncut, all activations and all gradients would be in memory
at once, where eager has the larger of the two.
"""

from collections.abc import Iterator

from torch.fx import Graph, Node

from fxsplit_backend.graph.values import SAVED, is_tensor, is_view
from fxsplit_backend.graph.work import result_bytes
from fxsplit_backend.plan.data import Run

#: A stage ends once it both holds and has made this share of the larger, and this many bytes.
_SHARE, _LEAST_BYTES = 0.1, 4 << 20


def in_stages(runs: list[Run], graph: Graph) -> list[Run]:
    saved = {node for node in graph.find_nodes(op="placeholder") if node.meta.get(SAVED)}
    if not saved:
        return runs
    gradients = set(graph.output_node().all_input_nodes)
    larger = max(sum(map(result_bytes, nodes)) for nodes in (saved, gradients))
    most = max(_SHARE * larger, _LEAST_BYTES)
    last_user = {s: node for _, nodes in runs for node in nodes for s in node.all_input_nodes}

    def stages(nodes: list[Node]) -> Iterator[list[Node]]:
        start = held = made = 0
        uncrossable: set[Node] = set()
        for end, node in enumerate(nodes[:-1], 1):
            done = [source for source in node.all_input_nodes if last_user[source] is node]
            held += sum(result_bytes(source) for source in done if source in saved)
            uncrossable.difference_update(done)
            if node in last_user and not is_tensor(node):
                uncrossable.add(node)
            if node in gradients:
                made += result_bytes(node)
                if min(held, made) >= most and not uncrossable and _has_work(nodes, end):
                    yield nodes[start:end]
                    start, held, made = end, 0, 0
        yield nodes[start:]

    return [(target, stage) for target, nodes in runs for stage in stages(nodes)]


def _has_work(nodes: list[Node], start: int) -> bool:
    return not all(is_view(nodes[index]) for index in range(start, len(nodes)))
