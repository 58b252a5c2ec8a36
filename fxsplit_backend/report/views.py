"""The sentences and tables that the text and the page share, with repeats folded."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fxsplit_backend.graph.origin import library_of
from fxsplit_backend.report import breaks, times, words
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.page import Selection, Table
from fxsplit_backend.report.split import OWN_RULES
from fxsplit_backend.report.words import count_of, percent

T = TypeVar("T")

_SHOWN_APART = ("layers", "timed checks")
_GETITEM, _UNPACKS = "operator.getitem", "it stays with the node whose results it unpacks"

#: A piece, after its graph's position.
Placed = tuple[int, Json]


@dataclass(frozen=True)
class Refused:
    """Nodes that repeat one refusal. `because` is the chain of causes of the first.

    `flops` are of all calls. It `is_own` if it judges the nodes themselves.
    """

    count: int
    op: str
    source: str | None
    module: str
    reasons: tuple[str, ...]
    runs_on: str
    because: tuple[str, ...]
    nodes: Selection
    flops: int = 0
    is_own: bool = False


def title(report: Json) -> str:
    return "fxsplit preview" if report["origin"] == "preview" else "fxsplit report"


def summary(report: Json, *, full: bool = False) -> list[str]:
    """The headline, then the time, then the rate that a link allows where there is one."""
    graphs, pieces = report["graphs"], placed_pieces(report)
    eager_calls = [
        f"{count_of(each['calls'], 'call')} of {each['model']} ran in eager, as {each['reason']}."
        for each in report.get("eager_calls", ())
    ]
    if not graphs:
        return [
            "No graph ran through fxsplit, so whatever was computed ran in eager.",
            *eager_calls,
        ]
    kinds = Counter(graph["kind"] for graph in graphs)
    counted = words.listed([count_of(count, f"{kind} graph") for kind, count in kinds.items()])
    counted += f" of {words.listed(names)}" if (names := model_names(report)) else ""
    lines = [f"{counted} in {count_of(len(pieces), 'piece')}: {_places(report)}.", *eager_calls]
    if in_eager := [name for item in report["graph_breaks"] for name in item["runs_in_eager"]]:
        which = words.listed(list(dict.fromkeys(in_eager)))
        lines.append(f"No share of the FLOPs is given: {which} ran in eager, which is not counted.")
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


def model_names(report: Json) -> list[str]:
    return list(dict.fromkeys(g["model"]["name"] for g in report["graphs"] if "model" in g))


def whose(report: Json, index: int) -> str:
    """What follows a graph's number, in a report of several models."""
    is_needed = "model" in report["graphs"][index] and len(model_names(report)) > 1
    return f" ({report['graphs'][index]['model']['name']})" if is_needed else ""


def piece_name(report: Json, index: int, piece: Json) -> str:
    several = len(report["graphs"]) > 1
    return piece["name"] + (f" of graph {index}{whose(report, index)}" if several else "")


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


def alike(report: Json, pieces: list[Placed]) -> list[list[Placed]]:
    """A model's pieces of the same operators and calls, as repeated layers give."""

    def key(placed: Placed) -> Hashable:
        model, piece = report["graphs"][placed[0]].get("model"), placed[1]
        return str([model, piece["target"], sorted(piece["ops"].items()), piece.get("calls")])

    return grouped(pieces, key)


def pieces_table(report: Json, heading: str, rows: list[list[Placed]], *, rated: bool) -> Table:
    """A row of several pieces has their nodes and FLOPs in all, and their worst other figures."""
    several = len(report["graphs"]) > 1
    counted = report["origin"] == "run" and any("calls" in row[0][1] for row in rows)
    total = work(report, placed_pieces(report))
    cells = []
    for row in rows:
        index, first = row[0]
        pieces, kind = [piece for _, piece in row], report["graphs"][index]["kind"]
        rates = [p["max_calls_per_second"] for p in pieces if p["max_calls_per_second"]]
        cells.append(
            [
                *([f"{index} {kind}{whose(report, index)}"] if several else []),
                first["name"] + (f" +{len(row) - 1:,} alike" if len(row) > 1 else ""),
                first["target"] or "host",
                f"{len(nodes_of(row)):,}",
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
    """Each node that a target has refused is in one row, as is each node on the host.

    The weightiest come first, and the nodes that others pulled after those that pulled them.
    """
    singles = [single for i, g in enumerate(report["graphs"]) for single in _singles(i, g)]
    folded = []
    for group in grouped(singles, _repeated):
        first = group[0]
        same = all(other.module == first.module for other in group)
        module = first.module if same else words.module_pattern(first.module)
        reasons = tuple(map(words.with_ranges, zip(*(r.reasons for r in group), strict=True)))
        each = [node for single in group for node in single.nodes]
        flops = sum(single.flops for single in group)
        folded.append(
            replace(first, count=len(each), module=module, reasons=reasons, nodes=each, flops=flops)
        )
    return sorted(folded, key=lambda r: (r.runs_on != "host", not r.is_own, -r.flops, -r.count))


def _singles(index: int, graph: Json) -> Iterator[Refused]:
    nodes, by_node = {node["name"]: node for node in graph["nodes"]}, reasons_by_node(graph)
    for piece in graph["pieces"]:
        runs_on = piece["target"] or "host"
        for name in piece["nodes"]:
            node, refusals, selection = nodes[name], by_node.get(name), [(index, name)]
            if piece["target"] and not refusals:
                continue
            if not refusals or (node["op"] == _GETITEM and node["inputs"][0] in by_node):
                yield Refused(1, node["op"], None, "", (_UNPACKS,), runs_on, (), selection)
                continue
            last = refusals[-1]
            yield Refused(
                1,
                last["op"],
                last["source"],
                last["module"] or "",
                tuple(dict.fromkeys(map(reason_of, refusals))),
                runs_on,
                tuple(nodes[cause]["op"] for cause in last["chain"]),
                selection,
                node.get("flops", 0) * max(graph["calls"], 1),
                last["rule"] in OWN_RULES,
            )


def _repeated(single: Refused) -> Hashable:
    reasons = tuple(map(words.without_figures, single.reasons))
    return single.op, single.source, words.module_pattern(single.module), reasons, single.runs_on


def reason_of(refusal: Json) -> str:
    by_engine = refusal["rule"] in ("target", "culprit")
    return f"{refusal['target']}: {refusal['reason']}" if by_engine else refusal["reason"]


def support_table(report: Json) -> Table:
    """A row selects its nodes. An earlier release's report does not name them."""
    rows = [
        {"arguments": ", ".join(row["dtypes"]), **row, "graph": index}
        for index, graph in enumerate(report["graphs"])
        for row in graph["support"]
    ]
    rows.sort(key=lambda row: (row["supported"], row["target"], row["op"], row["arguments"]))
    groups = grouped(rows, lambda row: (row["target"], row["op"], row["arguments"], row["reason"]))
    cells: list[list[Any]] = []
    for group in groups:
        row, count = group[0], sum(other["count"] for other in group)
        verdict = "yes" if row["supported"] else f"no: {row['reason']}"
        cells.append([row["target"], row["op"], row["arguments"], count, verdict])
    columns = ["target", "operator", "arguments", "nodes", "supported"]
    if not all("nodes" in row for row in rows):
        return Table("Node support", columns, cells, searches=[cell[1] for cell in cells])
    selects = [[(row["graph"], name) for row in group for name in row["nodes"]] for group in groups]
    return Table("Node support", columns, cells, selects=selects)


def break_in_words(graph_break: Json) -> str:
    skipped = words.listed(graph_break["runs_in_eager"])
    is_whole = skipped and not breaks.is_the_limit(graph_break)
    consequence = f", so Dynamo does not compile {skipped} itself" if is_whole else ""
    models = words.listed(list(dict.fromkeys(m["name"] for m in graph_break.get("models", ()))))
    library = library_of(graph_break.get("file") or "")
    where = " ".join([f"in {models}"] * bool(models) + [f"(a line of {library})"] * bool(library))
    return f"{where}: " * bool(where) + breaks.in_plain_words(graph_break) + consequence


def recompiles_table(report: Json) -> Table:
    rows = [[f"{index}{whose(report, index)}", cause] for index, cause in times.recompiles(report)]
    return Table("Recompiles", ["graph", "cause"], rows)


def attached_tables(report: Json) -> list[Table]:
    fields = ("title", "columns", "rows", "note", "searches", "selects")
    return [
        Table(**{field: attachment[field] for field in fields if field in attachment})
        for attachment in report["attachments"]
    ]
