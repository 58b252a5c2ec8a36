"""The sentences and tables that the text and the page share, with repeats folded."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fxsplit_backend.report import breaks, times, words
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.page import Selection, Table
from fxsplit_backend.report.words import count_of, percent

T = TypeVar("T")

_SHOWN_APART = ("layers", "timed checks")

#: A piece, after its graph's position.
Placed = tuple[int, Json]


@dataclass(frozen=True)
class Refused:
    """Nodes that repeat one refusal. `because` is the chain of causes of the first."""

    count: int
    op: str
    source: str | None
    module: str
    reasons: tuple[str, ...]
    runs_on: str
    because: tuple[str, ...]
    nodes: Selection


def title(report: Json) -> str:
    return "fxsplit preview" if report["origin"] == "preview" else "fxsplit report"


def summary(report: Json, *, full: bool = False) -> list[str]:
    """The headline, then the time, then the rate that a link allows where there is one."""
    graphs, pieces = report["graphs"], placed_pieces(report)
    if not graphs:
        return ["No graph ran through fxsplit, so whatever was computed ran in eager."]
    kinds = Counter(graph["kind"] for graph in graphs)
    counted = words.listed([count_of(count, f"{kind} graph") for kind, count in kinds.items()])
    lines = [f"{counted} in {count_of(len(pieces), 'piece')}: {_places(report)}."]
    if in_eager := [name for item in report["graph_breaks"] for name in item["runs_in_eager"]]:
        names = words.listed(list(dict.fromkeys(in_eager)))
        lines.append(f"No share of the FLOPs is given: {names} ran in eager, which is not counted.")
    lines += times.sentences(report)
    before = sum(len(graph["pieces_before_limits"]) for graph in graphs)
    if any(limits_applied(graph) for graph in graphs):
        lines.append(f"There were {count_of(before, 'piece')} before small ones were removed.")
    slowest = [(i, piece) for i, piece in pieces if piece["name"] == graphs[i]["bottleneck"]]
    if slowest and (full or has_link(report)):
        index, piece = min(slowest, key=lambda placed: placed[1]["max_calls_per_second"])
        lines.append(
            f"The bottleneck {'is' if has_link(report) else 'on a link would be'} "
            f"{piece_name(report, index, piece)}: a link of {words.size(report['bandwidth'])}/s "
            f"allows it {words.rate(piece['max_calls_per_second'])} calls a second."
        )
    return lines


def _places(report: Json) -> str:
    """A call that an engine left to the host counts for the host."""
    nodes: Counter[str | None] = Counter()
    done: Counter[str | None] = Counter()
    for graph in report["graphs"]:
        for piece in graph["pieces"]:
            nodes[piece["target"]] += len(piece["nodes"])
        for piece in (*graph["pieces"], *graph.get("earlier_pieces", ())):
            engine, host = piece["calls"]["engine"], piece["calls"]["host"]
            done[piece["target"]] += piece["flops"] * (engine if host else max(engine, 1))
            done[None] += piece["flops"] * host
    whose = "the graphs'" if report["graph_breaks"] else "the"
    is_counted = not any(item["runs_in_eager"] for item in report["graph_breaks"])

    def place(what: str, target: str | None) -> str:
        part = percent(done[target] / (done.total() or 1))
        return f"{what} ({part} of {whose} FLOPs)" if is_counted else what

    targets = sorted(nodes, key=lambda target: target is None)
    places = [place(f"{count_of(nodes[t], 'node')} on {t or 'the host'}", t) for t in targets]
    left = [t for t in done if t is not None and t not in nodes and done[t]]
    places += [place(f"and earlier calls on {target}", target) for target in left]
    if done[None] and None not in nodes:
        places.append(place("and calls that fell back to the host", None))
    return ", ".join(places) or "no nodes"


def has_link(report: Json) -> bool:
    return any(graph.get("has_link") for graph in report["graphs"])


def limits_applied(graph: Json) -> bool:
    before, after = graph["pieces_before_limits"], graph["pieces"]
    return [(p["target"], p["nodes"]) for p in before] != [(p["target"], p["nodes"]) for p in after]


def placed_pieces(report: Json, key: str = "pieces") -> list[Placed]:
    return [(i, piece) for i, graph in enumerate(report["graphs"]) for piece in graph[key]]


def piece_name(report: Json, index: int, piece: Json) -> str:
    return piece["name"] + (f" of graph {index}" if len(report["graphs"]) > 1 else "")


def share(report: Json, pieces: Iterable[Placed], total: int | None = None) -> float:
    """Of the FLOPs of all graphs, where a graph counts once for each of its calls."""
    total = work(report, placed_pieces(report)) if total is None else total
    return work(report, pieces) / total if total else 0.0


def work(report: Json, pieces: Iterable[Placed]) -> int:
    return sum(piece["flops"] * max(report["graphs"][i]["calls"], 1) for i, piece in pieces)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def alike(pieces: list[Placed]) -> list[list[Placed]]:
    """Pieces of the same operators and calls, as repeated layers give."""
    return grouped(
        pieces, lambda p: (p[1]["target"], str(sorted(p[1]["ops"].items())), str(p[1].get("calls")))
    )


def pieces_table(report: Json, heading: str, rows: list[list[Placed]], *, rated: bool) -> Table:
    """A row of several pieces has their FLOPs in all, and the worst of their other figures."""
    several = len(report["graphs"]) > 1
    counted = report["origin"] == "run" and any("calls" in row[0][1] for row in rows)
    total = work(report, placed_pieces(report))
    cells = []
    for row in rows:
        index, first = row[0]
        pieces = [piece for _, piece in row]
        rates = [p["max_calls_per_second"] for p in pieces if p["max_calls_per_second"]]
        cells.append(
            [
                *([f"{index} {report['graphs'][index]['kind']}"] if several else []),
                first["name"] + (f" +{len(row) - 1:,} alike" if len(row) > 1 else ""),
                first["target"] or "host",
                f"{len(first['nodes']):,}",
                percent(share(report, row, total)),
                words.size(max(piece["bytes_in"] for piece in pieces)),
                words.size(max(piece["bytes_out"] for piece in pieces)),
                *([words.rate(min(rates, default=None))] if rated else []),
                *([f"{first['calls']['engine']}/{first['calls']['host']}"] if counted else []),
            ]
        )
    columns = ["graph"] * several + ["piece", "runs on", "nodes", "FLOPs", "in", "out"]
    columns += ["max calls/s"] * rated + ["engine/host calls"] * counted
    return Table(heading, columns, cells, selects=list(map(nodes_of, rows)))


def nodes_of(pieces: Iterable[Placed]) -> Selection:
    return [(index, name) for index, piece in pieces for name in piece["nodes"]]


def piece_facts(piece: Json) -> dict[str, str]:
    """What there is to say of a piece besides its figures."""
    facts = {}
    if piece["target"]:
        for reason, count in piece["calls"]["host_reasons"].items():
            facts[f"host calls ({reason})"] = str(count)
    if trial := piece["trial"]:
        facts["trial"] = trial["outcome"] + (f": {trial['detail']}" if trial["detail"] else "")
    notes = {key: value for key, value in piece["notes"].items() if key not in _SHOWN_APART}
    return facts | {key: words.note(value) for key, value in notes.items()}


def layers_table(report: Json, *, folded: bool) -> Table:
    """Of the pieces in an integer precision. If `folded`, like layers share a row."""
    layers = [
        {**layer, "piece": piece_name(report, index, piece)}
        for index, piece in placed_pieces(report)
        for layer in piece["notes"].get("layers", ())
    ]
    groups = [[layer] for layer in layers]
    if folded:
        groups = grouped(layers, lambda layer: (layer["kind"], layer["precision"]))
    rows = [
        [
            words.count_of(len(group), "layer") if folded else group[0]["piece"],
            *([] if folded else [group[0]["layer"]]),
            group[0]["kind"],
            group[0]["precision"],
            f"{math.hypot(*(layer['error'] for layer in group)):.1e}",
            words.size(sum(layer["bytes_saved"] for layer in group)),
        ]
        for group in groups
    ]
    columns = ["kind", "precision", "estimated error", "saved"]
    searches = [group[0]["layer"].partition(",")[0] for group in groups]
    first = ["layers"] if folded else ["piece", "layer"]
    return Table("Precision", first + columns, rows, searches=searches)


def reasons_by_node(graph: Json) -> dict[str, list[Json]]:
    return {group[0]["node"]: group for group in grouped(graph["refusals"], lambda r: r["node"])}


def refused(report: Json) -> list[Refused]:
    """The most frequent first, and the nodes that others pulled after those that pulled them."""
    singles = []
    for index, graph in enumerate(report["graphs"]):
        target_of = {name: piece["target"] for piece in graph["pieces"] for name in piece["nodes"]}
        nodes = {node["name"]: node for node in graph["nodes"]}
        by_node = reasons_by_node(graph)
        for name, refusals in by_node.items():
            last = refusals[-1]
            if last["op"] == "operator.getitem" and nodes[name]["inputs"][0] in by_node:
                continue  # It only unpacks the result of a node that has its own row.
            reasons = tuple(dict.fromkeys(map(reason_of, refusals)))
            because = tuple(nodes[cause]["op"] for cause in last["chain"])
            runs_on = target_of.get(name) or "host"
            place = last["op"], last["source"], last["module"] or ""
            singles.append(Refused(1, *place, reasons, runs_on, because, [(index, name)]))
    folded = []
    for group in grouped(singles, _repeated):
        first = group[0]
        same = all(other.module == first.module for other in group)
        module = first.module if same else words.module_pattern(first.module)
        reasons = tuple(map(words.with_ranges, zip(*(r.reasons for r in group), strict=True)))
        each = [node for single in group for node in single.nodes]
        folded.append(replace(first, count=len(group), module=module, reasons=reasons, nodes=each))
    return sorted(folded, key=lambda r: (r.runs_on != "host", bool(r.because), -r.count))


def _repeated(single: Refused) -> Hashable:
    reasons = tuple(map(words.without_figures, single.reasons))
    return single.op, single.source, words.module_pattern(single.module), reasons, single.runs_on


def reason_of(refusal: Json) -> str:
    by_engine = refusal["rule"] in ("target", "culprit")
    return f"{refusal['target']}: {refusal['reason']}" if by_engine else refusal["reason"]


def support_table(report: Json) -> Table:
    rows = [row for graph in report["graphs"] for row in graph["support"]]
    cells: list[list[Any]] = []
    for group in grouped(rows, lambda r: (r["target"], r["op"], str(r["dtypes"]), r["reason"])):
        row, count = group[0], sum(other["count"] for other in group)
        verdict = "yes" if row["supported"] else f"no: {row['reason']}"
        cells.append([row["target"], row["op"], ", ".join(row["dtypes"]), count, verdict])
    cells.sort(key=lambda cell: (cell[4] == "yes", cell[:3]))
    columns = ["target", "operator", "argument dtypes", "nodes", "supported"]
    return Table("Node support", columns, cells, searches=[cell[1] for cell in cells])


def break_in_words(graph_break: Json) -> str:
    skipped = words.listed(graph_break["runs_in_eager"])
    is_whole = skipped and not breaks.is_the_limit(graph_break)
    consequence = f", so Dynamo does not compile {skipped} itself" if is_whole else ""
    return breaks.in_plain_words(graph_break) + consequence


def recompiles_table(report: Json) -> Table:
    return Table("Recompiles", ["graph", "cause"], times.recompiles(report))


def attached_tables(report: Json) -> list[Table]:
    fields = ("title", "columns", "rows", "note", "searches", "selects")
    return [
        Table(**{field: attachment[field] for field in fields if field in attachment})
        for attachment in report["attachments"]
    ]
