"""The rules for values that are not tensors: they stay off the cuts, and tie nodes into groups."""

from collections.abc import Iterator

import networkx as nx
from torch.fx import Node

from fxsplit_backend.options import Options
from fxsplit_backend.plan.assignment import Assignment
from fxsplit_backend.plan.order import Needs
from fxsplit_backend.plan.values import is_tensor, op_name

#: For each node in a fusion group, the group's first node.
Groups = dict[Node, Node]


def apply_boundary_rules(assignment: Assignment, options: Options) -> None:
    """Move nodes to the host until no non-tensor value enters or leaves a target."""
    if options.allow_non_tensor:
        return
    target_of = assignment.target_of
    pending = [node for node in reversed(target_of) if not is_tensor(node)]
    while pending:
        producer = pending.pop()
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
        for user_node in users:
            if target_of.get(user_node) is not None:
                reason = f"it needs a non-tensor value that {op_name(producer)} makes on the host"
                assignment.to_host(user_node, "non_tensor_input", reason, producer)
                moved.append(user_node)
        for node in moved:
            around = [*node.all_input_nodes, *([] if node is producer else [node])]
            pending += [n for n in around if n in target_of and not is_tensor(n)]


def form_groups(assignment: Assignment, needs: Needs, options: Options) -> Groups | None:
    """Tie each non-tensor value's producer to its users, and to every node between them.

    A group that would have to hold a node of another target moves to the host. The result is then
    None, and the boundary rules must run again.
    """
    target_of = assignment.target_of
    sets = nx.utils.UnionFind()
    may_cycle = False
    for producer, user in _ties(assignment, options):
        sets.union(producer, user)
        may_cycle = may_cycle or needs[user] != [producer]
    if may_cycle and not _absorb_cycles(assignment, needs, sets):
        return None
    first: dict[Node, Node] = {}
    return {n: first.setdefault(sets[n], n) for n in target_of if n in sets.parents}


def _ties(assignment: Assignment, options: Options) -> Iterator[tuple[Node, Node]]:
    if options.skip_fusion:
        return
    target_of = assignment.target_of
    for producer, target in target_of.items():
        if target is not None and not is_tensor(producer):
            yield from ((producer, u) for u in producer.users if target_of.get(u) is target)


def _absorb_cycles(assignment: Assignment, needs: Needs, sets: nx.utils.UnionFind) -> bool:
    target_of = assignment.target_of
    grouped = set(sets.parents)
    root = {node: sets[node] if node in grouped else node for node in target_of}
    graph = nx.DiGraph((root[need], root[node]) for node in target_of for need in needs[node])
    cycles = [cycle for cycle in nx.strongly_connected_components(graph) if len(cycle) > 1]
    cycle_of = {unit: number for number, cycle in enumerate(cycles) for unit in cycle}
    members: list[list[Node]] = [[] for _ in cycles]
    for node in target_of:
        if root[node] in cycle_of:
            members[cycle_of[root[node]]].append(node)
    settled = True
    for nodes in members:
        example = {id(target_of[node]): node for node in reversed(nodes)}
        if len(example) == 1:
            sets.union(*nodes)
            continue
        settled = False
        for node in [n for n in nodes if n in grouped and target_of[n] is not None]:
            other = next(n for key, n in example.items() if key != id(target_of[node]))
            reason = f"its fusion group would have to span {op_name(other)}, which runs elsewhere"
            assignment.to_host(node, "fusion_group", reason, other)
    return settled
