"""The rules for values that are not tensors: they stay off the cuts, and tie nodes into groups."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from fxsplit_backend.graph.values import is_tensor, op_name
from fxsplit_backend.options import Options
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.order import Needs

#: For each node in a fusion group, the group's first node.
Groups = dict[Node, Node]


def settle_groups(assignment: Assignment, needs: Needs, options: Options) -> Groups:
    """Apply the boundary rules, and tie each non-tensor value's producer to its users.

    A group also holds every node between its members. One that would have to hold a node of
    another target moves to the host.
    """
    sparing = True
    while True:
        _apply_boundary_rules(assignment, options)
        from networkx.utils import UnionFind  # Slow to import, and a loaded model plans nothing.

        sets = UnionFind()
        # A group that is entered at its first node alone, as a tuple and its items are, cannot
        # close a cycle.
        side_entries = []
        for producer, user in _ties(assignment, options):
            sets.union(producer, user)
            if needs[user] != [producer]:
                side_entries.append(user)
        if not side_entries or _absorb_cycles(assignment, needs, sets, side_entries, sparing):
            first: dict[Node, Node] = {}
            grouped = [node for node in assignment.target_of if node in sets.parents]
            return {node: first.setdefault(sets[node], node) for node in grouped}
        # A chain of overlapping groups would otherwise take a round for each link.
        sparing = False


def _apply_boundary_rules(assignment: Assignment, options: Options) -> None:
    """Move nodes to the host until no non-tensor value enters or leaves a target."""
    if options.allow_non_tensor:
        return
    target_of = assignment.target_of
    pending = [node for node in reversed(target_of) if not is_tensor(node)]
    done: set[Node] = set()
    while pending:
        producer = pending.pop()
        if producer in done:
            continue
        target = target_of[producer]
        users = [user for user in producer.users if user not in assignment.sizes]
        outsider = next((user for user in users if target_of.get(user) is not target), None)
        moved = []
        if target is not None:
            if outsider is None:
                continue
            user = "the caller" if outsider.op == "output" else op_name(outsider)
            reason = f"its result is not a tensor, and {user} needs it outside the target"
            cause = outsider if outsider in target_of else None
            assignment.to_host(producer, "non_tensor_output", reason, cause)
            moved.append(producer)
        done.add(producer)
        for user_node in users:
            if target_of.get(user_node) is not None:
                reason = f"it needs a non-tensor value that {op_name(producer)} makes on the host"
                assignment.to_host(user_node, "non_tensor_input", reason, producer)
                moved.append(user_node)
        for node in moved:
            around = [*node.all_input_nodes, *([] if node is producer else [node])]
            pending += [n for n in around if n in target_of and not is_tensor(n)]


def _ties(assignment: Assignment, options: Options) -> Iterator[tuple[Node, Node]]:
    if options.skip_fusion:
        return
    target_of = assignment.target_of
    for producer, target in target_of.items():
        if target is not None and not is_tensor(producer):
            yield from ((producer, u) for u in producer.users if target_of.get(u) is target)


def _absorb_cycles(
    assignment: Assignment,
    needs: Needs,
    sets: Any,
    side_entries: list[Node],
    sparing: bool,
) -> bool:
    """Merges each cycle of groups on one target. Returns False if others had to be broken.

    With `sparing`, a group leaves only if the foreign node stands between its own members.
    """
    target_of = assignment.target_of
    root = {node: sets[node] if node in sets.parents else node for node in target_of}
    suspects = {root[node] for node in side_entries}
    import networkx as nx

    graph = nx.DiGraph((root[need], root[node]) for node in target_of for need in needs[node])
    cycles = [cycle for cycle in nx.strongly_connected_components(graph) if len(cycle) > 1]
    cycle_of = {unit: number for number, cycle in enumerate(cycles) for unit in cycle}
    members: list[list[Node]] = [[] for _ in cycles]
    for node in target_of:
        if root[node] in cycle_of:
            members[cycle_of[root[node]]].append(node)
    settled = True
    for nodes in members:
        stretches = [list(run) for _, run in itertools.groupby(nodes, lambda n: id(target_of[n]))]
        if len(stretches) == 1:
            sets.union(*nodes)
            continue
        settled = False
        first_seen: dict[Node, int] = {}
        foreign: dict[Node, Node] = {}
        for number, stretch in enumerate(stretches):
            for group in (root[node] for node in stretch if root[node] in suspects):
                start = first_seen.setdefault(group, number)
                if start != number or not sparing:
                    foreign[group] = stretches[start + 1 if start + 1 < len(stretches) else -2][0]
        for node in nodes:
            if other := foreign.get(root[node]):
                reason = f"its fusion group would span {op_name(other)}, which runs elsewhere"
                assignment.to_host(node, "fusion_group", reason, other)
    return settled
