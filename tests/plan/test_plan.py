"""The planner and the cutter, as torch.compile drives them."""

import pytest
import torch
from torch import nn
from torch.fx.passes.operator_support import OpSupports
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend import plan

aten = torch.ops.aten


class Picky(fxsplit.Target):
    """Refuses some operators, and notes the arguments that it is given."""

    def __init__(self, *refused, name="picky"):
        self.refused, self.name, self.given = refused, name, []

    def refusal(self, node):
        packet = getattr(node.target, "overloadpacket", node.target)
        return "not today" if packet in self.refused else None

    def lower(self, region):
        self.given += region.example_inputs
        return region.module


def planned(model, *args, targets=("eager",), dynamic=None, **options):
    """The graph's report, after a call that equals eager's and leaves no host node unexplained."""
    torch.compiler.reset()
    options = {"targets": list(targets), **options}
    fast = torch.compile(model, backend="fxsplit", options=options, dynamic=dynamic, fullgraph=True)
    with torch.no_grad(), fxsplit.record() as report:
        torch.manual_seed(0)
        got = fast(*args)
        torch.manual_seed(0)
        assert_close(got, model(*args))
    (graph,) = report.to_dict()["graphs"]
    assert all(refusal["reason"] and refusal["source"] for refusal in graph["refusals"])
    hosted = {op for piece in graph["pieces"] if not piece["target"] for op in piece["ops"]}
    assert hosted <= {refusal["op"] for refusal in graph["refusals"]}
    return graph


def layout(graph):
    return [piece["target"] or "host" for piece in graph["pieces"]]


def ops(graph, number):
    return {op.split(".")[1] for op in graph["pieces"][number]["ops"]}


def test_pieces_are_numbered_by_one_counter_in_running_order():
    graph = planned(
        lambda x: x.cos().sin().exp(),
        torch.randn(3),
        exclude_ops="aten.sin",
        non_acc_submodule_name="host_",
    )
    assert [p["name"] for p in graph["pieces"]] == ["_run_on_acc_0", "host_1", "_run_on_acc_2"]


def test_parallel_branches_share_their_pieces():
    def model(x):
        return sum((x + i).sin().cos().sin().exp() for i in range(4))

    assert len(layout(planned(model, torch.randn(3), targets=[Picky(aten.sin)]))) == 5


def test_the_host_starts_if_that_saves_an_acc_piece():
    graph = planned(lambda x: x.cos() + x.sin(), torch.randn(3), targets=[Picky(aten.sin)])
    assert layout(graph) == ["host", "picky"]


def test_each_node_goes_to_the_first_target_that_accepts_it():
    targets = [Picky(aten.sin, aten.exp, name="first"), Picky(aten.exp, name="second")]
    graph = planned(lambda x: x.cos().sin().exp(), torch.randn(3), targets=targets)
    assert layout(graph) == ["first", "second", "host"]
    assert [(r["node"], r["target"]) for r in graph["refusals"]] == [
        ("sin", "first"),
        ("exp", "first"),
        ("exp", "second"),
    ]


def test_work_on_weights_alone_sinks_to_its_user():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
    graph = planned(model, torch.randn(3, 4), exclude_modules=[nn.GELU])
    assert ops(graph, 0) == ops(graph, 2) == {"t", "addmm"}
    (refusal,) = graph["refusals"]
    assert refusal["module"] == "1" and refusal["source"].startswith("activation.py:")


def test_a_piece_of_views_alone_goes_to_the_host():
    graph = planned(lambda x: x.t().sin().t(), torch.randn(3, 4), targets=[Picky(aten.sin)])
    assert layout(graph) == ["host"]


@pytest.mark.parametrize("allow_non_tensor", [False, True])
def test_a_tuple_is_unpacked_where_it_is_made(allow_non_tensor):
    def model(x):
        return x.cos().sort().values

    graph = planned(
        model, torch.randn(3), targets=[Picky(aten.sort)], allow_non_tensor=allow_non_tensor
    )
    assert layout(graph) == ["picky", "host"] and ops(graph, 1) == {"sort", "getitem"}


def test_a_size_is_recomputed_beyond_a_cut_and_costs_no_piece():
    def model(x):
        rows = x.shape[0]
        return x.cos().sin().reshape(rows * 2, -1).exp() + rows, rows + 1

    target = Picky(aten.sin)
    graph = planned(model, torch.randn(5, 4), targets=[target], dynamic=True)
    assert layout(graph) == ["picky", "host", "picky"]
    assert all(isinstance(arg, torch.Tensor) for arg in target.given)


def test_a_size_that_depends_on_data_is_read_off_its_tensor():
    def model(x):
        found = (x > 0).nonzero()
        return found.float().sin().reshape(found.shape[0]) * found.shape[0]

    target = Picky(aten.nonzero)
    graph = planned(model, torch.randn(9), targets=[target])
    assert layout(graph) == ["picky", "host", "picky"]
    assert all(isinstance(arg, torch.Tensor) for arg in target.given)


def scaled(x):
    count = (x > 0).sum().item() + 1
    return (x.cos().sin().exp() * count).tanh()


def test_a_scalar_from_the_host_pulls_its_users_there_with_a_chain_of_causes():
    target = Picky(aten._local_scalar_dense)
    graph = planned(scaled, torch.randn(9), targets=[target])
    causes = {refusal["op"].split(".")[1]: refusal["cause"] for refusal in graph["refusals"]}
    assert causes == {"_local_scalar_dense": None, "add": "_local_scalar_dense", "mul": "add"}
    assert all(isinstance(arg, torch.Tensor) for arg in target.given)


def test_a_scalar_that_the_host_needs_pulls_its_producers_there():
    graph = planned(scaled, torch.randn(9), targets=[Picky(aten.mul)])
    assert ops(graph, 1) == {"_local_scalar_dense", "add", "mul"}


def test_allow_non_tensor_lets_a_scalar_cross_unless_its_producer_may_move():
    options = {"targets": [Picky(aten.mul)], "allow_non_tensor": True}
    assert ops(planned(scaled, torch.randn(9), **options), 1) == {"mul"}
    moved = planned(scaled, torch.randn(9), move_non_tensor_nodes_on_boundary=True, **options)
    assert ops(moved, 1) == {"_local_scalar_dense", "add", "mul"}


@pytest.mark.parametrize(("skip_fusion", "piece"), [(False, 2), (True, 0)])
def test_a_fusion_group_holds_a_scalars_producer_and_users(skip_fusion, piece):
    graph = planned(scaled, torch.randn(9), targets=[Picky(aten.sin)], skip_fusion=skip_fusion)
    assert "_local_scalar_dense" in ops(graph, piece)


def test_groups_that_overlap_merge():
    def model(x):
        low, high = (x < 0).sum().item(), (x > 0).sum().item()
        return x * low, x.cos().sin() * high, x + (low + high)

    graph = planned(model, torch.randn(9), targets=[Picky(aten.sin)])
    assert graph["pieces"][2]["ops"]["aten._local_scalar_dense.default"] == 2


def test_random_operators_keep_their_order_across_pieces():
    def model(x):
        return torch.rand_like(x.cos().sin()) + torch.randn_like(x)

    planned(model, torch.randn(3), targets=[Picky(aten.sin)])


def test_limits_send_small_and_light_pieces_to_the_host():
    def model(x):
        return (x.cos().cos().sin() @ x).sin().exp()

    x, targets = torch.randn(8, 8), [Picky(aten.sin)]
    assert layout(planned(model, x, targets=targets, min_acc_module_size=2)) == ["picky", "host"]
    assert ops(planned(model, x, targets=targets, max_acc_splits=1), 1) == {"mm"}
    assert layout(planned(model, x, targets=targets, max_acc_splits=0)) == ["host"]
    with pytest.raises(Exception, match="needs 3 acc pieces, and max_acc_splits is 2"):
        planned(model, x, targets=targets, max_acc_splits=2, on_error="raise")


def test_require_full_lists_every_refusal():
    with pytest.raises(Exception, match=r"(?s)2 node.*sin.default at test_plan.py.*not today.*exp"):
        targets = [Picky(aten.sin, aten.exp)]
        planned(lambda x: x.sin().cos().exp(), torch.randn(3), targets=targets, require_full=True)


@pytest.mark.parametrize("name", ["aten.linear", "aten.addmm", aten.addmm.default])
def test_an_operator_is_excluded_under_its_own_name_or_its_parts(name):
    graph = planned(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4), exclude_ops=name)
    assert layout(graph) == ["host", "eager"] and ops(graph, 1) == {"tanh"}


def test_torchs_dtype_rules_can_judge_nodes_that_take_sizes_and_tuples():
    def model(x):
        return (x.sort().values * x.shape[0]).double().sin()

    support = OpSupports.decline_if_input_dtype(torch.float64)
    graph = planned(model, torch.randn(3), operator_support=support, dynamic=True)
    assert layout(graph) == ["eager", "host"] and ops(graph, 1) == {"sin"}


def test_nodes_that_autograd_adds_have_a_source_line_too():
    class Nothing(Picky):
        def refusal(self, node):
            return "not today"

    def model(x, w):
        x[0] = 1
        y = x * w
        return y.sin() + y.cos()

    fast = torch.compile(model, backend="fxsplit", options={"targets": [Nothing()]})
    with fxsplit.record() as report:
        fast(torch.randn(3), torch.randn(3, requires_grad=True)).sum().backward()
    refusals = [refusal for graph in report.to_dict()["graphs"] for refusal in graph["refusals"]]
    assert {refusal["source"].partition(":")[0] for refusal in refusals} == {"test_plan.py"}


def test_planning_writes_nothing_to_the_nodes(monkeypatch):
    def function(x, n):
        return torch.nn.functional.mish(x), (x.log() * 2).floor(), n * 2**40 + 1

    def assign(graph, *rest, assign=plan.assign):
        graphs.append((graph, [dict(node.meta) for node in graph.graph.nodes]))
        return assign(graph, *rest)

    graphs = []
    monkeypatch.setattr(plan, "assign", assign)
    support = OpSupports.decline_if_input_dtype(torch.float64)
    args, options = (torch.rand(3), torch.arange(3)), {"operator_support": support}
    [described] = fxsplit.preview(function, args, options=options).to_dict()["graphs"]
    assert len(described["refusals"]) == 5
    graph, before = graphs[0]
    for node, meta in zip(graph.graph.nodes, before, strict=True):
        assert node.meta.keys() == meta.keys() and all(node.meta[k] is meta[k] for k in meta)
