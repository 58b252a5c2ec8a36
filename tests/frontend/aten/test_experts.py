"""A sort is made stable, and a `topk` sorted, only where their open order cannot show."""

import contextlib

import pytest
import torch
import transformers
import transformers.integrations.moe  # Defines the grouped product of float32.
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend.frontend.aten.experts import stabilise_sorts
from fxsplit_backend.frontend.aten.routers import sort_choices
from tests.spies import pieces, served

pytestmark = pytest.mark.usefixtures("no_grad")

aten, ROWS = torch.ops.aten, 48
STEPS = {
    "sort": "keys, order = ids.sort()",
    "pick": "y = x[order // 2]",
    "count": "ends = keys.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)",
    "multiply": "y = torch.ops.transformers.grouped_mm_fallback(y, w, ends)",
    "more": "pass",
    "undo": "y = torch.empty_like(y).index_copy(0, order, y)",
    "end": "return y",
}
INVERSE = f"back = torch.empty_like(order).index_put([order], torch.arange({ROWS}))"
HIDDEN = [
    {},
    {
        "sort": "order = ids.argsort(0); keys = ids[order]",
        "count": STEPS["count"].replace("keys", "ids"),
    },
    {"pick": "y = x.index_select(0, order // 2)"},
    {"more": "y = y + w[:, 0][keys] * x[:1]"},
    {"more": "a, b = y.chunk(2, -1); y = a.sigmoid() * b[:, :1].clamp(max=1)"},
    {"more": "y = y * y.square().mean(-1, keepdim=True).rsqrt()"},
    {"more": "y = y.view(-1, 2, 3).sum(1) * keys.view(-1, 1)"},
    {"undo": "y = torch.zeros_like(y).index_put([order], y)"},
    {"undo": "y = y[order.argsort()]"},
    {"undo": f"{INVERSE}; y = y[back]"},
]
SHOWN = [
    {"sort": "keys, order = ids.sort(descending=True)"},
    {"end": "return y, order"},
    {"undo": "pass"},
    {"undo": "y = y[order]"},
    {"undo": "y = y.index_copy(0, order, y.roll(1, 0))"},
    {"undo": "y = torch.empty_like(y).index_copy(0, order.flip(0), y)"},
    {"undo": "y = torch.empty_like(y).index_copy(0, order, x.repeat(2, 1))"},
    {"undo": f"y = torch.zeros({ROWS}, {ROWS}).index_put([order], y[:, 0])"},
    {"undo": "y = y[order.sort()[0]]"},
    {"undo": "back = order.argsort(); y = y[back] + back[:, None]"},
    {"undo": "back = order.argsort(); y = y[back] + x.repeat(2, 1)[back]"},
    {"undo": f"{INVERSE}; y = y[back], back"},
    {"undo": f"{INVERSE.replace(str(ROWS), '1')}; y = y[back]"},
    {"undo": f"{INVERSE.replace('))', ').flip(0))')}; y = y[back]"},
    {"more": "y = y.cumsum(0)"},
    {"more": "y = y + x.repeat(2, 1)"},
    {"more": "y = y - y[0]"},
    {"more": "y = y - y[:1]"},
    {"more": "y = y[:, :1] * order"},
    {"more": "y = y[order]"},
    {"more": f"y = y.view(6, {ROWS}).sum(0, keepdim=True).view(-1, 1)"},
    {"more": "y = y.unsqueeze(0)[:, 0] + y"},
    {"more": "y = y * torch.rand_like(y)"},
    {"more": "y = y * torch.bernoulli(y.sigmoid())"},
    {"count": "ends = torch.tensor([5, 17, 30, 48], dtype=torch.int32)"},
    {"count": STEPS["count"].replace("4, 0, 3", "4, 1, 4")},
    {"count": STEPS["count"].replace("keys", "(3 - keys)")},
    {"count": STEPS["count"].replace("keys", "ids[:-3]")},
]


def function_of(changes):
    names = {"torch": torch, "__name__": __name__}
    exec("\n    ".join(["def experts(ids, x, w):", *(STEPS | changes).values()]), names)
    return names["experts"]


def arguments():
    return torch.randint(4, [ROWS]), torch.randn(ROWS // 2, 6), torch.randn(4, 6, 6)


class Shuffling(torch.fx.Interpreter):
    """Its sorts put equal elements in any order, and an unsorted `topk` its choices."""

    def call_function(self, target, args, kwargs):
        if target is aten.topk.default and not args[4]:
            mixed = torch.arange(args[1]).roll(self.seed)
            return [each[:, mixed] for each in target(*args)]
        if target not in (aten.sort.default, aten.sort.stable):
            return target(*args, **kwargs)
        mixed = torch.randperm(len(args[0]), generator=torch.Generator().manual_seed(self.seed))
        keys, order = target(args[0][mixed], *args[1:], **kwargs)
        return keys, mixed[order]

    def results(self, seed, args):
        self.seed = seed
        torch.manual_seed(0)
        return self.run(*args)


@pytest.mark.parametrize("changes", HIDDEN + SHOWN, ids=lambda c: "; ".join(c.values()))
def test_a_sort_is_made_stable_only_if_no_order_changes_the_results(changes):
    module = make_fx(function_of(changes))(*(args := arguments()))
    module.graph.eliminate_dead_code()
    first, second = (Shuffling(module).results(seed, args) for seed in (0, 1))
    stabilise_sorts(module)
    stable = [n.kwargs.get("stable") for n in module.graph.nodes if "sort" in str(n.target)]
    if changes in HIDDEN:
        assert all(stable)
        assert_close(first, second)
        assert_close(module(*args), first)
    else:
        assert not any(stable)
        with pytest.raises(AssertionError):
            assert_close(first, second)


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(
    "changes",
    [HIDDEN[-2], *(pytest.param(c, marks=pytest.mark.slow) for c in HIDDEN if c != HIDDEN[-2])],
)
def test_sorted_experts_are_one_piece(changes, target, run):
    function, args = function_of(changes), arguments()
    got, [piece] = run(function, *args, targets=[target], verify=False, on_error="raise")
    assert_close(got, function(*args), atol=1e-4, rtol=1e-4)
    assert piece["calls"]["engine"] == 1


ROUTED = {
    "choose": "scores = x.sigmoid(); chosen = scores[:, :4].topk(2, -1, sorted=False)[1]",
    "weigh": "p = scores.gather(1, chosen); p = p / (p.sum(-1, keepdim=True) + 1e-20)",
    "flatten": "ids = chosen.view(-1)",
    "end": "return (y.view(-1, 2, 6) * p.unsqueeze(-1)).sum(1)",
}
ADDED_UP = [
    {},
    {"undo": "y = y[order.argsort()]"},
    {"undo": f"{INVERSE}; y = y[back]"},
    {"more": "y = y * p.view(-1)[order].unsqueeze(1)"},
    {"end": "return torch.zeros_like(x).scatter(1, chosen, 1), x.scatter(1, chosen, p)"},
]
TOLD_APART = [
    {"end": "return chosen"},
    {"end": "return y"},
    {"end": "return y.view(-1, 2, 6)[:, 0]"},
    {"end": "return y.view(-1, 2, 6).sum(2)"},
    {"end": "return y.view(2, -1, 6).sum(0)"},
    {"end": "return y.view(-1, 6, 2).sum(2)"},
    {"end": "return (p * x[:, :2]).sum(1)"},
    {"end": "return (p * x[0, :2]).sum(1)"},
    {"end": "return (p.view(-1, 2, 1) * p.view(-1, 1, 2)).sum(1)"},
    {"end": "return (p.view(-1) * x.view(-1)[:48]).view(-1, 2).sum(1)"},
    {"end": "return (p.view(-1, 3) * x[:16, :1]).view(-1, 2).sum(1)"},
    {"end": "return x.scatter(1, chosen, x)"},
    {"end": "return x.scatter(1, chosen * 0, p)"},
    {"end": "return x.gather(0, chosen).sum(1)"},
    {"end": "return p.gather(1, chosen % 2).sum(1)"},
    {"pick": "y = x[order % 24]"},
    {"pick": "y = x[order // 3]"},
    {"pick": "y = x.repeat(2, 1)[order]"},
    {"more": "y = y * p.view(-1)[keys].unsqueeze(1)"},
    {"more": "y = y * p[order // 2][:, :1]"},
    {"undo": "y = x.repeat(2, 1).index_put([order], y, accumulate=True)"},
]


@pytest.mark.parametrize("changes", ADDED_UP + TOLD_APART, ids=lambda c: "; ".join(c.values()))
def test_choices_are_sorted_only_if_no_order_changes_the_results(changes):
    routing = "; ".join([*list(ROUTED.values())[:-1], STEPS["sort"]])
    function = function_of({"sort": routing, "end": ROUTED["end"]} | changes)
    module = make_fx(function)(*(args := arguments()))
    module.graph.eliminate_dead_code()
    first, second = (Shuffling(module).results(seed, args) for seed in (0, 1))
    sort_choices(module)
    (topk,) = module.graph.find_nodes(op="call_function", target=aten.topk.default)
    assert topk.args[4] == (changes in ADDED_UP)
    with contextlib.nullcontext() if changes in ADDED_UP else pytest.raises(AssertionError):
        assert_close(first, second)
    assert_close(module(*args), first)


SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
QWEN = {"num_experts": 4, "moe_intermediate_size": 16}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": QWEN | {"head_dim": 8},
    "olmoe": {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v3": {
        **{"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 16, "kv_lora_rank": 8, "q_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    },
}


def mixture(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, **SIZES, **MIXTURES[name], initializer_range=0.2
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_of_transformers_is_one_piece(name):
    plain, fast = mixture(name), fxsplit.accelerate(mixture(name), {"targets": ["openvino"]})
    for shape in [(2, 9), (3, 30)]:
        ids = torch.randint(1, 128, shape)
        with fxsplit.record() as report:
            got = fast(ids, use_cache=False).logits
        assert_close(got, plain(ids).logits, atol=1e-4, rtol=1e-4)
        assert served(report) == (1, 0) and len(pieces(report)) == 1, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), [("mixtral", "openvino"), ("gpt_oss", "onnxruntime")])
def test_a_mixture_generates_eagers_tokens_when_loaded_too(name, target, tmp_path):
    def generate(model):
        return model.generate(ids, attention_mask=ids > 0, max_new_tokens=6, do_sample=False)

    ids, fast = torch.randint(1, 128, (1, 20)), mixture(name)
    with fxsplit.warm_up():
        generate(fxsplit.accelerate(fast, {"targets": [target]}))
    fxsplit.save(fast, tmp_path / "file")
    for model in (fast, fxsplit.load(mixture(name), tmp_path / "file", {"on_miss": "raise"})):
        with fxsplit.record() as report:
            assert torch.equal(generate(model), generate(mixture(name)))
        assert served(report) == (6, 0)
