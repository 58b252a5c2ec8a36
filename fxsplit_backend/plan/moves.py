"""Moves nodes to later pieces, on request: for a non-tensor value, or to grow an acc piece."""

from collections import Counter
from collections.abc import Mapping

from torch.fx import Node

from fxsplit_backend.graph.values import is_tensor
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.data import Run
from fxsplit_backend.plan.groups import Groups
from fxsplit_backend.plan.order import Needs
from fxsplit_backend.plan.schedule import collect_runs
from fxsplit_backend.target import Target


def move_non_tensor_producers(runs: list[Run], assignment: Assignment, needs: Needs) -> list[Run]:
    """Move the producer of a non-tensor value that one later run uses into that run.

    Whatever waits for the producer goes with it. A producer stays if several runs use it, if a run
    in between waits for it, or if the later run is on another target.
    """
    targets = [target for target, _ in runs]
    run_of = _run_of(runs)
    while wishes := _wishes(assignment, needs, targets, run_of):
        for node in assignment.target_of:
            leader = max(needs[node], key=run_of.__getitem__, default=node)
            number = max(run_of[node], run_of[leader], wishes.get(node, 0))
            run_of[node] = number
            if targets[number] is None and assignment.target_of[node] is not None:
                if node in wishes:
                    cause = next((user for user in node.users if run_of.get(user) == number), None)
                    reason = "its result is not a tensor, and it moved to the piece that uses it"
                else:
                    cause, reason = leader, "it follows a non-tensor value's producer, which moved"
                assignment.to_host(node, "move_non_tensor_nodes_on_boundary", reason, cause)
    return collect_runs(assignment, targets, run_of)


def _wishes(
    assignment: Assignment, needs: Needs, targets: list[Target | None], run_of: dict[Node, int]
) -> dict[Node, int]:
    """The run that each producer can and should move to."""
    latest = dict.fromkeys(run_of, len(targets))
    wishes: dict[Node, int] = {}
    for node in reversed(assignment.target_of):
        own = run_of[node]
        if not is_tensor(node):
            users = [user for user in node.users if user in run_of]
            later = {wishes.get(user, run_of[user]) for user in users} - {own}
            if len(later) == 1:
                (number,) = later
                if number <= latest[node] and (
                    targets[number] is None or targets[number] is targets[own]
                ):
                    wishes[node] = number
        for need in needs[node]:
            limit = wishes.get(node, latest[node]) if run_of[need] == own else own
            latest[need] = min(latest[need], limit)
    return wishes


def extend_run(
    runs: list[Run],
    number: int,
    assignment: Assignment,
    needs: Needs,
    groups: Groups,
    supported: Mapping[Node, Target | None],
) -> list[Run]:
    """Grow a run backwards over the producers that its target supports and no earlier run needs.

    `supported` has each node's target before the limits on pieces sent any to the host.
    """
    target, nodes = runs[number]
    assert target is not None
    run_of = _run_of(runs)
    earlier = [node for node in assignment.target_of if run_of[node] < number]
    from networkx.utils import UnionFind  # Slow to import, and a loaded model plans nothing.

    sets = UnionFind(earlier)
    for node in earlier:
        values = [n for n in node.all_input_nodes if n in run_of and not is_tensor(n)]
        sets.union(groups.get(node, node), node, *(n for n in values if supported[n] is target))
    members: dict[Node, list[Node]] = {}
    for node in earlier:
        members.setdefault(sets[node], []).append(node)
    waiting = Counter(sets[n] for node in earlier for n in needs[node] if sets[n] is not sets[node])

    pending = [sets[need] for node in nodes for need in needs[node] if run_of[need] < number]
    while pending:
        unit = pending.pop()
        if waiting[unit] or not all(supported[n] is target for n in members.get(unit, ())):
            continue
        for node in members.pop(unit, ()):
            run_of[node] = number
            assignment.restore(node, target)
            producers = [sets[need] for need in needs[node] if sets[need] is not unit]
            waiting.subtract(producers)
            pending += producers
    return collect_runs(assignment, [target for target, _ in runs], run_of)


def _run_of(runs: list[Run]) -> dict[Node, int]:
    return {node: number for number, (_, nodes) in enumerate(runs) for node in nodes}
