"""Relates the traces of one model on inputs of different shapes."""

from difflib import SequenceMatcher

from torch.fx import Node

from fxsplit_backend.placement.survey import runs_of
from fxsplit_backend.placement.trace import Trace, module_of


def counterparts(one: Trace, other: Trace) -> dict[Node, Node]:
    """For the nodes of `one` that have one, the same node of `other`.

    A model may take another path for another shape, most often for a batch of one.
    """
    pairs = dict(zip(one.inputs, other.inputs, strict=False))
    ours, theirs = _keys(one), _keys(other)
    if ours == theirs:
        return pairs | dict(zip(one.nodes, other.nodes, strict=True))
    for a, b, size in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        pairs.update(zip(one.nodes[a : a + size], other.nodes[b : b + size], strict=True))
    return pairs


def _keys(traced: Trace) -> list[tuple[str, ...]]:
    return [(module_of(node), str(node.target), *_weights(traced, node)) for node in traced.nodes]


def _weights(traced: Trace, node: Node) -> list[str]:
    return [traced.weights[source] for source in node.all_input_nodes if source in traced.weights]


def carry_over(planned: Trace, stage_of: dict[Node, int], traced: Trace) -> dict[Node, int]:
    """The stages of `traced`'s nodes. Each weight stays in the stage that the plan gave it."""
    pairs = counterparts(traced, planned)
    runs = runs_of(traced)
    run_of = {node: index for index, run in enumerate(runs) for node in run}
    sources = [
        {run_of[n] for node in run for n in node.all_input_nodes if n in run_of} - {index}
        for index, run in enumerate(runs)
    ]
    stages: list[int] = []
    for index, run in enumerate(runs):
        known = [node for node in run if pairs.get(node) in stage_of]
        pinned = [node for node in known if _weights(traced, node)]
        stage = stage_of[pairs[(pinned or known)[0]]] if known else (stages or [0])[-1]
        stages.append(stage if pinned else max([stage, *(stages[s] for s in sources[index])]))
    for index in reversed(range(len(runs))):
        for source in sources[index]:
            stages[source] = min(stages[source], stages[index])
    return {node: stages[index] for node, index in run_of.items()}
