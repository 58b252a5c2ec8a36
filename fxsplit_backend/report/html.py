"""The report as a Page."""

from fxsplit_backend.report import breaks, views, words
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.page import HOST, Drawing, Group, Page, Table

#: The name of the node that stands for a break. No FX node has a space in its own.
_BREAK = "graph break"


def render(report: Json) -> str:
    graphs = report["graphs"]
    targets = list(dict.fromkeys(target for graph in graphs for target in graph["targets"]))
    rated = views.has_link(report)
    tables = [
        *views.attached_tables(report),
        _refused(report),
        _graph_breaks(report),
        views.pieces_table(
            report, "Pieces", [[p] for p in views.placed_pieces(report)], rated=rated
        ),
        views.recompiles_table(report),
        _facts(report),
        views.layers_table(report, folded=False),
    ]
    if any(map(views.limits_applied, graphs)):
        before = [[piece] for piece in views.placed_pieces(report, "pieces_before_limits")]
        tables.append(
            views.pieces_table(report, "Pieces before small ones were removed", before, rated=rated)
        )
    return Page(
        title=views.title(report),
        summary=views.summary(report),
        drawings=[_drawing(report, index, targets) for index in range(len(graphs))],
        tables=[*tables, views.support_table(report)],
        advice=[item["text"] for item in report["advice"]],
        leading=len(report["attachments"]),
    ).html()


def _drawing(report: Json, index: int, targets: list[str]) -> Drawing:
    graph = report["graphs"][index]
    facts: dict[str, dict[str, str]] = {}
    for attachment in report["attachments"]:
        for name, given in attachment["node_facts"].get(str(index), {}).items():
            facts.setdefault(name, {}).update(given)
    alerts = {
        name: "\n".join(dict.fromkeys(map(views.reason_of, refusals)))
        for name, refusals in views.reasons_by_node(graph).items()
    }
    total = views.work(report, views.placed_pieces(report))
    nodes, sources = list(graph["nodes"]), list(graph["sources"])
    groups = [_group(report, index, piece, targets, total) for piece in graph["pieces"]]
    if ending := graph["graph_break"]:
        alerts[_BREAK] = f"A graph break: {breaks.in_plain_words(ending)}"
        facts[_BREAK] = {"Dynamo's reason": ending["reason"]}
        last = [name for piece in graph["pieces"][-1:] for name in piece["nodes"][-1:]]
        where = len(sources) if ending["source"] else None
        nodes.append(
            {"name": _BREAK, "kind": "break", "inputs": last, "value": ending["source"] or ""}
        )
        nodes[-1]["source_index"] = where
        sources.append(ending)
        groups.append(Group("eager", "Python goes on from here", [_BREAK], HOST))
    return Drawing(
        title=f"graph {index}{views.whose(report, index)}: {graph['kind']}, "
        + words.count_of(graph["calls"], "call"),
        nodes=nodes,
        sources=sources,
        groups=groups,
        facts=facts,
        alerts=alerts,
        causes={r["node"]: r["cause"] for r in graph["refusals"] if r["cause"]},
        places=[*targets, "host"],
    )


def _group(report: Json, index: int, piece: Json, targets: list[str], total: int) -> Group:
    target, calls = piece["target"], piece["calls"]
    caption = (
        f"{target or 'host'}, {words.count_of(len(piece['nodes']), 'node')}, "
        f"{words.percent(views.share(report, [(index, piece)], total))} of the FLOPs in graphs"
    )
    facts = {
        "in": words.size(piece["bytes_in"]),
        "out": words.size(piece["bytes_out"]),
        "weights": words.size(piece["weight_bytes"]),
    }
    if report["graphs"][index].get("has_link"):
        facts["max calls/s"] = words.rate(piece["max_calls_per_second"])
    if report["origin"] == "run":
        facts["calls"] = f"{calls['engine']} on the engine, {calls['host']} on the host"
    colour = HOST if target is None else targets.index(target)
    facts |= views.piece_facts(piece)
    return Group(piece["name"], caption, piece["nodes"], colour, facts, place=target or "host")


def _refused(report: Json) -> Table:
    refused = views.refused(report)
    rows = [
        [r.count, r.op, r.source, r.module, r.runs_on, "\n".join(r.reasons), " <- ".join(r.because)]
        for r in refused
    ]
    columns = ["nodes", "operator", "source", "module", "runs on", "reason", "pulled by"]
    return Table("Refused", columns, rows, selects=[r.nodes for r in refused])


def _graph_breaks(report: Json) -> Table:
    rows = [
        [
            item["source"],
            item["code"],
            ", ".join(map(str, item["ends_graphs"])),
            views.break_in_words(item),
        ]
        for item in report["graph_breaks"]
    ]
    selects = [[(i, _BREAK) for i in item["ends_graphs"]] for item in report["graph_breaks"]]
    return Table("Graph breaks", ["source", "code", "ends graph", "cause"], rows, selects=selects)


def _facts(report: Json) -> Table:
    rows = [
        [views.piece_name(report, index, piece), key, value]
        for index, piece in views.placed_pieces(report)
        for key, value in views.piece_facts(piece).items()
    ]
    return Table("Notes", ["piece", "note", "value"], rows)
