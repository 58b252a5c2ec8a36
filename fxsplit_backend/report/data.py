"""A recording as plain data: each plan's description, with the counts and notes of this moment."""

import copy
import json
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fxsplit_backend._torch.breaks import Break
from fxsplit_backend.graph.origin import Source
from fxsplit_backend.graph.work import flops
from fxsplit_backend.report import advice, remedies
from fxsplit_backend.report.nodes import Json, describe_source
from fxsplit_backend.report.recording import GraphRecord, Recording
from fxsplit_backend.report.split import describe_plan

SCHEMA = 1

#: The outcome of a preview's trial of each acc piece, by its identity.
Trials = Mapping[Hashable, Json]

_NO_SOURCE = dict.fromkeys(("source", "file", "line", "code"))


class Block(NamedTuple):
    """What went on while recording: breaks, some of which lead to no graph; and the seconds in all
    and in Dynamo. The `report` option has no seconds."""

    breaks: Sequence[Break] = ()
    seconds: float = 0.0
    tracing: float = 0.0


def describe(
    recording: Recording, block: Block, bandwidth: float, trials: Trials | None = None
) -> Json:
    records = recording.records()
    graphs = [_graph(record, bandwidth, trials or {}) for record in records]
    met = [*(b for record in records for b in record.graph.breaks), *block.breaks]
    graph_breaks, changes = _graph_breaks(graphs, met), [graph.pop("changes") for graph in graphs]
    report = {
        "schema": SCHEMA,
        "origin": "run" if trials is None else "preview",
        "bandwidth": bandwidth,
        "time": _time(recording, records, block) if trials is None else None,
        "graph_breaks": graph_breaks,
        "graphs": graphs,
        "attachments": [],
    }
    return {**report, "advice": remedies.around(report, advice.ranked(graphs, changes))}


def _time(recording: Recording, records: Sequence[GraphRecord], block: Block) -> Json:
    seconds = recording.seconds()
    in_graphs, traces = seconds.pop("graphs"), [record.graph.tracing for record in records]
    return {
        **seconds,
        "cuts": max(in_graphs - sum(seconds.values()), 0),
        "tracing": block.tracing,
        "outside": max(block.seconds - block.tracing - in_graphs, 0),
        "graphs": [{"trace_seconds": trace.seconds, "cause": trace.cause} for trace in traces],
    }


def _graph(record: GraphRecord, bandwidth: float, trials: Trials) -> Json:
    plan, notes, captured = record.plan, record.graph, record.graph.captured
    described = notes.described
    if described is None or described[0] is not plan:
        static = {**describe_plan(plan), "changes": advice.changes(plan, captured.options)}
        described = notes.described = plan, json.dumps(static)
    ending = captured.graph_break
    graph = {
        "kind": captured.kind,
        "calls": record.runs,
        "graph_break": ending and _graph_break(ending.reason, ending.source),
        **json.loads(described[1]),
    }
    for piece, entry in zip(plan.pieces, graph["pieces"], strict=True):
        key = piece.identity
        entry["calls"] = _calls(record.calls.get(key, Counter()))
        entry["trial"] = copy.copy(trials.get(key))
        entry["notes"] = copy.deepcopy(dict(notes.pieces.get(key, {})))
    current = {piece.identity for piece in plan.pieces}
    graph["earlier_pieces"] = [
        {
            "target": piece.target and piece.target.name,
            "flops": sum(map(flops, piece.nodes)),
            "calls": _calls(record.calls[key]),
        }
        for key, piece in record.pieces.items()
        if key not in current
    ]
    for entry in graph["pieces"] + graph["pieces_before_limits"]:
        busier = max(entry["bytes_in"], entry["bytes_out"])  # The link carries both ways at once.
        entry["max_calls_per_second"] = bandwidth / busier if busier else None
    limited = [p for p in graph["pieces"] if p["target"] and p["max_calls_per_second"]]
    slowest = min(limited, key=lambda piece: piece["max_calls_per_second"], default=None)
    graph["bottleneck"] = slowest and slowest["name"]
    return graph


def _calls(calls: Counter[str | None]) -> Json:
    reasons = {reason: n for reason, n in calls.items() if reason is not None}
    return {"engine": calls[None], "host": sum(reasons.values()), "host_reasons": reasons}


def _graph_break(reason: str, source: Source | None) -> Json:
    return {"reason": reason, **(_NO_SOURCE if source is None else describe_source(source))}


def _graph_breaks(graphs: list[Json], met: Sequence[Break]) -> list[Json]:
    """One entry for each line. Dynamo meets a break again in every frame around it."""
    found: dict[tuple[str | None, int | None], Json] = {}

    def entry_for(graph_break: Json) -> Json:
        key = graph_break["file"], graph_break["line"]
        return found.setdefault(key, {**graph_break, "ends_graphs": [], "runs_in_eager": []})

    for index, graph in enumerate(graphs):
        if graph["graph_break"]:
            entry_for(graph["graph_break"])["ends_graphs"].append(index)
    for item in met:
        source = Source(item.file, item.line, item.code) if item.file else None
        in_eager = entry_for(_graph_break(item.reason, source))["runs_in_eager"]
        if item.skipped and item.skipped not in in_eager:
            in_eager.append(item.skipped)
    return [found[key] for key in sorted(found, key=lambda k: (k[0] or "", k[1] or 0))]
