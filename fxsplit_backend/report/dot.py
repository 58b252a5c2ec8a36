"""The report for Graphviz. Weights are left out."""

import graphviz

from fxsplit_backend.errors import nearest
from fxsplit_backend.report import views, words
from fxsplit_backend.report.nodes import Json
from fxsplit_backend.report.split import OWN_RULES

_SUPPORTED, _PULLED, _UNSUPPORTED, _OUTSIDE = "#cfe8cf", "#fde3b0", "#f4b0a8", "#eceef1"
_KEY = "green: on an engine; amber: supported, but on the host; red: not supported"
_LONGEST_LINE = 120


def render(report: Json) -> str:
    drawing = _blank(_KEY)
    for index, graph in enumerate(report["graphs"]):
        with drawing.subgraph(name=f"cluster_{index}") as box:
            box.attr(label=_label(f"graph {index}{views.whose(report, index)}: {graph['kind']}"))
            _draw(box, index, graph, graph["pieces"])
    return str(drawing.source)


def render_piece(report: Json, index: int, name: str) -> str:
    graphs = report["graphs"]
    if not 0 <= index < len(graphs):
        raise ValueError(
            f"there is no graph {index} in a report of {words.count_of(len(graphs), 'graph')}"
        )
    pieces = {piece["name"]: piece for piece in graphs[index]["pieces"]}
    if name not in pieces:
        raise ValueError(f"graph {index} has no piece {name!r}.{nearest(name, pieces)}")
    drawing = _blank(_KEY)
    _draw(drawing, index, graphs[index], [pieces[name]])
    return str(drawing.source)


def _blank(caption: str) -> graphviz.Digraph:
    font = {"fontname": "Helvetica", "fontsize": "11"}
    return graphviz.Digraph(
        "fxsplit",
        graph_attr={"label": caption, "labelloc": "t", **font},
        node_attr={"shape": "box", "style": "rounded,filled", **font},
    )


def _draw(drawing: graphviz.Digraph, index: int, graph: Json, pieces: list[Json]) -> None:
    """The pieces, and outside them the inputs that they take."""
    nodes = {node["name"]: node for node in graph["nodes"]}
    ids = {name: f"n{index}_{position}" for position, name in enumerate(nodes)}
    refusals = views.reasons_by_node(graph)
    drawn = dict.fromkeys(name for piece in pieces for name in piece["nodes"])
    for position, piece in enumerate(pieces):
        with drawing.subgraph(name=f"cluster_{index}_{position}") as box:
            facts = (f"{key}: {value}" for key, value in views.piece_facts(piece).items())
            box.attr(label=_label(f"{piece['name']} on {piece['target'] or 'the host'}", *facts))
            for name in piece["nodes"]:
                node, reasons = nodes[name], refusals.get(name, [])
                unsupported = reasons and reasons[-1]["rule"] in OWN_RULES
                colour = _SUPPORTED if piece["target"] else _UNSUPPORTED if unsupported else _PULLED
                lines = [node["op"], f"{name}: {node['value']}", node["module"]]
                if reasons and node["source_index"] is not None:
                    source = graph["sources"][node["source_index"]]
                    lines.append(f"{source['source']}: {source['code']}")
                lines += dict.fromkeys(map(views.reason_of, reasons))
                box.node(ids[name], _label(*lines), fillcolor=colour)
    edges = [
        (s, name) for name in drawn for s in nodes[name]["inputs"] if nodes[s]["kind"] != "weight"
    ]
    for source in dict.fromkeys(source for source, _ in edges if source not in drawn):
        drawing.node(ids[source], _label(f"{source}: {nodes[source]['value']}"), fillcolor=_OUTSIDE)
    drawing.edges((ids[source], ids[name]) for source, name in edges)


def _label(*lines: str | None) -> str:
    """Graphviz would read backslashes, entities and a label in angle brackets as markup."""
    plain = (words.shortened(words.printable(line), _LONGEST_LINE) for line in lines if line)
    escaped = (graphviz.escape(line.replace("&", "&amp;")) for line in plain)
    label: str = graphviz.nohtml(r"\n".join(escaped))
    return label
