"""Random graphs, against eager and against torch's own splitter."""

import operator
import os
import random
import subprocess
import sys

import pytest
import torch
from torch.fx import Graph, GraphModule
from torch.fx.passes import splitter_base
from torch.fx.passes.operator_support import create_op_support
from torch.testing import assert_close

from fxsplit_backend import split

PURE = ("unary", "binary", "binary", "tuple")
ANY = (*PURE, "scalar", "size", "scale", "scale", "view", "write", "random")


def random_graph(seed, kinds):
    """A graph over 4x4 tensors, and an `operator_support` that refuses about a fifth of it."""
    rng, graph = random.Random(seed), Graph()
    tensors, numbers = [graph.placeholder("a"), graph.placeholder("b")], []
    for _ in range(rng.randint(3, 24)):
        kind, x, y = rng.choice(kinds), rng.choice(tensors[-5:]), rng.choice(tensors)
        if kind == "scalar":
            numbers.append(graph.call_method("item", (graph.call_method("mean", (x,)),)))
        elif kind == "size":
            size = graph.call_method("size", (x, 0))
            numbers.append(graph.call_function(operator.add, (size, rng.choice([1, *numbers]))))
        elif kind == "tuple":
            pair = graph.call_function(torch.frexp, (x,))
            tensors.append(graph.call_function(operator.getitem, (pair, 0)))
        else:
            method, args = {
                "unary": (rng.choice(["sin", "tanh"]), (x,)),
                "binary": (rng.choice(["add", "maximum"]), (x, y)),
                "scale": ("add", (x, rng.choice(numbers or [2]))),
                "view": ("t", (x,)),
                "write": (rng.choice(["cos_", "neg_"]), (y,)),
                "random": ("uniform_", (graph.call_method("clone", (x,)),)),
            }[kind]
            tensors.append(graph.call_method(method, args))
    graph.output(tuple(node for node in tensors if not node.users or rng.random() < 0.1))
    refused = {node.name for node in graph.nodes if rng.random() < 0.2}
    return GraphModule({}, graph), create_op_support(lambda _, node: node.name not in refused)


def random_options(seed):
    rng = random.Random(-seed)
    flags = ("skip_fusion", "allow_non_tensor", "move_non_tensor_nodes_on_boundary")
    options = {flag: rng.random() < 0.35 for flag in flags}
    options["min_acc_module_size"] = rng.choice([1, 1, 3])
    options["max_acc_splits"] = rng.choice([-1, -1, -1, 1, 2])
    return options


def inputs():
    return tuple(torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).clone())


def acc_pieces(module):
    return [name for name, _ in module.named_children() if name.startswith("_run_on_acc_")]


def assert_same_behaviour(module, graph):
    ours, theirs = inputs(), inputs()
    torch.manual_seed(0)
    got = module(*ours)
    torch.manual_seed(0)
    assert_close((got, ours), (graph(*theirs), theirs), rtol=0, atol=0)


def check_plan(seed):
    graph, support = random_graph(seed, ANY)
    settings = random_options(seed)
    options = {"operator_support": support, **settings}
    result = split(graph, inputs(), options)
    acc = acc_pieces(result.split_module)
    if acc:
        piece = result.split_module.get_submodule
        sizes = [sum(n.op.startswith("call") for n in piece(name).graph.nodes) for name in acc]
        assert min(sizes) >= settings["min_acc_module_size"]
        assert settings["max_acc_splits"] in (-1, *range(len(acc), 3))
    grown = [split(graph, inputs(), options, extend=name) for name in acc[-1:]]

    for outcome in (result, *grown):
        assert_same_behaviour(outcome.split_module, graph)
        explained = {refusal.node for refusal in outcome.refusals}
        for name, module in outcome.split_module.named_children():
            on_acc = name.startswith("_run_on_acc_")
            for node in module.graph.nodes:
                if on_acc and node.op.startswith("call"):
                    assert support.is_node_supported({}, node) and node.name not in explained
                elif node.op == "call_method" and node.target != "size":
                    assert node.name in explained
                crosses = node.op == "placeholder" and node.meta["type"] is not torch.Tensor
                if crosses and not settings["allow_non_tensor"]:
                    assert outcome.node_submodule_map[node.name].startswith(name[:12])
                    assert settings["skip_fusion"] or not on_acc


def check_against_torch(seed):
    graph, support = random_graph(seed, PURE)
    ours = split(graph, inputs(), {"operator_support": support}).split_module
    settings = splitter_base._SplitterSettingBase()
    theirs = splitter_base._SplitterBase(graph, inputs(), support, settings)
    subgraphs = theirs.put_nodes_into_subgraphs()
    assert len(acc_pieces(ours)) <= sum(subgraph.is_acc for subgraph in subgraphs)
    on_acc = {n.name for name in acc_pieces(ours) for n in ours.get_submodule(name).graph.nodes}
    assert {node.name for node in theirs.acc_nodes} <= on_acc


@pytest.fixture
def no_arguments(monkeypatch):
    """torch's splitter reads the command line."""
    monkeypatch.setattr(sys, "argv", ["pytest"])


@pytest.mark.parametrize("seed", range(80))
def test_any_graph_under_any_options_equals_eager_and_keeps_the_rules(seed):
    check_plan(seed)


@pytest.mark.parametrize("seed", range(60))
def test_as_many_nodes_run_in_no_more_acc_pieces_than_with_torchs_splitter(seed, no_arguments):
    check_against_torch(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 900))
def test_the_same_holds_for_many_more_graphs(seed, no_arguments):
    check_plan(seed)
    check_against_torch(seed)


def generated_code():
    lines = []
    for seed in range(25):
        graph, support = random_graph(seed, ANY)
        result = split(graph, inputs(), {"operator_support": support, **random_options(seed)})
        lines += [module.code for module in result.split_module.modules()]
        lines += map(repr, result.refusals)
    return "".join(lines)


@pytest.mark.slow
def test_the_plan_is_the_same_under_another_hash_seed():
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    run = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, check=True
    )
    assert run.stdout == generated_code()


def test_no_depth_of_tensors_sizes_or_scalars_overflows_the_stack():
    graph = Graph()
    x = graph.placeholder("x")
    size, scalar = graph.call_method("size", (x, 0)), graph.call_method("item", (x,))
    for _ in range(sys.getrecursionlimit() + 100):
        x = graph.call_method("neg", (x,))
        size, scalar = (graph.call_function(operator.neg, (n,)) for n in (size, scalar))
    graph.output(graph.call_method("add", (graph.call_method("mul", (x, size)), scalar)))
    module, ones = GraphModule({}, graph), torch.ones(1)
    result = split(module, (ones,), {"exclude_ops": ["aten.add"]})
    assert_close(result.split_module(ones), module(ones))


if __name__ == "__main__":
    sys.stdout.write(generated_code())
