"""The report as a Page."""

from fxsplit_backend.report import views, words
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.page import HOST, Drawing, Group, Page, Table


def render(report: Json) -> str:
    graphs = report["graphs"]
    targets = list(dict.fromkeys(target for graph in graphs for target in graph["targets"]))
    tables = [
        *views.attached_tables(report),
        _refused(report),
        _graph_breaks(report),
        views.pieces_table(report, "Pieces", [[p] for p in views.placed_pieces(report)]),
        _facts(report),
        views.layers_table(report, folded=False),
    ]
    if any(map(views.limits_applied, graphs)):
        before = [[piece] for piece in views.placed_pieces(report, "pieces_before_limits")]
        tables.append(views.pieces_table(report, "Pieces before small ones were removed", before))
    return Page(
        title=views.title(report),
        summary=views.summary(report),
        drawings=[_drawing(report, index, targets) for index in range(len(graphs))],
        tables=[*tables, views.support_table(report)],
        advice=[item["text"] for item in report["advice"]],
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
    return Drawing(
        title=f"graph {index}: {graph['kind']}, {words.count_of(graph['calls'], 'call')}",
        nodes=graph["nodes"],
        sources=graph["sources"],
        groups=[_group(report, piece, targets) for piece in graph["pieces"]],
        facts=facts,
        alerts=alerts,
        causes={r["node"]: r["cause"] for r in graph["refusals"] if r["cause"]},
    )


def _group(report: Json, piece: Json, targets: list[str]) -> Group:
    target, calls = piece["target"], piece["calls"]
    caption = (
        f"{target or 'host'}, {words.count_of(len(piece['nodes']), 'node')}, "
        f"{words.percent(piece['flops_share'])} of the FLOPs"
    )
    facts = {
        "in": words.size(piece["bytes_in"]),
        "out": words.size(piece["bytes_out"]),
        "weights": words.size(piece["weight_bytes"]),
        "max calls/s": words.rate(piece["max_calls_per_second"]),
    }
    if report["origin"] == "run":
        facts["calls"] = f"{calls['engine']} on the engine, {calls['host']} on the host"
    colour = HOST if target is None else targets.index(target)
    return Group(piece["name"], caption, piece["nodes"], colour, facts | views.piece_facts(piece))


def _refused(report: Json) -> Table:
    refused = views.refused(report)
    rows = [
        [r.count, r.op, r.source, r.module, r.runs_on, "\n".join(r.reasons), " <- ".join(r.because)]
        for r in refused
    ]
    columns = ["nodes", "operator", "source", "module", "runs on", "reason", "pulled by"]
    searches = [" ".join(filter(None, (r.op, r.source, r.module))) for r in refused]
    return Table("Refused", columns, rows, searches=searches)


def _graph_breaks(report: Json) -> Table:
    rows = [
        [
            item["source"],
            item["code"],
            ", ".join(map(str, item["ends_graphs"])),
            "\n".join(filter(None, [views.break_consequence(item), item["reason"]])),
        ]
        for item in report["graph_breaks"]
    ]
    return Table("Graph breaks", ["source", "code", "ends graph", "Dynamo's reason"], rows)


def _facts(report: Json) -> Table:
    rows = [
        [views.piece_name(report, index, piece), key, value]
        for index, piece in views.placed_pieces(report)
        for key, value in views.piece_facts(piece).items()
    ]
    return Table("Notes", ["piece", "note", "value"], rows)
