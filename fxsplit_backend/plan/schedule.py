"""Orders the nodes into as few pieces as their dependencies allow."""

import heapq

from torch.fx import Node

from fxsplit_backend.graph.values import is_tensor, is_weight
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.data import Run
from fxsplit_backend.plan.groups import Groups
from fxsplit_backend.plan.order import Needs, effects_of
from fxsplit_backend.target import Target


def schedule(assignment: Assignment, needs: Needs, groups: Groups) -> list[Run]:
    """Runs in a valid order, each with its nodes in graph order.

    A run takes everything that its target can do at that point. With one target and the host, the
    only freedom left is who starts, so trying both gives the minimum.
    """
    target_of = assignment.target_of
    starts = {id(target): target for target in target_of.values()}.values()
    tries = [_greedy(assignment, needs, groups, start) for start in starts]
    if not tries:
        return []
    targets, run_of = min(tries, key=lambda t: (sum(x is not None for x in t[0]), len(t[0])))
    _sink_weight_work(assignment, targets, run_of, groups)
    return collect_runs(assignment, targets, run_of)


def collect_runs(
    assignment: Assignment, targets: list[Target | None], run_of: dict[Node, int]
) -> list[Run]:
    """Drops the runs that are left empty, and joins neighbours on the same target."""
    runs: list[Run] = []
    members = {}
    for number in sorted(set(run_of.values())):
        if not runs or runs[-1][0] is not targets[number]:
            runs.append((targets[number], []))
        members[number] = runs[-1][1]
    for node in assignment.target_of:
        members[run_of[node]].append(node)
    return runs


def _greedy(
    assignment: Assignment, needs: Needs, groups: Groups, start: Target | None
) -> tuple[list[Target | None], dict[Node, int]]:
    """The target of each run, and the run of each node. A unit is a group or a lone node."""
    nodes = list(assignment.target_of)
    position = {node: index for index, node in enumerate(nodes)}
    unit_of = {node: position[groups.get(node, node)] for node in nodes}
    target_of = [assignment.target_of[node] for node in nodes]
    waiting = dict.fromkeys(unit_of.values(), 0)
    followers: dict[int, list[int]] = {unit: [] for unit in waiting}
    for node, unit in unit_of.items():
        for need in needs[node]:
            if unit_of[need] != unit:
                waiting[unit] += 1
                followers[unit_of[need]].append(unit)
    ready: dict[int, list[int]] = {id(target): [] for target in target_of}
    for unit, count in waiting.items():
        if count == 0:
            heapq.heappush(ready[id(target_of[unit])], unit)

    targets: list[Target | None] = []
    run_of_unit = {}
    queue = ready[id(start)]
    while any(ready.values()):
        queue = queue or min((q for q in ready.values() if q), key=lambda q: q[0])
        targets.append(target_of[queue[0]])
        while queue:
            unit = heapq.heappop(queue)
            run_of_unit[unit] = len(targets) - 1
            for follower in followers[unit]:
                waiting[follower] -= 1
                if waiting[follower] == 0:
                    heapq.heappush(ready[id(target_of[follower])], follower)
    return targets, {node: run_of_unit[unit] for node, unit in unit_of.items()}


def _sink_weight_work(
    assignment: Assignment, targets: list[Target | None], run_of: dict[Node, int], groups: Groups
) -> None:
    """Move work on weights alone to its first user, where it is a constant rather than an input."""
    if any(effects_of(node).barrier for node in run_of):
        return
    written = {key for node in run_of for key in effects_of(node).writes}
    units: dict[Node, list[Node]] = {}
    constant: set[Node] = set()
    for node in assignment.target_of:
        units.setdefault(groups.get(node, node), []).append(node)
        effects = effects_of(node)
        if not effects.writes and written.isdisjoint(effects.reads):
            inputs = node.all_input_nodes
            if all(s in constant or s in assignment.sizes or is_weight(s) for s in inputs):
                constant.add(node)
    for unit in reversed(units.values()):
        if not constant.issuperset(unit):
            continue
        sources = {source for node in unit for source in node.all_input_nodes}.difference(unit)
        if any(source in run_of and not is_tensor(source) for source in sources):
            continue
        users = {user for node in unit for user in node.users}.difference(unit)
        if users and all(user in run_of for user in users):
            first = min(run_of[user] for user in users)
            if targets[first] is assignment.target_of[unit[0]]:
                run_of.update(dict.fromkeys(unit, first))
