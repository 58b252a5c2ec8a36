import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import fxsplit_backend as fxsplit
from fxsplit_backend.options import Options
from fxsplit_backend.plan import Refusal, make_plan
from fxsplit_backend.report import advice
from fxsplit_backend.report.split import _chains
from tests.report.samples import ERF_CODE, ERF_SOURCE, Picky, Stack, pieces_of, report_of


def test_a_piece_has_its_nodes_work_bytes_and_rate():
    graph = report_of(Stack(1), "erf", bandwidth=1280).to_dict()["graphs"][0]
    first, host, last = graph["pieces"]
    assert (first["nodes"], host["nodes"], last["nodes"]) == (["t", "addmm"], ["erf"], ["mul"])
    assert [piece["flops"] for piece in graph["pieces"]] == [2 * 4 * 8 * 8, 32, 32]
    assert first["flops_share"] == 512 / 576
    assert (first["bytes_in"], first["bytes_out"], first["weight_bytes"]) == (128, 128, 72 * 4)
    assert first["max_calls_per_second"] == 10


def test_the_bottleneck_is_the_acc_piece_that_moves_most_at_100_gib_a_second():
    graph = report_of(lambda x: (x + 1).erf().repeat(4, 1), "erf").to_dict()["graphs"][0]
    assert graph["bottleneck"] == "_run_on_acc_2"
    assert graph["pieces"][2]["max_calls_per_second"] == 100 * 2**30 / 512


@pytest.mark.parametrize("bandwidth", [0, -1, float("nan"), float("inf"), "100", True])
def test_a_bad_bandwidth_is_refused(bandwidth):
    with pytest.raises(ValueError, match="bandwidth"):
        report_of(Stack(1), bandwidth=bandwidth)


def test_pieces_are_shown_before_and_after_small_ones_go():
    report = report_of(Stack(1), "erf", options={"min_acc_module_size": 2})
    graph = report.to_dict()["graphs"][0]
    assert [p["target"] for p in graph["pieces_before_limits"]] == ["picky", None, "picky"]
    assert [p["nodes"] for p in graph["pieces"]] == [["t", "addmm"], ["erf", "mul"]]
    assert "3 pieces before small ones were removed" in str(report)


def test_support_covers_every_target_and_dtype():
    targets = [Picky("erf"), Picky("add", name="second")]
    report = report_of(lambda x: (x + x.double()).erf(), options={"targets": targets})
    rows = report.to_dict()["graphs"][0]["support"]
    support = {(r["target"], r["op"], *r["dtypes"]): r["reason"] for r in rows}
    assert support["picky", "aten.add.Tensor", "float32", "float64"] is None
    assert support["second", "aten.add.Tensor", "float32", "float64"] == "it has no add"
    assert support["picky", "aten.erf.default", "float64"] == "it has no erf"
    assert support["second", "aten.erf.default", "float64"] is None
    assert "Passed on to second: 1 node\n  aten.erf.default at" in str(report)
    assert all(row["supported"] == (row["reason"] is None) for row in rows)


def test_a_host_node_has_its_reason_source_and_module():
    graph = report_of(Stack(2), "erf").to_dict()["graphs"][0]
    found = [(r["reason"], r["source"], r["module"]) for r in graph["refusals"]]
    assert found == [("it has no erf", ERF_SOURCE, f"layers.{i}") for i in range(2)]
    node = next(node for node in graph["nodes"] if node["name"] == "erf")
    assert graph["sources"][node["source_index"]]["code"] == ERF_CODE


def test_a_pulled_node_names_the_chain_that_pulled_it():
    def scaled(x):
        return x * (x.argmax().item() * 2)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        report = report_of(scaled, "_local_scalar_dense")
    refusals = report.to_dict()["graphs"][0]["refusals"]
    last = refusals[-1]
    assert last["op"] == "aten.mul.Tensor"
    assert last["chain"] == ["mul", "_local_scalar_dense"]
    assert "pulled by operator.mul <- aten._local_scalar_dense.default" in str(report)


def pulled(node, cause):
    return Refusal(node, "op", "t", "why", None, None, "non_tensor_input", cause)


def test_a_long_chain_keeps_its_start_and_its_root():
    chains = _chains([pulled(f"n{i}", f"n{i + 1}") for i in range(5000)])
    assert chains["n0"] == [*(f"n{i}" for i in range(1, 16)), "n5000"]
    assert chains["n4998"] == ["n4999", "n5000"]


def test_causes_that_go_round_end():
    assert _chains([pulled("a", "b"), pulled("b", "a")]) == {"a": ["b"], "b": ["a"]}


def texts(report):
    return [item["text"] for item in report.to_dict()["advice"]]


def test_advice_says_how_many_pieces_one_operator_would_join():
    (text,) = texts(report_of(Stack(3), "erf"))
    assert text.startswith(f"Have picky accept aten.erf.default at {ERF_SOURCE}, or write it")
    assert "that would join 7 pieces into 1" in text


def test_advice_is_ranked_by_gain():
    model = Stack(3)
    report = report_of(lambda x: model((x + 1).tan()), "erf", "tan")
    found = [(a["obstacles"][0]["subject"], a["pieces_after"]) for a in report.to_dict()["advice"]]
    assert found == [("aten.erf.default", 3), ("aten.tan.default", 7)]


def test_operators_that_share_a_cut_are_advised_together():
    report = report_of(lambda x: (x + 1).tan().erf() + 1, "erf", "tan")
    assert re.search(r"tan.default at \S+ and aten.erf.default at", texts(report)[0])
    assert "join 3 pieces into 1" in texts(report)[0]


def test_a_whole_graph_gets_no_advice():
    assert texts(report_of(Stack(2))) == []


OPERATORS = ("sin", "erf", "tan", "neg")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(OPERATORS), st.integers(0, 99)), min_size=1, max_size=12))
def test_advice_is_what_happens_when_it_is_followed(steps):
    def program(x):
        values = [x]
        for name, operand in steps:
            values.append(getattr(torch, name)(values[operand % len(values)]) + values[-1])
        return values[-1]

    graph = make_fx(program)(torch.ones(2))
    refused = {"erf", "tan"}
    plan = make_plan(graph, [Picky(*refused)], Options())
    changes = advice.changes(plan, Options())
    assert bool(changes) == any(name in refused for name, _ in steps)
    for change in changes:
        lifted = {obstacle["subject"].split(".")[1] for obstacle in change["obstacles"]}
        followed = make_plan(graph, [Picky(*(refused - lifted))], Options())
        assert change["pieces_after"] == len(followed.pieces)


def test_graph_breaks_have_dynamos_reasons_even_where_they_end_no_graph():
    def broken(x):
        print(end="")
        x = x.cos()
        torch._dynamo.graph_break()
        return x.sin()

    report = report_of(broken)
    first, second = report.to_dict()["graph_breaks"]
    assert (first["code"], first["ends_graphs"]) == ('print(end="")', [])
    assert "print" in first["reason"]
    assert (second["code"], second["ends_graphs"]) == ("torch._dynamo.graph_break()", [0])
    assert f"At {second['source']}, delete that call" in texts(report)[0]


def test_a_function_that_dynamo_gives_up_on_is_named_every_time():
    def looping(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    for _ in range(2):
        report = report_of(looping)
        assert pieces_of(report) == []
        assert "No graph ran" in str(report)
        assert "Dynamo does not compile looping itself" in str(report)


def test_require_full_lists_every_refusal():
    with pytest.raises(fxsplit.FxsplitError, match="require_full") as caught:
        report_of(Stack(2), "erf", options={"require_full": True})
    for layer in ("layers.0", "layers.1"):
        assert f"{ERF_SOURCE}, in {layer} is not on picky: it has no erf" in str(caught.value)
    fast = torch.compile(
        Stack(1), backend="fxsplit", options={"targets": [Picky("erf")], "require_full": True}
    )
    with pytest.raises(Exception, match="it has no erf"), torch.no_grad():
        fast(torch.randn(4, 8))


def test_changing_a_dict_leaves_the_report_alone():
    report = report_of(Stack(1), "erf")
    before = repr(report.to_dict())
    report.to_dict()["graphs"][0]["pieces"][0]["ops"].clear()
    assert repr(report.to_dict()) == before
