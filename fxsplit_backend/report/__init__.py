"""What ran where, and why."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fxsplit_backend.plan.values import op_name
from fxsplit_backend.plan.work import flops
from fxsplit_backend.runtime.recording import ACTIVE, Recording


class Report:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def to_dict(self) -> dict[str, Any]:
        graphs = []
        for captured, record in list(self._recording.graphs.items()):
            pieces = []
            for piece in record.plan.pieces:
                calls = record.calls_of(piece)
                reasons = {reason: n for reason, n in calls.items() if reason is not None}
                pieces.append(
                    {
                        "name": piece.name,
                        "target": None if piece.target is None else piece.target.name,
                        "ops": dict(Counter(map(op_name, piece.nodes))),
                        "flops": sum(map(flops, piece.nodes)),
                        "calls": {
                            "engine": calls[None],
                            "host": sum(reasons.values()),
                            "host_reasons": reasons,
                        },
                    }
                )
            refusals = [asdict(refusal) for refusal in record.plan.refusals]
            graphs.append({"kind": captured.kind, "pieces": pieces, "refusals": refusals})
        return {"schema": 1, "graphs": graphs}

    def __str__(self) -> str:
        lines = []
        for graph in self.to_dict()["graphs"]:
            lines.append(f"{graph['kind']} graph")
            for piece in graph["pieces"]:
                nodes = sum(piece["ops"].values())
                lines.append(f"  {piece['name']} {piece['target']} {nodes} nodes {piece['calls']}")
            reasons = Counter((r["op"], r["source"], r["reason"]) for r in graph["refusals"])
            lines += [f"  {n}x {op} at {at}: {why}" for (op, at, why), n in reasons.items()]
        return "\n".join(lines)


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Report on each graph that runs inside the block, in any thread, whenever it was compiled."""
    recording = Recording()
    ACTIVE.append(recording)
    try:
        yield Report(recording)
    finally:
        ACTIVE.remove(recording)
