"""The translation to cuDNN means what eager means, as the CPU interpreter reads it."""

import operator

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxsplit_backend as fxsplit
from fxsplit_backend.targets.cudnn.fuse import as_traced, fuse
from fxsplit_backend.targets.cudnn.graph import Dtypes
from fxsplit_backend.targets.cudnn.match import Matches
from tests.targets.cudnn.cases import CASES, batch_norm, heads, image, rand, ready
from tests.targets.cudnn.interpreter import Interpreted
from tests.targets.gpu import compiled

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _inference_with_attention_in_parts():
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        yield


def assert_equal(got, want):
    torch.testing.assert_close(got, want, atol=1e-2, rtol=1e-2)


def lowered_from(program, args, target):
    module = make_fx(program, tracing_mode="fake")(*args)
    module.graph.eliminate_dead_code()
    return fuse(module, target.dtypes, target.build, target.max_shapes)


@pytest.mark.parametrize("name", CASES)
def test_each_pattern_is_one_graph_with_eagers_result(name):
    (program, *args), target = CASES[name].make(), Interpreted()
    got, want = compiled(program, target, require_full=True)(*args), program(*args)
    assert " ".join(target.ran) == CASES[name].graphs
    assert_equal(got, want)


@pytest.mark.parametrize("operator", ["flash", "efficient", "cudnn"])
def test_the_fused_attention_operators_of_cuda_mean_attention(operator):
    q, k, v = (heads(2, 3, 8, 8) for _ in "qkv")
    mask = rand(2, 1, 8, 8).expand(2, 3, 8, 8)
    fused = getattr(aten, f"_scaled_dot_product_{operator}_attention")

    def program(q, k, v, mask):
        if operator == "flash":
            return fused(q, k, v, 0.0, True)[0]
        return fused(q, k, v, mask, False, scale=0.3)[0]

    keywords = {"is_causal": True} if operator == "flash" else {"attn_mask": mask, "scale": 0.3}
    on_meta = [t.new_empty_strided(t.shape, t.stride(), device="meta") for t in (q, k, v, mask)]
    target = Interpreted()
    got = lowered_from(program, on_meta, target)(q, k, v, mask)
    assert_equal(got, F.scaled_dot_product_attention(q, k, v, **keywords))
    assert got.stride() == program(*on_meta).stride()
    operands = (q, k, v, got) if operator == "flash" else (q, k, v, mask, got)
    assert list(map(id, *target.bound)) == list(map(id, operands)), "nothing is copied"


@pytest.mark.parametrize("kind", ["rms", "batch"])
def test_the_norm_operators_of_cuda_mean_their_norms(kind):
    """No tracer gives these operators without a GPU, so the graph is written out."""
    x = image(2, 8, 3, 8) / 100
    weight, bias, mean, variance = args = [rand(8).abs() + 0.5 for _ in range(4)]
    graph = torch.fx.Graph()
    nodes = [graph.placeholder(f"arg{i}") for i in range(5)]
    if kind == "rms":
        want = F.rms_norm(x, [8], weight)
        call = graph.call_function(aten._fused_rms_norm.default, (nodes[0], [8], nodes[1], None))
    else:
        want = F.batch_norm(x, mean, variance, weight, bias, eps=0.5)
        call = graph.call_function(aten.cudnn_batch_norm.default, (*nodes, False, 0.1, 0.5))
    graph.output(graph.call_function(operator.getitem, (call, 0)))
    for node, value in zip(graph.nodes, (x, *args, (want,), want), strict=False):
        node.meta["val"] = value
    target = Interpreted()
    assert_equal(fuse(torch.fx.GraphModule({}, graph), Dtypes(), target.build, 1)(x, *args), want)
    assert len(target.ran) == 1


def test_intermediate_values_get_no_memory_and_dense_operands_are_not_copied():
    x, weight, residual, target = rand(2, 5, 8), rand(16, 8), rand(2, 5, 16), Interpreted()
    got = compiled(lambda x, w, r: F.linear(x, w).relu() + r, target)(x, weight, residual)
    addresses = [tensor.data_ptr() for tensor in target.bound[0]]
    assert addresses == [tensor.data_ptr() for tensor in (x, weight, residual, got)]


def test_each_shape_is_built_once_and_shapes_past_the_limit_go_to_the_host():
    model, target = ready(nn.Linear(8, 16), nn.ReLU()), Interpreted(max_shapes=2)
    fast = compiled(model, target, dynamic=True)
    for x in (rand(2, 5, 8), rand(3, 7, 8), rand(2, 5, 8)):
        assert_equal(fast(x), model(x))
    assert (len(target.built), len(target.ran)) == (2, 3)
    x = rand(4, 3, 8)
    with pytest.warns(fxsplit.FxsplitWarning, match="max_shapes"):
        assert_equal(fast(x), model(x))
    assert len(target.ran) == 3


@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.usefixtures("waiting")
def test_a_folded_batch_norm_follows_its_statistics(freeze):
    model, x = ready(nn.Conv2d(8, 8, 1), batch_norm(8)), image(2, 8, 3, 3)
    target = Interpreted()
    fast = compiled(model, target, freeze_weights=freeze)
    fast(x), fast(x)
    first, second = (memory[3] for memory in target.bound)
    assert (first is second) == freeze, "the scale of frozen weights is computed once"
    model[1].running_var *= 9
    assert_equal(fast(x), model(x))
    assert len(target.ran) == 3


def test_a_tail_that_is_cut_from_its_head_runs_as_a_graph_of_its_own():
    def program(x, w):
        return (x.cumsum(0) + x @ w + (x @ w.T).cumsum(1)).relu()

    args, target = (rand(4, 8), rand(8, 8)), Interpreted()
    assert_equal(compiled(program, target, exclude_ops=["aten.mm"])(*args), program(*args))
    assert target.ran == ["add+add+relu"]


def test_what_cudnn_declines_of_a_tail_is_refused_with_its_reason_and_the_head_stays():
    def declines(pattern):
        return "no engine has tanh" if pattern.result.target is aten.tanh.default else None

    def program(x, w):
        return (x @ w).relu().tanh()

    args, target = (rand(4, 8), rand(8, 8)), Interpreted(declines=declines)
    with fxsplit.record() as report:
        assert_equal(compiled(program, target)(*args), program(*args))
    assert target.ran == ["matmul+relu"]
    (refusal,) = report.to_dict()["graphs"][0]["refusals"]
    assert (refusal["op"], refusal["reason"]) == ("aten.tanh.default", "no engine has tanh")


def test_the_three_dtypes_reach_the_graph_and_the_result_keeps_the_models():
    dtypes = Dtypes(torch.float16, torch.bfloat16, torch.float32)
    x, w, target = torch.randn(4, 8), torch.randn(8, 8), Interpreted(dtypes)
    got = compiled(lambda x, w: (x @ w).relu(), target)(x, w)
    (graph,) = target.built
    assert {tensor.dtype for tensor in (*graph.inputs, graph.output)} == {torch.float16}
    assert graph.dtypes == dtypes
    rounded = (x.half().float() @ w.half().float()).bfloat16().relu().half().float()
    torch.testing.assert_close(got, rounded)


@pytest.mark.parametrize("name", ["bottleneck", "linear plus positions", "attention"])
def test_the_graphs_that_planning_asks_about_are_those_that_run(name):
    (program, *args), asked = CASES[name].make(), set()
    target = Interpreted(declines=lambda pattern: asked.add(as_traced(pattern, Dtypes())))
    compiled(program, target, dynamic=True)(*args)
    assert target.built
    assert asked.issuperset(target.built)


def test_training_through_the_patterns_gives_eagers_gradients():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 4))
    x, target = torch.randn(2, 3, 8), Interpreted()
    with torch.enable_grad():
        got, want = (
            torch.autograd.grad(run(x).square().sum(), list(model.parameters()))
            for run in (compiled(model, target), model)
        )
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert sum(graph.startswith("matmul") for graph in target.ran) == 5


@pytest.mark.slow
def test_a_llama_has_its_norms_products_and_attention_on_cudnn():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, target = transformers.LlamaModel(config).half().eval(), Interpreted()
    ids = torch.randint(64, (2, 6))
    assert_equal(compiled(model, target)(ids, use_cache=False)[0], model(ids)[0])
    first = [graph.partition("+")[0] for graph in target.ran]
    assert (first.count("rmsnorm"), first.count("sdpa")) == (3, 1)


_STEPS = {
    "relu": lambda y, other: y.relu(),
    "tanh": lambda y, other: y.tanh(),
    "add": lambda y, other: y + other,
    "add to": lambda y, other: other + y,
    "mul": lambda y, other: other * y,
    "sub": lambda y, other: y - other,
    "halve": lambda y, other: y / 2,
    "copy": lambda y, other: y.clone(),
}


@st.composite
def _laid_out(draw, shape):
    """A tensor of that shape in any order, which may be expanded, sliced or misaligned."""
    order = draw(st.permutations(range(len(shape))))
    stored = [draw(st.sampled_from([shape[d], shape[d], 1, shape[d] + 1])) for d in order]
    offset = draw(st.sampled_from([0, 0, 1]))
    flat = torch.randn(torch.Size(stored).numel() + offset)[offset:]
    tensor = flat.view(stored).permute([order.index(d) for d in range(len(shape))])
    return tensor[tuple(map(slice, shape))].expand(shape)


@st.composite
def _programs(draw):
    b, m, k, n = (draw(st.integers(1, 3)) for _ in range(4))
    head, shapes = draw(
        st.sampled_from(
            [
                (torch.mm, [(b * m, k), (k, n)]),
                (lambda x, w: torch.mm(x, w).view(b, -1, n), [(b * m, k), (k, n)]),
                (lambda x, w: torch.mm(x, w).view(n, m, b), [(b * m, k), (k, n)]),
                (torch.bmm, [(b, m, k), (b, k, n)]),
                (lambda x, w: torch.bmm(x, w).view(b, 1, m, n), [(b, m, k), (b, k, n)]),
                (lambda x, w: F.layer_norm(x, (n,), w), [(b, m, n), (n,)]),
                (lambda x, w: F.layer_norm(x, (n,), w), [(b, m, k, n), (n,)]),
                (lambda x, w: F.conv2d(x, w), [(b, 2, m, n), (k, 2, 1, 1)]),
                (lambda x, w: x.sigmoid(), [(b, k, m, n), ()]),
                (lambda x, w: x.sigmoid(), [(n,), ()]),
            ]
        )
    )
    args = [draw(_laid_out(shape)) for shape in shapes]
    if shapes[1] == (k, 2, 1, 1):
        args[1] = image(k, 2, 1, 1).float()
    shape = head(*args).shape
    steps = draw(st.lists(st.sampled_from(list(_STEPS)), max_size=3))
    for _ in steps:
        kept = shape[draw(st.integers(0, len(shape))) :]
        args.append(draw(_laid_out([draw(st.sampled_from([size, 1])) for size in kept])))

    def program(x, w, *others):
        y = head(x, w)
        for step, other in zip(steps, others, strict=True):
            y = _STEPS[step](y, other)
        return y

    return program, args


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(_programs())
def test_any_tail_on_operands_of_any_layout_gives_eagers_values_and_the_traced_strides(drawn):
    (program, args), target = drawn, Interpreted()
    module = make_fx(program, tracing_mode="fake")(*args)
    module.graph.eliminate_dead_code()
    (traced,) = (node.meta["val"] for node in module.graph.output_node().all_input_nodes)
    assert len(Matches(module.graph, None, cut=True).patterns) == 1
    got = fuse(module, target.dtypes, target.build, 1)(*args)
    torch.testing.assert_close(got, program(*args), atol=1e-3, rtol=1e-3)
    assert len(target.ran) == 1
    strides = zip(got.shape, got.stride(), traced.stride(), strict=True)
    assert all(size == 1 or mine == theirs for size, mine, theirs in strides)
