"""Decides what leaves the engine after a fault, and says so in words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend.options import Options
from fxsplit_backend.plan import Piece, Refusal
from fxsplit_backend.plan.values import is_view
from fxsplit_backend.runtime.culprit import find_culprits
from fxsplit_backend.runtime.trial import Fault, Frozen

_NAMED = 3


@dataclass(frozen=True)
class Verdict:
    refusals: tuple[Refusal, ...]
    finding: str
    consequence: str


def judge(
    piece: Piece,
    core: GraphModule,
    frozen: Frozen,
    args: Sequence[Any],
    fault: Fault,
    options: Options,
    search: bool,
) -> Verdict:
    target = piece.target
    assert target is not None
    finding = f"{piece.name} on {target.name} {fault}."
    culprits = find_culprits(target, core, frozen, args, fault) if search else None
    if not culprits:
        reason = f"its piece {fault}"
        refusals = tuple(Refusal.of(node, target, "culprit", reason) for node in piece.nodes)
        first = next((r for r, n in zip(refusals, piece.nodes, strict=True) if not is_view(n)))
        finding += f" The piece starts with {first.where}."
        return Verdict(refusals, finding, "All of it now runs on the host.")

    refusals = tuple(Refusal.of(c.node, target, "culprit", f"it {c.fault}") for c in culprits)
    places = list(dict.fromkeys(refusal.where for refusal in refusals))
    more = f"; and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
    finding += f" The cause is {'; '.join(places[:_NAMED])}{more}."
    names = dict.fromkeys(".".join(refusal.op.split(".")[:2]) for refusal in refusals)
    quoted = ", ".join(f'"{name}"' for name in names)
    subject = "It now runs" if len(refusals) == 1 else f"These {len(refusals)} nodes now run"
    consequence = f"{subject} on the host; pass exclude_ops=[{quoted}] to skip this search."
    return Verdict(refusals, finding, consequence)
