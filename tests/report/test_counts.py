"""A report counts its nodes in one way, wherever it shows them."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import fxsplit_backend as fxsplit
from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.options import Options
from fxsplit_backend.plan import make_plan
from fxsplit_backend.report import views
from fxsplit_backend.report.recording import Recording
from fxsplit_backend.report.report import reporting
from fxsplit_backend.runtime.events import GraphNotes
from tests.report.samples import Picky, Stack, report_of

pytestmark = pytest.mark.usefixtures("no_grad")


def assert_one_count(report):
    data, text = report.to_dict(), str(report)
    pieces = views.placed_pieces(data)
    on_host = views.nodes_of(placed for placed in pieces if placed[1]["target"] is None)
    rows = [row for row in views.refused(data) if row.runs_on == "host"]
    assert sorted(node for row in rows for node in row.nodes) == sorted(on_host)
    assert all(row.count == len(row.nodes) for row in rows)
    told = re.findall(r"(\d+) nodes? on the host", text.split("\n\n")[0])
    told += re.findall(r"On the host: (\d+)", text)
    assert told == [str(len(on_host))] * (2 if on_host else 0)
    table = views.pieces_table(data, "", views.alike(data, pieces), rated=False)
    place, count = table.columns.index("runs on"), table.columns.index("nodes")
    assert sum(int(row[count]) for row in table.rows if row[place] == "host") == len(on_host)
    support = views.support_table(data)
    ops = {
        (i, n["name"]): n["op"] for i, graph in enumerate(data["graphs"]) for n in graph["nodes"]
    }
    for (_, op, _, count, _), selected in zip(support.rows, support.selects, strict=True):
        assert [ops[node] for node in selected] == [op] * count
    return len(on_host)


def test_a_real_run_with_tuples_breaks_and_like_pieces():
    model = Stack(5)

    def program(x):
        values, places = model(x).sort(0)
        print(end="")
        return (values * places).median(0).values + 1

    options = {"targets": ["openvino"], "exclude_ops": ["aten.erf"]}
    with fxsplit.record() as report:
        torch.compile(program, backend="fxsplit", options=options)(torch.randn(4, 8))
    assert len(report.to_dict()["graphs"]) == 2 and assert_one_count(report) >= 10


def test_a_support_row_selects_only_the_nodes_that_it_counts():
    report = report_of(lambda x: x * x * 2 * 3 * x.long())
    table = views.support_table(report.to_dict())
    rows = {row[2]: row[3] for row in table.rows if row[1] == "aten.mul.Tensor"}
    kinds = ("Tensor(float32)", "int", "Tensor(int64)")
    assert rows == {f"Tensor(float32), {k}": n for k, n in zip(kinds, (1, 2, 1), strict=True)}
    assert_one_count(report)


STEPS = {
    "erf": torch.erf,
    "sin": torch.sin,
    "sort": lambda x: x.sort(0)[0],
    "max": lambda x: x + x.max(0)[1],
    "split": lambda x: torch.cat(x.split(1)),
}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=8),
    st.lists(st.sets(st.sampled_from(sorted(STEPS))), min_size=1, max_size=2),
    st.integers(1, 3),
)
def test_any_plan(steps, refused, least):
    def program(x):
        for name in steps:
            x = STEPS[name](x)
        return x

    graph, options = make_fx(program)(torch.ones(2)), Options(min_acc_module_size=least)
    targets = [Picky(*ops, name=f"target{index}") for index, ops in enumerate(refused)]
    notes, recording = GraphNotes(CapturedGraph(graph, "inference", options, None)), Recording()
    recording.graph_runs(notes, make_plan(graph, targets, options))
    with reporting(recording, 1e9) as report:
        assert_one_count(report)
