"""What Dynamo leaves as higher-order operators: regions, FlexAttention and control flow."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.flex_attention import flex_attention_backward
from torch.compiler import nested_compile_region
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from benchmarks.training_memory import peak_of
from fxsplit_backend._torch import flex
from fxsplit_backend.testing.suite import engine_calls


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.drop = nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(0.3)

    @nested_compile_region
    def forward(self, x):
        return x + self.drop(self.up(self.norm(x))).tanh() * torch.tensor([2.0, 3.0] * 4)


def blocks():
    return nn.Sequential(*(Block() for _ in range(3)))


def graphs_of(report):
    assert engine_calls(report)
    return report.to_dict()["graphs"]


def test_repeated_regions_are_one_piece_with_each_layers_own_weights_and_path(no_grad):
    model = blocks().eval()
    fast = torch.compile(model, backend="fxsplit")
    with fxsplit.record() as report:
        for x in (torch.randn(n, 8) for n in (2, 3, 5)):
            assert_close(fast(x), model(x))
    for graph in graphs_of(report):
        assert [piece["target"] for piece in graph["pieces"]] == ["openvino"]
        products = [node for node in graph["nodes"] if node["op"] == "aten.addmm.default"]
        assert [node["module"] for node in products] == ["0.up", "1.up", "2.up"]


def test_one_layer_of_a_repeated_region_can_be_excluded(no_grad):
    model, x = blocks().eval(), torch.randn(2, 8)
    with fxsplit.record() as report:
        fast = torch.compile(model, backend="fxsplit", options={"exclude_modules": ["1.up"]})
        assert_close(fast(x), model(x))
    (graph,) = graphs_of(report)
    assert {refusal["module"] for refusal in graph["refusals"]} == {"1.up"}


def test_regions_train_and_draw_as_in_eager():
    model, x, found = blocks(), torch.randn(4, 8), []
    fast = torch.compile(model, backend="fxsplit", options={"targets": ["eager"]})
    with fxsplit.record() as report:
        for function in (fast, model):
            torch.manual_seed(1)
            found.append(torch.autograd.grad(function(x).square().sum(), list(model.parameters())))
    assert_close(*found)
    assert not [
        op for g in graphs_of(report) for p in g["pieces"] for op in p["ops"] if "sub" in op
    ]


def test_a_region_inside_a_region_reaches_the_engine(run, no_grad):
    inner = nested_compile_region(lambda x: (x.sin(), x.cos()))
    outer = nested_compile_region(lambda x: inner(x)[0] * inner(x * 2)[1])
    got, pieces = run(lambda x: outer(outer(x)), x := torch.randn(4))
    assert_close(got, outer(outer(x)))
    assert [piece["target"] for piece in pieces] == ["openvino"]


@nested_compile_region
def positives(x):
    return x[x > 0].sum() * x


@nested_compile_region
def doubles(x):
    return x.mul_(2).sin()


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "chooses its branch"),
        (lambda x: while_loop(lambda y: y.sum() < 99, lambda y: (y * 2,), (x.abs(),))[0], "a loop"),
        (lambda x: scan(lambda a, b: (a + b, a * b), x[0] * 2, x)[1], "a loop"),
        (lambda x: map_rows(lambda row: row.sin(), x), "a loop"),
        (lambda x: positives(positives(x)), "nested_compile_region"),
        (lambda x: doubles(doubles(x)), torch.__version__ < "2.14" and "nested_compile_region"),
    ],
    ids=["cond", "while_loop", "scan", "map", "region", "writing region"],
)
def test_what_stays_on_the_host_has_a_reason_of_its_own(program, reason, no_grad):
    x = torch.randn(4, 3)
    with fxsplit.record() as report:
        got = torch.compile(lambda x: program(x * 2) + 1, backend="fxsplit", fullgraph=True)(x)
    assert_close(got, torch.compile(program, backend="eager", fullgraph=True)(x * 2) + 1)
    (graph,) = graphs_of(report)
    refusals = [r for r in graph["refusals"] if r["op"].startswith("higher_order.")]
    assert bool(refusals) == bool(reason)  # Later versions take the write out of the region.
    assert all(reason in r["reason"] and r["source"] for r in refusals)


def attention_layer(length):
    slopes, documents = torch.rand(4), torch.arange(length) // 50
    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]),
        *(None, None, length, length),
        device="cpu",
    )

    def attend(x, **settings):
        q, k, v = (x * 2).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        biased = lambda score, b, h, q, k: score + slopes[h] * (k - q)  # noqa: E731
        return flex_attention(q, k, v, biased, mask, enable_gqa=True, **settings)

    return attend


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("targets", "where"),
    [pytest.param("auto", "inductor", marks=pytest.mark.slow), (["openvino"], None)],
)
def test_flex_attention_equals_eager(targets, where, run, no_grad, monkeypatch):
    monkeypatch.setattr(flex, "_MOST_SCORES", 1)
    attend, x = attention_layer(136), torch.randn(2, 136, 128)
    got, pieces = run(lambda x: attend(x).transpose(1, 2).flatten(2).tanh(), x, targets=targets)
    assert_close(got, attend(x).transpose(1, 2).flatten(2).tanh(), atol=1e-4, rtol=1e-4)
    assert [p["target"] for p in pieces if "higher_order.flex_attention" in p["ops"]] == [where]
    assert pieces[-1]["target"] == "openvino"
    assert all(piece["calls"]["engine"] for piece in pieces if piece["target"])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_hosts_backward_pass_of_flex_attention_equals_torchs(monkeypatch, no_grad):
    """On the CPU, only the operator itself has one."""
    monkeypatch.setattr(flex, "_MOST_SCORES", 1)
    query, key, value = torch.randn(3, 2, 2, 40, 8)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 40, 40, device="cpu")

    def score(score, b, h, q, k):
        return score * (q + 1)

    def joint(score, b, h, q, k, gradient):
        return [gradient * (q + 1), None, None, None, None]

    out, aux = flex_attention(query, key, value, score, mask, return_aux=AuxRequest(lse=True))
    rows = out, aux.lse / torch.tensor(2.0).log(), torch.randn_like(out), torch.randn(2, 2, 40)
    args = query, key, value, *rows, score, joint, mask.as_tuple(), 8**-0.5, {}, (), ()
    got = flex.WITHIN_MEMORY[flex_attention_backward](*args)
    assert_close(got, flex_attention_backward(*args), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention_and_its_check_never_make_all_of_a_heads_scores(masked, run, no_grad):
    operands, pieces = torch.randn(3, 1, 1, 4096, 16), []
    causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, 4096, 4096, device="cpu")

    def attend(qkv):
        return flex_attention(*(qkv * 2), block_mask=causal if masked else None)

    assert peak_of(lambda: pieces.extend(run(attend, operands)[1])) < 4096 * 4096 * 4
    assert pieces[-1]["target"] == ("inductor" if masked else None)
