"""A plan as plain data: its pieces, its refusals with their causes, and the node support."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fxsplit_backend.graph.values import is_tensor, is_weight, op_name, unpacked_from, value_of
from fxsplit_backend.graph.work import result_bytes
from fxsplit_backend.plan import Piece, Plan, Refusal
from fxsplit_backend.plan.support import ask
from fxsplit_backend.report.nodes import Json, describe_nodes, dtype_name

#: The rules that judge a node itself. The others move a node for the sake of its surroundings.
OWN_RULES = ("target", "exclude_ops", "exclude_modules", "operator_support", "culprit")

_LONGEST_CHAIN = 16


def describe_plan(plan: Plan) -> Json:
    nodes, sources = describe_nodes(plan.graph.graph)
    work = {node["name"]: node["flops"] for node in nodes}
    chains = _chains(plan.refusals)
    return {
        "targets": [target.name for target in plan.targets],
        "has_link": _has_link(plan),
        "pieces": _pieces(plan.pieces, plan, work),
        "pieces_before_limits": _pieces(plan.pieces_before_limits, plan, work),
        "refusals": [
            {**vars(refusal), "chain": chains[refusal.node] if refusal.cause else []}
            for refusal in plan.refusals
        ],
        "support": _support(plan),
        "nodes": nodes,
        "sources": sources,
    }


def _has_link(plan: Plan) -> bool:
    """Whether tensors may leave the host's memory at a cut, as for any vendor's device."""
    return not all(target.abilities.computes_on_host_device for target in plan.targets)


def _pieces(pieces: Sequence[Piece], plan: Plan, work: dict[str, int]) -> list[Json]:
    total = sum(work[node.name] for piece in pieces for node in piece.nodes)
    described = []
    for piece in pieces:
        inside = set(piece.nodes)
        taken = {source for node in piece.nodes for source in node.all_input_nodes} - inside
        given = [
            n for n in piece.nodes if any(u not in inside and u not in plan.sizes for u in n.users)
        ]
        flops = sum(work[node.name] for node in piece.nodes)
        described.append(
            {
                "name": piece.name,
                "target": None if piece.target is None else piece.target.name,
                "ops": dict(Counter(map(op_name, piece.nodes))),
                "nodes": [node.name for node in piece.nodes],
                "flops": flops,
                "flops_share": flops / total if total else 0.0,
                "bytes_in": sum(result_bytes(node) for node in taken if not is_weight(node)),
                "bytes_out": sum(map(result_bytes, given)),
                "weight_bytes": sum(map(result_bytes, filter(is_weight, taken))),
            }
        )
    return described


def _chains(refusals: Sequence[Refusal]) -> dict[str, list[str]]:
    """For each pulled node, its cause, that one's cause, and so on.

    A long chain keeps its first links and its last, so that the report grows with the graph.
    """
    cause_of = {refusal.node: refusal.cause for refusal in refusals if refusal.cause}
    chains: dict[str, list[str]] = {}
    for name in cause_of:
        path: dict[str, None] = {}
        while name in cause_of and name not in chains and name not in path:
            path[name] = None
            name = cause_of[name]
        for link in reversed(path):
            cause = cause_of[link]
            chain = [n for n in (cause, *chains.get(cause, ())) if n != link]
            chains[link] = chain if len(chain) <= _LONGEST_CHAIN else [*chain[:-2], chain[-1]]
    return chains


def _support(plan: Plan) -> list[Json]:
    """A row for each target, operator, argument types and verdict."""
    refused = {(r.node, r.target): r.reason for r in plan.refusals if r.rule in OWN_RULES}
    rows: dict[tuple[str, str, tuple[str, ...], str, str | None], list[str]] = {}
    for node in (node for piece in plan.pieces for node in piece.nodes):
        if unpacked_from(node) is not None:  # It goes wherever its tuple is made.
            continue
        call = op_name(node), _argument_dtypes(node), _argument_types(node)
        asked = True
        for target in plan.targets:
            reason = refused.get((node.name, target.name))
            if reason is None and not asked:
                reason = ask(target, node)
            asked = asked and reason is not None  # The planner stops at the first that accepts.
            rows.setdefault((target.name, *call, reason), []).append(node.name)
    return [
        {
            "target": target,
            "op": op,
            "dtypes": list(dtypes),
            "arguments": arguments,
            "supported": reason is None,
            "reason": reason,
            "count": len(nodes),
            "nodes": nodes,
        }
        for (target, op, dtypes, arguments, reason), nodes in rows.items()
    ]


def _argument_types(node: Node) -> str:
    """As in "Tensor(float32), [int], eps=float": what a target's kernel for the node is given."""
    named = (f"{name}={_type(argument)}" for name, argument in node.kwargs.items())
    return ", ".join([*map(_type, node.args), *named])


def _type(argument: Any) -> str:
    value = value_of(argument) if isinstance(argument, Node) else argument
    if isinstance(value, torch.Tensor):
        return f"Tensor({dtype_name(value.dtype)})"
    if isinstance(value, tuple | list):
        return f"[{' | '.join(sorted(set(map(_type, value))))}]"
    return "None" if value is None else type(value).__name__


def _argument_dtypes(node: Node) -> tuple[str, ...]:
    """Of each tensor argument. A list of tensors gives each of its dtypes once."""
    dtypes: list[str] = []
    for argument in (*node.args, *node.kwargs.values()):
        items = argument if isinstance(argument, tuple | list) else [argument]
        tensors = [value_of(item) for item in items if isinstance(item, Node) and is_tensor(item)]
        dtypes += dict.fromkeys(dtype_name(tensor.dtype) for tensor in tensors)
    return tuple(dtypes)
