"""Runs a graph on the host, and variations of that run beside it, one node at a time.

A result is handed over as soon as it is made, and then dropped. So checking a training graph, whose
results are all its activations, keeps no second set of them.
"""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.host import host_targets, once_per_module
from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.errors import is_out_of_memory
from fxsplit_backend.graph.values import is_opaque, is_random, is_view, op_name, tensors_of

Values = dict[Node, Any]


class Variation:
    """Changes the inputs or the results of nodes. It must not write to the values it is shown."""

    def inputs(self, node: Node, values: Values) -> Values:
        return values

    def result(self, node: Node, value: Any, exact: Any) -> Any:
        return value


@once_per_module
def generators_of(module: GraphModule) -> set[torch.device]:
    """The devices whose generators the graph may draw from. The others are left alone."""
    nodes = module.graph.nodes
    if not any(map(_may_draw, nodes)):
        return set()
    return {torch.device("cpu"), *(t.device for n in nodes for t in tensors_of(n) if not t.is_meta)}


def _may_draw(node: Node) -> bool:
    return is_random(node) or is_opaque(node)


def is_empty(node: Node) -> bool:
    """Whether the node's result is uninitialised memory."""
    return isinstance(node.target, _torch.OpOverload) and _makes_empty(node.target)


@functools.cache
def _makes_empty(op: Any) -> bool:
    return str(op).startswith(("aten.empty", "aten.new_empty", "prims.empty"))


class _Turn(NamedTuple):
    """A node to run, and the nodes whose values can then be dropped, by position in the graph."""

    node: int
    dropped: list[int]


@once_per_module
def _running_order(module: GraphModule) -> list[_Turn]:
    """An argument has its turn when it is first read: a backward graph's are all activations."""
    places = {node: position for position, node in enumerate(module.graph.nodes)}
    calls = (node for node in places if node.op != "placeholder")
    nodes = list(dict.fromkeys(n for call in calls for n in (*call.all_input_nodes, call)))[:-1]
    turns = {node: _Turn(places[node], []) for node in nodes}
    last_user = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    for source, user in last_user.items():
        turns[user].dropped.append(places[source])
    return list(turns.values())


def side_by_side(
    module: GraphModule,
    args: Sequence[Any],
    variations: Sequence[Variation] = (),
    times: list[float] | None = None,
) -> Iterator[tuple[int, Any, list[Any]]]:
    """Yields each result's position, its value, and its values in the variations still running.

    All draw the same random numbers. Unless varied, empty tensors hold zeros. `times` gets the
    seconds of each operator in the run that is not varied.
    """
    graph, interpreter = module.graph, Interpreter(module, garbage_collect_values=False)
    results: Any = graph.output_node().args[0]
    positions: dict[Node, list[int]] = {}
    for position, result in enumerate(results):
        if isinstance(result, Node):
            positions.setdefault(result, []).append(position)
        else:
            yield position, result, []
    arguments = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
    nodes = list(graph.nodes)
    targets = dict(zip(nodes, host_targets(module), strict=True))
    generators = generators_of(module) if variations else set()

    def run(node: Node, values: Values) -> Any:
        if node.op == "placeholder":
            return arguments[node]
        given = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        value = getattr(interpreter, node.op)(targets[node], *given)
        return value.zero_() if is_empty(node) else value

    def vary(variation: Variation, node: Node, values: Values, before: RandomState) -> Any:
        inputs = variation.inputs(node, {n: values[n] for n in node.all_input_nodes})
        changed = {n: value for n, value in inputs.items() if value is not exact[n]}
        if not changed:
            return variation.result(node, exact[node], exact[node])
        with RandomState(before.devices):
            if _may_assert_on_the_device(node, changed, exact):
                run(node, _torch.tree_map_only(torch.Tensor, torch.Tensor.cpu, inputs))
            before.restore()
            return variation.result(node, run(node, inputs), exact[node])

    exact: Values = {}
    varied: dict[Variation, Values] = {variation: {} for variation in variations}
    undrawn = RandomState(())
    for place, dropped in _running_order(module):
        node = nodes[place]
        before = RandomState(generators) if generators and _may_draw(node) else undrawn
        start = time.perf_counter()
        exact[node] = run(node, exact)
        if times is not None:
            times.append(time.perf_counter() - start)
        for variation, values in list(varied.items()):
            try:
                values[node] = vary(variation, node, values, before)
            except (RuntimeError, IndexError) as error:  # Such as an index that moved out of range.
                if is_out_of_memory(error):
                    raise
                del varied[variation]
        for position in positions.get(node, ()):
            yield position, exact[node], [values[node] for values in varied.values()]
        for source, values in itertools.product(dropped, (exact, *varied.values())):
            del values[nodes[source]]


#: Their kernels assert on the values of floats or booleans.
_ASSERTING = (
    *("aten._assert_async.", "aten._functional_assert_async.", "aten.masked_scatter."),
    *("aten.bernoulli.", "aten.binary_cross_entropy.", "aten.multinomial.", "aten.poisson."),
)


def _may_assert_on_the_device(node: Node, changed: Values, exact: Values) -> bool:
    """Whether a varied input may trip a GPU kernel's assertion, which ends all use of the GPU."""
    tensors = {n: t for n, t in changed.items() if isinstance(t, torch.Tensor) and _is_on_a_gpu(t)}
    if op_name(node).startswith(_ASSERTING):
        return bool(tensors)
    if is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return False
    return any(
        tensor.dtype in (torch.int32, torch.int64) and not torch.equal(tensor, exact[source])
        for source, tensor in tensors.items()
    )


def _is_on_a_gpu(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)
