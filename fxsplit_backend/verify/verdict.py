"""Decides what leaves the engine after a fault, and says so in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.fx import Node

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import is_view, op_name
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.target import Target
from fxsplit_backend.targets.build import Example, Fault
from fxsplit_backend.verify.check import enough_memory
from fxsplit_backend.verify.culprit import Culprit, Failure, find_culprits
from fxsplit_backend.verify.repro import write_repro

#: How many places a warning names, and how many scripts one piece leaves. The report has all.
_NAMED = 3


@dataclass(frozen=True)
class Verdict:
    refusals: tuple[Refusal, ...]
    finding: str
    consequence: str


def judge(
    piece: Piece, example: Example, fault: Fault, repro_dir: Path | None, search: bool
) -> Verdict:
    """`example` is the part of `piece` that showed `fault`. Without `search`, all of it leaves."""
    target = piece.target
    assert target is not None
    whole = Failure(fault, example)
    culprits: list[Culprit] = []
    with enough_memory():
        culprits = find_culprits(target, whole) if search else []
    finding = f"{piece.name} on {target.name} {fault}."
    if culprits:
        nodes = {node.name: node for node in piece.nodes}
        refusals = tuple(_refusal(culprit, nodes, target) for culprit in culprits)
        finding += f" The cause is {_places(culprits, nodes, target)}."
        consequence = _consequence([nodes[culprit.name] for culprit in culprits])
        examples: dict[str, tuple[Refusal, Failure]] = {}
        for refusal, culprit in zip(refusals, culprits, strict=True):
            examples.setdefault(refusal.op, (refusal, culprit.failure))
    else:
        reason = f"its piece {fault}"
        refusals = tuple(Refusal.of(node, target, "culprit", reason) for node in piece.nodes)
        working = (r for r, node in zip(refusals, piece.nodes, strict=True) if not is_view(node))
        first = next(working, refusals[0])
        finding += f" The piece starts with {first.where}."
        consequence = "All of it now runs on the host."
        examples = {first.op: (first, whole)}
    if repro_dir is not None:
        for refusal, failure in list(examples.values())[:_NAMED]:
            finding += _leave_script(repro_dir, target, refusal, failure)
    return Verdict(refusals, finding, consequence)


def _refusal(culprit: Culprit, nodes: Mapping[str, Node], target: Target) -> Refusal:
    partner = "" if culprit.partner is None else f" together with {op_name(nodes[culprit.partner])}"
    reason = f"it {culprit.failure.fault}{partner}"
    return Refusal.of(nodes[culprit.name], target, "culprit", reason)


def _places(culprits: Sequence[Culprit], nodes: Mapping[str, Node], target: Target) -> str:
    """One place for each operator and source line, however many layers repeat it."""
    places: dict[Any, str] = {}
    for culprit in culprits:
        names = filter(None, (culprit.name, culprit.partner))
        ends = [Refusal.of(nodes[name], target, "culprit", "") for name in names]
        place = " together with ".join(end.where for end in ends)
        places.setdefault((ends[0].op, ends[0].source), place)
    more = f"; and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
    return "; ".join(list(places.values())[:_NAMED]) + more


def _consequence(guilty: Sequence[Node]) -> str:
    subject = "It now runs" if len(guilty) == 1 else f"These {len(guilty)} nodes now run"
    operators = [op_name(node) for node in guilty if _torch.operator_name(node.target)]
    names = dict.fromkeys(".".join(name.split(".")[:2]) for name in operators)
    quoted = ", ".join(f'"{name}"' for name in names)
    advice = f"; pass exclude_ops=[{quoted}] to skip this search" if names else ""
    return f"{subject} on the host{advice}."


def _leave_script(folder: Path, target: Target, refusal: Refusal, failure: Failure) -> str:
    try:
        return f" {write_repro(folder, target, refusal, failure)} shows the fault."
    except (OSError, NotImplementedError) as error:
        return f" No script that shows the fault was written: {error}."
