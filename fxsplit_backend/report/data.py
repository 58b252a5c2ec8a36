"""A recording as plain data: each plan's description, with the counts and notes of this moment."""

import copy
import json
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from fxsplit_backend._torch.breaks import Break, BreakLog
from fxsplit_backend._torch.calls import Model
from fxsplit_backend.graph.origin import Source
from fxsplit_backend.graph.work import flops
from fxsplit_backend.report import advice, ranking, remedies
from fxsplit_backend.report.clock import PLACES
from fxsplit_backend.report.nodes import Json, describe_source
from fxsplit_backend.report.recording import GraphRecord, Recording
from fxsplit_backend.report.split import describe_plan
from fxsplit_backend.runtime.events import OWN

SCHEMA = 1

#: The outcome of a preview's trial of each acc piece, by its identity.
Trials = Mapping[Hashable, Json]

_NO_SOURCE = dict.fromkeys(("source", "file", "line", "code"))


#: Graph breaks, each with the model that met it, if that is known.
Met = Sequence[tuple[Model | None, Break]]


def breaks_of(recording: Recording, log: BreakLog | None = None) -> Met:
    """Those that `log` has, and the earlier ones that still keep a called model's code in eager."""
    met: list[tuple[Model | None, Break]] = []
    # A model that ran as one graph has no part in eager, whatever became of its class before.
    graphs = (record.graph for record in recording.records())
    whole = {g.captured.model for g in graphs if not (g.breaks or g.captured.graph_break)}
    for model, code in recording.models().items():
        own = [*(log.breaks(code) if log else ()), *([] if model in whole else code.given_up())]
        met += [(model, each) for each in own + code.at_the_limit()]
    return met + [(None, each) for each in (log.breaks() if log else ())]


def describe(
    recording: Recording, met: Met, bandwidth: float, trials: Trials | None = None
) -> Json:
    records, eager_calls = recording.records(), recording.eager_calls()
    graphs = [_graph(record, bandwidth, trials or {}) for record in records]
    models = [record.graph.captured.model for record in records]
    on_the_way = [(m, b) for m, r in zip(models, records, strict=True) for b in r.graph.breaks]
    changes = [graph.pop("changes") for graph in graphs]
    report = {
        "schema": SCHEMA,
        "origin": "run" if trials is None else "preview",
        "bandwidth": bandwidth,
        "time": _time(recording, records) if trials is None else None,
        "eager_calls": [{"model": m, "reason": r, "calls": n} for (m, r), n in eager_calls.items()],
        "graph_breaks": _graph_breaks(graphs, models, [*on_the_way, *met]),
        "graphs": graphs,
        "attachments": [],
    }
    return {**report, "advice": remedies.with_others(report, ranking.ranked(graphs, changes))}


def _time(recording: Recording, records: Sequence[GraphRecord]) -> Json:
    seconds, start = recording.clock.seconds(), recording.clock.start or math.inf
    tracings = [record.graph.tracing for record in records]
    shares: Counter[int] = Counter()
    for trace in list(recording.traces):
        own = [i for i, each in enumerate(tracings) if trace.start < (each.at or 0) < trace.end]
        shares.update(dict.fromkeys(own, trace.seconds / (len(own) or 1)))
    # One trace may make several graphs, such as a forward and a backward one.
    made = Counter(id(tracing.metrics) for tracing in tracings)
    own_seconds = [each.seconds and each.seconds / made[id(each.metrics)] for each in tracings]
    graphs = [
        {
            "trace_seconds": shares.get(index, own_seconds[index]),
            "cause": tracing.cause,
            "whole_call": copy.copy(records[index].whole_call.seconds),
        }
        for index, tracing in enumerate(tracings)
    ]
    earlier = {
        "tracing": sum(own_seconds[i] or 0 for i, t in enumerate(tracings) if (t.at or 0) < start),
        "lowering": sum(record.lowered_earlier for record in records),
    }
    return {
        **{place: seconds[place] for place in PLACES},
        "total": sum(seconds[place] for place in PLACES),
        "left_out": seconds[OWN],
        "earlier": earlier,
        "calls_waited": any(not trace.is_in_a_warm_up for trace in list(recording.traces)),
        "graphs": graphs,
    }


def _graph(record: GraphRecord, bandwidth: float, trials: Trials) -> Json:
    plan, notes, captured = record.plan, record.graph, record.graph.captured
    described = notes.described
    if described is None or described[0] is not plan:
        static = {**describe_plan(plan), "changes": advice.changes(plan, captured.options)}
        described = notes.described = plan, json.dumps(static)
    ending = captured.graph_break
    graph = {
        "model": captured.model._asdict(),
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


def _graph_breaks(graphs: list[Json], models: Sequence[Model], met: Met) -> list[Json]:
    """One entry for each line. Dynamo meets a break again in every frame around it."""
    found: dict[tuple[str | None, int | None], Json] = {}

    def entry_for(graph_break: Json, model: Model | None) -> Json:
        blank: Json = {"ends_graphs": [], "runs_in_eager": [], "models": []}
        entry = found.setdefault((graph_break["file"], graph_break["line"]), graph_break | blank)
        if model is not None and model._asdict() not in entry["models"]:
            entry["models"].append(model._asdict())
        return entry

    for index, graph in enumerate(graphs):
        if graph["graph_break"]:
            entry_for(graph["graph_break"], models[index])["ends_graphs"].append(index)
    for model, item in met:
        source = Source(item.file, item.line, item.code) if item.file else None
        in_eager = entry_for(_graph_break(item.reason, source), model)["runs_in_eager"]
        if item.skipped and item.skipped not in in_eager:
            in_eager.append(item.skipped)
    return [found[key] for key in sorted(found, key=lambda k: (k[0] or "", k[1] or 0))]
