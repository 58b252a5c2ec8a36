"""One self-contained HTML page of graphs and tables. It knows nothing of plans or pieces.

Whatever has a graph with groups of nodes to show builds a `Page` and calls `html()`:

    drawing = Drawing.of_graph("model", graph, [Group("cpu0", "stage 0", node_names), ...])
    Page("Placement", ["2 devices"], [drawing], [Table("Stages", columns, rows)]).html()

Every string is shown as text.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph

from fxsplit_backend.report.nodes import describe_nodes

#: The colour of the host. Groups on engines or devices count from 0, and the palette wraps round.
HOST = -1

#: Nodes, each by its drawing's position and its name.
Selection = Sequence[tuple[int, str]]


@dataclass(frozen=True)
class Table:
    """Cells are strings or numbers. A click on a row shows its `selects` entry, or else searches
    for its `searches` entry, such as a module's path. `note` stands under the table."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""
    searches: Sequence[str] = ()
    selects: Sequence[Selection] = ()


@dataclass(frozen=True)
class Group:
    """A band of nodes, by name, in one colour: its position in the list, unless `colour` is set.

    `place` is where they run, as one of the drawing's `places`.
    """

    name: str
    caption: str
    nodes: Sequence[str]
    colour: int | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    place: str = ""


@dataclass(frozen=True)
class Drawing:
    """`nodes` and `sources` are as in a report's JSON. Groups are drawn from top to bottom.

    A click on a node shows its `facts`. One with an `alert` stands out, and shows that first;
    `causes` names, for a node, the node that is to blame for it. A search for one of `places`
    finds the nodes that run there, and no others.
    """

    title: str
    nodes: Sequence[Mapping[str, Any]]
    sources: Sequence[Mapping[str, Any]]
    groups: Sequence[Group]
    facts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    alerts: Mapping[str, str] = field(default_factory=dict)
    causes: Mapping[str, str] = field(default_factory=dict)
    places: Sequence[str] = ()

    @staticmethod
    def of_graph(
        title: str,
        graph: Graph,
        groups: Sequence[Group],
        facts: Mapping[str, Mapping[str, str]] | None = None,
    ) -> "Drawing":
        """Of an FX graph with values in `meta["val"]`. Of its other nodes, inputs are drawn."""
        nodes, sources = describe_nodes(graph)
        return Drawing(title, nodes, sources, groups, facts or {})


@dataclass(frozen=True)
class Page:
    """`summary` is a few sentences under the title; `advice`, a numbered list under those.

    The first `leading` tables stand above the drawings.
    """

    title: str
    summary: Sequence[str]
    drawings: Sequence[Drawing]
    tables: Sequence[Table] = ()
    advice: Sequence[str] = ()
    leading: int = 0

    def html(self) -> str:
        drawings = [
            {**vars(drawing), "groups": [vars(group) for group in drawing.groups]}
            for drawing in self.drawings
        ]
        return _template().render(page=self, drawings=drawings)


@functools.cache
def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html.jinja")
