"""The user's own maps, keyed by nodes, their names or module paths."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from torch.fx import Node

from fxsplit_backend.errors import nearest
from fxsplit_backend.placement.cost import CostModel, NodeLatency
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.workload import Workload


def keys_for(workload: Workload, given: Mapping[Any, Any], what: str) -> list[list[Any]]:
    """For each operation, the keys that cover it.

    A map by modules may leave out the nodes between modules, which have no weights.
    """
    if not isinstance(given, Mapping):
        raise PlacementError(f"{what} must be a dict, not {given!r}")
    ops = workload.ops
    by_name = {key.name if isinstance(key, Node) else key: key for key in given}
    names = {name for op in ops for name in op.names}
    paths = {path for op in ops for path in _enclosing(op.module)}
    for key in given:
        # A node of the user's graph may compute nothing: a placeholder, a size, an Identity.
        if not isinstance(key, Node) and key not in names and key not in paths:
            hint = nearest(str(key), names | paths)
            raise PlacementError(f"{what}: no node or module that runs is named {key!r}.{hint}")
    # `relu` may name a node and a module. It is the node's in a map that is all node names.
    all_names = all(isinstance(key, Node) or key in names for key in given)
    complete = all(any(name in by_name for name in op.names) for op in ops)
    modules = set() if all_names and complete else paths.intersection(given)

    found = []
    for op in ops:
        keys = [by_name[name] for name in op.names if name in by_name and name not in modules]
        keys = keys or [path for path in _enclosing(op.module) if path in modules][:1]
        if not keys and (op.weights or not modules):
            raise PlacementError(f"{what} leaves out node {op}")
        found.append(keys)
    return found


def _enclosing(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


def given_latencies(cost: CostModel, given: Mapping[Any, Any]) -> list[NodeLatency]:
    """A module's time is shared among its nodes as their estimates are."""
    keys = keys_for(cost.workload, given, "latencies")
    estimates = cost.seconds((next(iter(cost.devices)),))
    covered = defaultdict(list)
    for op, own in enumerate(keys):
        for key in own:
            covered[key].append(op)
    memory, compute = [0.0] * len(keys), [0.0] * len(keys)
    for key, ops in covered.items():
        latency, total = as_latency(key, given[key]), sum(estimates[op] for op in ops)
        for op in ops:
            share = estimates[op] / total if total else 1 / len(ops)
            memory[op] += share * latency.mem_latency_sec
            compute[op] += share * latency.compute_latency_sec
    return list(map(NodeLatency, memory, compute))


def as_latency(key: Any, value: Any) -> NodeLatency:
    pair = tuple(value) if isinstance(value, tuple | list) else (0.0, value)
    if len(pair) != 2 or not all(isinstance(n, Real) and 0 <= float(n) < math.inf for n in pair):
        raise PlacementError(
            f"the latency of {key} must be seconds, or NodeLatency(memory, compute), not {value!r}"
        )
    return NodeLatency(*map(float, pair))
