"""Runs one program on one target, in this process."""

import warnings
from dataclasses import dataclass, field

import torch

from fxsplit_backend import FxsplitWarning
from fxsplit_backend.runtime.events import Listener, listening_to_all_graphs
from tests.hunt.oracle import difference
from tests.hunt.routes import compiled


@dataclass
class Outcome:
    """Nodes count once for each call. `left_to_host` says why some were not on the engine."""

    finding: str | None = None
    nodes: int = 0
    on_engine: int = 0
    is_packed: bool = False
    left_to_host: set[str] = field(default_factory=set)


class _NodeCounter(Listener):
    def __init__(self, outcome):
        self._outcome = outcome

    def graph_ran(self, graph, plan, reasons):
        outcome = self._outcome
        outcome.left_to_host.update(f"{r.op}: {r.reason}" for r in plan.refusals)
        for piece, reason in zip(plan.pieces, reasons, strict=True):
            padding = graph.pieces.get(piece.identity, {}).get("padding", ())
            outcome.is_packed |= "share_of_work_skipped" in padding
            outcome.nodes += len(piece.nodes)
            outcome.on_engine += len(piece.nodes) if reason is None else 0
            if reason is not None and piece.target is not None:
                outcome.left_to_host.add(reason)


@torch.no_grad()
def run_program(program, target):
    outcome, function = Outcome(), compiled(program, target)
    with warnings.catch_warnings(), listening_to_all_graphs(_NodeCounter(outcome)):
        warnings.simplefilter("ignore", FxsplitWarning)  # A fallback counts against the share.
        for number, call in enumerate(program.calls):
            try:
                got = function([x.clone() for x in call.inputs])
            except Exception as error:  # Eager has run this call, so any error is a finding.
                wrong = f"raised {type(error).__name__}: {error}"
            else:
                wrong = difference(program, call, got)
            if wrong is not None:
                outcome.finding = f"call {number}, {wrong}"
                break
    return outcome
