"""Where a real run's time went, in sentences."""

from fxsplit_backend.report import words
from fxsplit_backend.report.nodes import Json

_PLACES = {
    "engines": "on engines",
    "host": "in pieces on the host",
    "cuts": "at cuts and in guards",
    "checks": "lowering and checking",
    "tracing": "tracing",
    "outside": "outside every graph (eager code and Dynamo's guards)",
}


def sentences(report: Json) -> list[str]:
    """A preview has none, nor has a report from before they were kept."""
    time = report.get("time")
    if not time or not report["graphs"]:
        return []
    spent = {place: time[place] for place in _PLACES if time[place]}
    parts = [
        f"{words.percent(seconds / sum(spent.values()))} {_PLACES[place]}"
        for place, seconds in sorted(spent.items(), key=lambda item: -item[1])
    ]
    lines = [f"Of {words.duration(sum(spent.values()))}: {', '.join(parts)}."] if spent else []
    return lines + _against_eager(report) + _compiling(report, time)


def _against_eager(report: Json) -> list[str]:
    notes = (piece["notes"] for graph in report["graphs"] for piece in graph["pieces"])
    timed = [note["timed checks"] for note in notes if "timed checks" in note]
    engine, host, calls = (sum(t[key] for t in timed) for key in ("engine", "host", "calls"))
    if not engine:
        return []
    checks = words.count_of(calls, "timed check")
    return [f"In {checks}, the engines ran at {host / engine:.2g} times eager's speed."]


def _compiling(report: Json, time: Json) -> list[str]:
    traced = sum(graph["trace_seconds"] or 0 for graph in time["graphs"])
    notes = (piece["notes"] for graph in report["graphs"] for piece in graph["pieces"])
    lowered = sum(note.get("lowering_seconds", 0) for note in notes)
    if not traced + lowered:
        return []
    line = (
        f"Compiling took {words.duration(traced)} to trace and {words.duration(lowered)} to lower"
    )
    ahead = "; to pay that before serving, make such calls inside fxsplit.warm_up()"
    return [line + (ahead if time["tracing"] else "") + "."]


def recompiles(report: Json) -> list[tuple[int, str]]:
    """Each graph that its function got beside an earlier one, with the cause."""
    graphs = (report.get("time") or {}).get("graphs", ())
    return [(index, graph["cause"]) for index, graph in enumerate(graphs) if graph["cause"]]
