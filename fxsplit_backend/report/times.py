"""Where a real run's time went, in sentences. Each second is told once."""

from fxsplit_backend.report import words
from fxsplit_backend.report.nodes import Json

_PLACES = {
    "engines": "on engines",
    "host": "in pieces on the host",
    "cuts": "at cuts",
    "checks": "lowering and checking",
    "tracing": "tracing",
    "outside": "outside every graph (other code, and guards)",
}


def sentences(report: Json) -> list[str]:
    """A preview has none, nor has a report from before they were kept."""
    time = report.get("time")
    if not time or not report["graphs"]:
        return []
    has_engines = any(piece["target"] for graph in report["graphs"] for piece in graph["pieces"])
    places = [place for place in _PLACES if time[place] or (place == "engines" and has_engines)]
    places.sort(key=lambda place: -time[place])
    seconds = [time[place] for place in places]
    shares = zip(words.percents(seconds), places, strict=True)
    parts = ", ".join(f"{share} {_PLACES[place]}" for share, place in shares)
    lines = [f"Of {words.duration(sum(seconds))}: {parts}."] if sum(seconds) else []
    return lines + _compiling(time) + (_against_eager(report) or _against_the_host(report))


def _compiling(time: Json) -> list[str]:
    earlier, verbs = time.get("earlier", {}), {"tracing": "trace", "lowering": "lower"}
    parts = [f"{words.duration(earlier[k])} to {v}" for k, v in verbs.items() if earlier.get(k)]
    lines = [f"Before that, its graphs took {' and '.join(parts)}."] if parts else []
    if time.get("calls_waited"):
        lines.append("To compile before serving, make such calls inside fxsplit.warm_up().")
    return lines


def whole_calls(report: Json) -> list[tuple[int, Json]]:
    """Each graph for which a whole call of its model was timed against eager, with the seconds."""
    graphs = (report.get("time") or {}).get("graphs", ())
    return [
        (index, whole) for index, graph in enumerate(graphs) if (whole := graph.get("whole_call"))
    ]


def _against_eager(report: Json) -> list[str]:
    lines = []
    for index, whole in whole_calls(report):
        name = report["graphs"][index]["model"]["name"]
        name += f" (graph {index})" * (len(report["graphs"]) > 1)
        ours, eager = whole["compiled"], whole["eager"]
        verdict = f"{eager / ours:.2f} times eager's speed" + ", so it is slower" * (ours > eager)
        lines.append(
            f"Unrecorded, a whole call of {name} takes {words.duration(ours)}, and "
            f"{words.duration(eager)} in eager: {verdict}."
        )
    return lines


def _against_the_host(report: Json) -> list[str]:
    notes = (piece["notes"] for graph in report["graphs"] for piece in graph["pieces"])
    timed = [note["timed checks"] for note in notes if "timed checks" in note]
    engine, host, calls = (sum(t[key] for t in timed) for key in ("engine", "host", "calls"))
    if not host:
        return []
    return [
        f"In {words.count_of(calls, 'timed check')}, the engines took {engine / host:.2g} times "
        "the host's time for their pieces. That leaves out each call's own cost: fxsplit bench "
        "times whole calls against eager."
    ]


def recompiles(report: Json) -> list[tuple[int, str]]:
    """Each graph that its function got beside an earlier one, with the cause."""
    graphs = (report.get("time") or {}).get("graphs", ())
    return [(index, graph["cause"]) for index, graph in enumerate(graphs) if graph["cause"]]
