import copy
import dataclasses
import io
import operator
import threading

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.passes.operator_support import OperatorSupport, OpSupports, create_op_support
from torch.testing import assert_close

from fxsplit_backend import FxsplitError, FxsplitWarning, split


def refusing(*names, **options):
    """Options under which the nodes with these names are unsupported."""
    support = create_op_support(lambda _, node: node.name not in names)
    return {"operator_support": support, **options}


def pieces(result):
    """Each piece's name, and the names of its calls."""
    return {
        name: [node.name for node in piece.graph.nodes if node.op.startswith("call")]
        for name, piece in result.split_module.named_children()
    }


def kinds(result):
    return " ".join(name.split("_")[3] for name in pieces(result))


def checked_split(model, inputs, options=None, **keywords):
    """Split, and compare results, inputs and state with eager's after a call of each."""
    model = symbolic_trace(model)
    reference = copy.deepcopy(model)
    result = split(model, inputs, options, **keywords)
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    torch.manual_seed(1)
    got = result.split_module(*ours)
    torch.manual_seed(1)
    assert_close(got, reference(*theirs), rtol=0, atol=0)
    assert_close(ours, theirs, rtol=0, atol=0)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    return result


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.act, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.5)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        x.mul_(2)
        self.seen.add_(x.mean(0))
        y = self.drop(self.act(self.norm(self.first(x))))
        return self.head(torch.sin(y) + self.seen)


def chain(x):
    return x.relu().sin().tanh().exp().cos().abs().neg().sigmoid()


def test_everything_is_one_acc_piece_by_default():
    assert list(pieces(checked_split(Net(), (torch.randn(3, 4),)))) == ["_run_on_acc_0"]


def test_the_result_has_torchs_three_fields_and_a_map_of_nodes():
    x = torch.randn(3)
    result = checked_split(chain, (x,), refusing("sin", non_acc_submodule_name="host_"))
    module, inputs, prefix = result
    assert (module, prefix) == (result.split_module, "host_")
    assert list(inputs) == ["_run_on_acc_0", "host_1", "_run_on_acc_2"]
    assert_close(inputs["host_1"], (x.relu(),))
    assert result.node_submodule_map == {
        node: name for name, nodes in pieces(result).items() for node in nodes
    }
    assert [(r.node, r.rule) for r in result.refusals] == [("sin", "operator_support")]


@pytest.mark.parametrize("export", [False, True])
def test_the_callers_graph_state_inputs_and_generator_are_untouched(export):
    model, x = Net(), torch.randn(3, 4)
    graph = torch.export.export(model, (x.clone(),)).module() if export else symbolic_trace(model)
    state, before = copy.deepcopy(graph.state_dict()), x.clone()
    code, metas = graph.code, [dict(node.meta) for node in graph.graph.nodes]
    generator, version = torch.get_rng_state(), x._version
    split(graph, (x,), refusing("sin"))
    assert_close(graph.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, before) and x._version == version
    assert torch.equal(torch.get_rng_state(), generator)
    assert graph.code == code and graph.graph.owning_module is graph
    assert [node.meta.keys() for node in graph.graph.nodes] == [meta.keys() for meta in metas]


def test_submodule_inputs_are_those_from_before_the_piece_wrote_to_them():
    x = torch.ones(3)
    result = checked_split(lambda x: x.add_(1).sin_().mul_(3), (x,), refusing("sin_"))
    assert_close([args[0] for args in result.submodule_inputs.values()], [x, x + 1, (x + 1).sin()])


def test_pieces_share_the_callers_weights_and_carry_gradients():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(3, 4)
    result = split(symbolic_trace(model), (x.requires_grad_() * 2,), refusing("_1"))
    assert set(result.split_module.parameters()) == set(model.parameters())
    want = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    got = torch.autograd.grad(result.split_module(x).sum(), list(model.parameters()))
    assert_close(got, want)


def test_a_split_module_survives_deepcopy_and_saving():
    x = torch.randn(3, 4)
    module = split(symbolic_trace(Net().eval()), (x,), refusing("sin")).split_module
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(loaded(x.clone()), copy.deepcopy(module)(x.clone()))


@torch.fx.wrap
def double_through_numpy(x):
    x.numpy()[...] *= 2
    return torch.zeros(())


def write_by_method(x):
    return x.mul_(2)


def write_by_out(x):
    return torch.mul(x, 2, out=x)


def write_through_a_view(x):
    return x.view(-1)[:2].zero_()


def write_by_keyword(x):
    return nn.functional.relu(x, inplace=True)


def write_by_setitem(x):
    return x.tracer.create_proxy("call_function", operator.setitem, (x, 0, 7.0), {})


def write_a_shape(x):
    return x.unsqueeze_(0)


def write_through_numpy(x):
    return double_through_numpy(x)


@pytest.mark.parametrize("unsupported", ["sin", "cos"])
@pytest.mark.parametrize(
    "write",
    [
        write_by_method,
        write_by_out,
        write_through_a_view,
        write_by_keyword,
        write_by_setitem,
        write_a_shape,
        write_through_numpy,
    ],
)
def test_a_write_stays_between_the_reads_around_it(write, unsupported):
    def model(x):
        y = x - 1
        rank, before = y.dim(), y.sin()
        write(y)
        return before * rank, y.cos().tanh()

    checked_split(model, (torch.randn(2, 3),), refusing(unsupported))


def test_a_copy_that_is_a_view_for_other_inputs_is_ordered_as_one():
    def model(x):
        y = x.neg()
        before = y.sin()
        y.contiguous().zero_()
        return before

    module = checked_split(model, (torch.randn(2, 3).t(),), refusing("sin")).split_module
    x = torch.randn(3, 2)
    assert_close(module(x), model(x))


def test_inputs_may_alias_each_other_in_a_later_call():
    def model(a, b):
        before = a.neg().sin() + a
        return before, b.zero_()

    module = checked_split(model, (torch.randn(3), torch.randn(3)), refusing("sin")).split_module
    x, y = torch.ones(3), torch.ones(3)
    assert_close(module(x, x), model(y, y))


def test_batch_norm_statistics_are_read_in_their_turn():
    def model(x, mean, var):
        before = x.neg().sin() + mean
        return before, nn.functional.batch_norm(x, mean, var, training=True)

    checked_split(model, (torch.randn(3, 4), torch.zeros(4), torch.ones(4)), refusing("sin"))


def test_random_numbers_are_drawn_in_eagers_order():
    def model(x):
        return torch.rand_like(x.neg().sin()), torch.randn_like(x)

    checked_split(model, (torch.randn(3),), refusing("sin"))


def test_a_list_is_read_before_it_is_changed():
    def model(x, items):
        before = torch.cat(items + [x.neg().sin()])  # noqa: RUF005
        items.append(x)
        return before

    checked_split(model, (torch.randn(3), [torch.ones(2)]), refusing("sin"))


def test_nothing_moves_out_of_an_autocast_or_no_grad_block():
    def model(x):
        with torch.autocast("cpu"), torch.no_grad():
            inside = x.neg().sin() @ x
        return inside, x @ x

    graphs = []
    x = torch.randn(3, 3, requires_grad=True)
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)(x)
    got = split(graphs[0], (x,), refusing("sin")).split_module(x)
    assert_close(got, model(x))
    assert [y.requires_grad for y in got] == [False, True]


def test_a_write_to_other_memory_costs_no_piece():
    def model(x):
        first = x.sin()
        return first.neg(), (x + 1).relu_().cos().neg()

    assert kinds(checked_split(model, (torch.randn(3),), refusing("sin", "cos"))) == "acc cpu acc"


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, batch, *, scale):
        y = self.layer(batch["x"]).sin() * scale
        return {"flat": y.reshape(batch["x"].shape[0] * 4), "pair": [y + batch["bias"], None]}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decompose", [False, True])
def test_an_exported_program_keeps_its_signature_dynamic_shapes_and_input_checks(decompose):
    def call(rows, columns=4):
        batch = {"x": torch.randn(rows, columns), "bias": torch.ones(4)}
        return (batch,), {"scale": torch.tensor(2.0)}

    model, (args, kwargs) = Nested(), call(3)
    shapes = {"batch": {"x": {0: torch.export.Dim("rows")}, "bias": None}, "scale": None}
    program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    program = program.run_decompositions() if decompose else program
    result = split(program, args, {"exclude_ops": ["aten.sin"]}, kwargs=kwargs)
    assert kinds(result) == "acc cpu acc"
    assert "test_split.py" in result.refusals[0].source
    taken = result.split_module._run_on_cpu_1.graph.find_nodes(op="placeholder")[0]
    assert isinstance(taken.meta["val"].shape[0], torch.SymInt)
    args, kwargs = call(7)
    assert_close(result.split_module(*args, **kwargs), model(*args, **kwargs))
    args, kwargs = call(7, columns=5)
    with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Expected input"):
        result.split_module(*args, **kwargs)


def test_exported_branches_and_in_place_operators_split():
    class Branch(nn.Module):
        def forward(self, x):
            y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
            before = y.exp()
            y[0] = 5
            return before + y

    x = torch.ones(3)
    module = split(torch.export.export(Branch(), (x,)), (x,), refusing("exp")).split_module
    assert_close([module(x), module(-x)], [Branch()(x), Branch()(-x)])


def test_defaults_varargs_and_records_work_as_inputs():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    def model(batch, scale=2.0, *rest):
        return batch.x.add_(1).sin() * scale

    batch = Batch(torch.zeros(3))
    module = split(symbolic_trace(model), (batch,), refusing("sin")).split_module
    assert not batch.x.any()
    assert_close(module(batch), torch.ones(3).sin() * 2)


def test_a_leaf_that_cannot_be_deep_copied_keeps_its_python_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.lock, self.calls, self.log = threading.Lock(), 0, []

        def forward(self, x):
            self.calls += 1
            self.log.append(x)
            return x + 1

    graph = torch.fx.Graph()
    graph.output(graph.call_module("counter", (graph.placeholder("x"),)))
    module = torch.fx.GraphModule({"counter": Counter()}, graph)
    split(module, (torch.ones(2),))
    assert (module.counter.calls, module.counter.log) == (0, [])


def test_graphs_without_work_and_unusual_tensors_split():
    x = torch.randn(3, 3)
    assert pieces(checked_split(lambda x: (x, 1), (x,))) == {}
    sparse = checked_split(lambda x: (x.to_sparse() * 2).to_dense(), (x,), refusing("mul"))
    assert kinds(sparse) == "acc cpu acc"
    assert kinds(split(symbolic_trace(chain), (x.to("meta"),), refusing("sin"))) == "acc cpu acc"
    with torch._subclasses.FakeTensorMode() as mode:
        fake = split(symbolic_trace(chain), (mode.from_tensor(x),), refusing("sin"))
    assert kinds(fake) == "acc cpu acc"
    with torch.inference_mode():
        assert kinds(checked_split(Net(), (torch.randn(3, 4),), refusing("sin"))) == "acc cpu acc"


def test_operator_support_sees_the_callers_nodes_and_their_dtypes():
    graph = symbolic_trace(lambda x: torch.sin(torch.sin(x).double()))
    x = torch.randn(3)
    table = OperatorSupport({"torch.sin": (([torch.float32],), {}), "double": None})
    nodes = set(list(graph.graph.nodes)[:3])
    by_identity = create_op_support(lambda _, node: node in nodes)
    for support in (table, OpSupports.decline_if_input_dtype(torch.float64), by_identity):
        assert pieces(split(graph, (x,), {"operator_support": support})) == {
            "_run_on_acc_0": ["sin", "double"],
            "_run_on_cpu_1": ["sin_1"],
        }


@pytest.mark.parametrize(
    ("options", "on_host"),
    [
        ({"exclude_ops": ["aten.linear"]}, ["first", "head"]),
        ({"exclude_ops": ["aten.addmm.default"]}, ["first", "head"]),
        ({"exclude_ops": [torch.ops.aten.sin, "aten.relu"]}, ["act", "sin"]),
        ({"exclude_modules": ["no*", nn.ReLU]}, ["norm", "act"]),
    ],
)
def test_exclusions_reach_modules_methods_and_functions(options, on_host):
    result = checked_split(Net(), (torch.randn(3, 4),), options)
    assert [refusal.node for refusal in result.refusals] == on_host


def test_pieces_return_tuples_on_request():
    x = torch.randn(3)
    for wanted, kind in ((False, torch.Tensor), (True, tuple)):
        result = checked_split(chain, (x,), refusing("sin"), return_tuple=wanted)
        for name, inputs in result.submodule_inputs.items():
            assert isinstance(result.split_module.get_submodule(name)(*inputs), kind)


def test_small_pieces_and_those_with_the_least_work_go_to_the_host():
    x = torch.randn(3)
    result = checked_split(chain, (x,), refusing("sin", "cos", min_acc_module_size=3))
    assert pieces(result)["_run_on_acc_1"] == ["abs_1", "neg", "sigmoid"]

    model = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1), nn.Tanh(), nn.ReLU())
    model.append(nn.ReLU())
    result = checked_split(model, (x,), {"exclude_modules": [nn.Tanh], "max_acc_splits": 1})
    assert pieces(result)["_run_on_acc_0"] == ["_0"] and kinds(result) == "acc cpu"
    with pytest.raises(ValueError, match="3 acc pieces, and max_acc_splits is 2"):
        checked_split(chain, (x,), refusing("sin", "cos", max_acc_splits=2, on_error="raise"))


def branches(x):
    shared = x.relu()
    late = shared.exp().neg()
    return shared.sin() + late


def test_an_acc_piece_grows_backwards_over_what_only_it_needs():
    result = checked_split(branches, (torch.randn(3),), refusing("sin"), extend="_run_on_acc_2")
    assert list(pieces(result).values()) == [["relu"], ["sin"], ["exp", "neg", "add"]]


def test_growing_takes_back_nodes_that_a_size_limit_sent_to_the_host():
    def model(x):
        y = x.relu()
        return (y.exp() + y.sin()).neg().abs()

    options = refusing("sin", min_acc_module_size=3)
    result = checked_split(model, (torch.randn(3),), options, extend="_run_on_acc_1")
    assert list(pieces(result).values()) == [["relu", "sin"], ["exp", "add", "neg", "abs_1"]]
    assert [refusal.node for refusal in result.refusals] == ["relu", "sin"]


def test_bad_arguments_get_errors_that_name_them():
    graph, x = symbolic_trace(chain), torch.randn(3)
    with pytest.raises(TypeError, match="symbolic_trace"):
        split(Net(), (x,))
    with pytest.raises(TypeError, match=r"such as \(x,\), not a Tensor"):
        split(graph, x)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        split(graph, ())
    with pytest.raises(ValueError, match="Did you mean 'skip_fusion'"):
        split(graph, (x,), {"skip_fuson": True})
    with pytest.raises(ValueError, match="the acc pieces are _run_on_acc_0"):
        split(graph, (x,), extend="_run_on_cpu_1")
    with pytest.raises(FxsplitError, match=r"Tensor\.sin"):
        split(graph, (x,), refusing("sin", require_full=True))
    with pytest.warns(FxsplitWarning, match="'haed' matches no module. Did you mean 'head'"):
        split(symbolic_trace(Net()), (torch.randn(3, 4),), {"exclude_modules": ["haed"]})
    with pytest.warns(FxsplitWarning, match="writes nothing for the option 'report'"):
        split(graph, (x,), {"report": "plan.html"})


class TestValuesThatAreNotTensors:
    x = torch.randn(2, 3)

    @staticmethod
    def scaled(x):
        y = x.relu()
        scale = y.sum().item() + 1
        return y.sin().exp() * scale

    def crossing(self, result):
        taken = [arg for args in result.submodule_inputs.values() for arg in args]
        return [arg for arg in taken if not isinstance(arg, torch.Tensor)]

    def test_a_size_is_read_again_on_each_side(self):
        def model(x):
            y = x.relu()
            rows = y.shape[0] * 3
            return y.view(rows).sin().view(rows, 1)

        result = checked_split(model, (self.x,), refusing("view", "sin"))
        assert kinds(result) == "acc cpu acc" and not self.crossing(result)
        assert result.node_submodule_map["mul"] == "_run_on_cpu_1"
        other = torch.randn(5, 3)
        assert_close(result.split_module(other), model(other))

    @pytest.mark.parametrize("refused", ["item", "add", "mul"])
    def test_the_host_pulls_producers_and_users_transitively(self, refused):
        result = checked_split(self.scaled, (self.x,), refusing(refused))
        assert pieces(result)["_run_on_cpu_1"] == ["item", "add", "mul"]
        assert all(r.cause for r in result.refusals if r.node != refused)

    def test_allow_non_tensor_lets_them_cross(self):
        result = checked_split(self.scaled, (self.x,), refusing("add", allow_non_tensor=True))
        assert pieces(result)["_run_on_cpu_1"] == ["add"] and len(self.crossing(result)) == 2

    def test_a_fusion_group_keeps_the_producer_with_its_users(self):
        fused = checked_split(self.scaled, (self.x,), refusing("sin"))
        assert pieces(fused)["_run_on_acc_2"] == ["item", "add", "exp", "mul"]
        loose = checked_split(self.scaled, (self.x,), refusing("sin", skip_fusion=True))
        assert pieces(loose)["_run_on_acc_2"] == ["exp", "mul"]

    @pytest.mark.parametrize(
        ("options", "piece", "nodes"),
        [
            (refusing("sin", skip_fusion=True), "_run_on_acc_2", ["item", "add", "exp", "mul"]),
            (refusing("mul", allow_non_tensor=True), "_run_on_cpu_1", ["item", "add", "mul"]),
        ],
    )
    def test_producers_move_to_the_piece_that_uses_them(self, options, piece, nodes):
        assert self.crossing(checked_split(self.scaled, (self.x,), options))
        options = {**options, "move_non_tensor_nodes_on_boundary": True}
        result = checked_split(self.scaled, (self.x,), options)
        assert pieces(result)[piece] == nodes and not self.crossing(result)

    def test_a_group_around_a_host_node_leaves_alone(self):
        def model(x):
            scale = x.sum().item()
            y = (x * scale).max(1)[0].exp()
            y = y * y.mean().item()
            return y.sin() + scale

        result = checked_split(model, (self.x,), refusing("sin"))
        assert {r.node: r.rule for r in result.refusals} == {
            "item": "fusion_group",
            "mul": "fusion_group",
            "sin": "operator_support",
            "add": "fusion_group",
        }
