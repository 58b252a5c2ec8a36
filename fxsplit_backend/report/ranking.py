"""Joins all graphs' changes into advice, drops what gains nothing, and puts the rest in words."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fxsplit_backend.graph.origin import library_of
from fxsplit_backend.report import breaks
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.words import count_of, listed, percent

#: To be rid of all cuts counts as much as to take this share of the FLOPs off the host.
_WORTH_OF_CUTS = 0.25
#: Advice that joins no pieces has to move this share of the FLOPs.
_LEAST_SHARE = 0.01
SUMS = ("pieces_before", "pieces_after", "nodes", "flops_share", "gain")


def ranked(graphs: Sequence[Json], changes_by_graph: Sequence[Sequence[Json]]) -> list[Json]:
    """Its `gain` is the share of the FLOPs that it would take off the host, plus a part of the
    share of the pieces that it would remove. A graph counts once a call."""
    calls = [max(graph["calls"], 1) for graph in graphs]
    all_pieces = sum(n * len(g["pieces"]) for n, g in zip(calls, graphs, strict=True))
    all_flops = sum(n * p["flops"] for n, g in zip(calls, graphs, strict=True) for p in g["pieces"])
    merged: dict[str, Json] = {}
    for index, graph in enumerate(graphs):
        for change in (*changes_by_graph[index], *_without_break(graph, graphs[index + 1 :])):
            blank = {key: change.get(key) for key in ("obstacles", "options", "remedy", "taker")}
            blank |= {"model": graph["model"], "graphs": [], "places": Counter()}
            key = str([blank[key] for key in ("obstacles", "model", "taker")])
            item = merged.setdefault(key, blank | dict.fromkeys(SUMS, 0))
            share = calls[index] * change["flops"] / (all_flops or 1)
            saved = calls[index] * (change["pieces_before"] - change["pieces_after"])
            gain = share + _WORTH_OF_CUTS * saved / max(all_pieces, all_pieces - saved)
            change = {**change, "flops_share": share, "gain": gain}
            item.update({key: item[key] + change[key] for key in SUMS})
            item["graphs"].append(index)
            for *place, flops in change["places"]:
                item["places"][tuple(place)] += calls[index] * flops
    best = sorted(merged.values(), key=lambda item: (-item["gain"], len(item["obstacles"])))
    is_shared = len({graph["model"]["name"] for graph in graphs}) > 1
    return [_in_words(item, is_shared) for item in best if _is_worth_it(item, best)]


def _is_worth_it(item: Json, others: Sequence[Json]) -> bool:
    """It is not if a part of it gains as much."""
    joins = item["pieces_after"] < item["pieces_before"]
    if item["gain"] <= 0 or not (joins or item["flops_share"] >= _LEAST_SHARE):
        return False
    return not any(
        other["model"] == item["model"]
        and other["gain"] >= item["gain"]
        and len(other["obstacles"]) < len(item["obstacles"])
        and all(obstacle in item["obstacles"] for obstacle in other["obstacles"])
        for other in others
    )


def _without_break(graph: Json, later: Sequence[Json]) -> list[Json]:
    """An acc piece that a break ends could go on into a later graph, if the line is the user's."""
    ending = graph["graph_break"]
    if not ending or not graph["pieces"] or graph["pieces"][-1]["target"] is None:
        return []
    goes_on = any(p["target"] for g in later if g["model"] == graph["model"] for p in g["pieces"])
    if not goes_on or library_of(ending["file"] or "") or breaks.is_recurrent(ending):
        return []
    obstacle = {"kind": "graph_break", "subject": ending["source"] or "an unknown line"}
    change = {"pieces_before": 2, "pieces_after": 1, "nodes": 0, "flops": 0, "places": []}
    return [{"obstacles": [obstacle], "options": {}, "remedy": breaks.remedy(ending), **change}]


def fixing_sizes(model: Json) -> str:
    entry = "fxsplit.accelerate" if model["is_accelerated"] else "torch.compile"
    return f"pass dynamic=False to {entry}, which compiles each shape by itself"


def _in_words(item: Json, names_the_model: bool) -> Json:
    """A place is an obstacle's kind, an operator, where that is, its line, and any library."""
    places = [place for place, _ in item["places"].most_common()]
    text = _sentence(item, places)
    text = f"In {item['model']['name']}, {text}" if names_the_model else text[0].upper() + text[1:]
    sources = list(dict.fromkeys(source for *_, source, _ in places if source))
    kept = {key: item[key] for key in ("obstacles", "graphs", "options", *SUMS)}
    return {"text": text, "sources": sources, **kept}


def _sentence(item: Json, places: Sequence[tuple[Any, ...]]) -> str:
    subjects: dict[str, list[str]] = {}
    for obstacle in item["obstacles"]:
        subjects.setdefault(obstacle["kind"], []).append(obstacle["subject"])
    if "graph_break" in subjects:
        where, remedy = subjects["graph_break"][0], item["remedy"]
        action = f"at {where}, {remedy}" if remedy else f"remove the graph break at {where}"
        return f"{action}: that would let a piece go on past that line."

    named = functools.partial(_operators, places)
    if "library" in subjects:
        cost = f"{_moved(item)} on the host"
        if (before := item["pieces_before"]) > (after := item["pieces_after"]):
            cost += f", and makes {before:,} pieces where {after:,} would do"
        return (
            f"no option and no line of yours changes what {listed(subjects['library'])} calls: "
            f"{listed(named('library'))}. That keeps {cost}."
        )
    actions = [f"pass the options {json.dumps(item['options'])}"] if item["options"] else []
    if "exclude_modules" in subjects and "exclude_modules" not in item["options"]:
        actions.append(f"take {listed(subjects['exclude_modules'])} out of exclude_modules")
    if "symbolic_sizes" in subjects:
        actions.append(fixing_sizes(item["model"]))
    if "float64" in subjects:
        actions.append(f"if float32 will do, use that for {listed(named('float64'))}")
    if operators := named("operator"):
        rewriting = f"write {listed(operators)} with other operators"
        if item["taker"] is None:
            actions.append(rewriting)
        else:
            is_the_users = not any(library for kind, *_, library in places if kind == "operator")
            them = "it" if len(operators) == 1 else "them"
            otherwise = f", or write {them} with other operators" * is_the_users
            actions.append(f"have {item['taker']} accept {listed(operators)}{otherwise}")
    before, after = item["pieces_before"], item["pieces_after"]
    effects = [f"join {before:,} pieces into {after:,}"] if after < before else []
    if item["flops_share"] >= _LEAST_SHARE:
        cost = f", but make {after} pieces of {before}" if after > before else ""
        effects.append(f"take {_moved(item)} off the host{cost}")
    return f"{'; and '.join(actions)}: that would {' and '.join(effects)}."


def _operators(places: Sequence[tuple[Any, ...]], kind: str) -> list[str]:
    """Each once, at its weightiest place. Other lines follow, and other layers are counted."""
    found: dict[str, dict[str, None]] = {}
    for _, op, where, *_ in (place for place in places if place[0] == kind):
        found.setdefault(op, {})[where] = None
    named = []
    for op, (first, *others) in found.items():
        are_lines = all(where.startswith("at ") for where in others)
        also = listed(others, 2) if are_lines else f"in {count_of(len(others), 'other place')}"
        named.append(f"{op} {first}" + f" (and {also})" * bool(others))
    return named


def _moved(item: Json) -> str:
    return f"{count_of(item['nodes'], 'node')} ({percent(item['flops_share'])} of the FLOPs)"
