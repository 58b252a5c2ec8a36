"""`skip_padding`: what it may change, and what it may not."""

import collections
import copy
import functools

import pytest
import torch
import transformers
from torch import nn

import fxsplit_backend as fxsplit
from tests.ir.rows.encoders import Encoder, batch, notes_of

pytestmark = pytest.mark.usefixtures("no_grad")
SKIP = {"skip_padding": True}
ROWS = "1111111", "1100000", "0010110"


def states(x, _mask):
    return x


def by_compile(model, options):
    return torch.compile(model, backend="fxsplit", options=options)


def by_accelerate(model, options):
    return fxsplit.accelerate(copy.deepcopy(model), options)


routes = pytest.mark.parametrize("route", [by_compile, by_accelerate])


@pytest.mark.parametrize("is_written_out", [False, True])
@routes
def test_real_positions_equal_eagers_and_the_checks_pass(route, is_written_out):
    model, (ids, mask) = Encoder(states, is_written_out=is_written_out), batch(*ROWS)
    with fxsplit.record() as report:
        got = route(model, SKIP)(ids, mask)
    torch.testing.assert_close(got, model(ids, mask) * mask[..., None])
    assert notes_of(report, "checks")
    assert notes_of(report)[0]["share_of_work_skipped"] == pytest.approx(9 / 21, abs=1e-3)


class Featured(Encoder):
    """As a SentenceTransformer, it adds its results to its argument."""

    def forward(self, features):
        features["states"] = super().forward(features["ids"], features["mask"])
        return features


@routes
def test_a_result_may_be_stored_in_an_argument_that_is_returned(route):
    ids, mask = batch(*ROWS)
    got = route(model := Featured(states), SKIP)(collections.UserDict(ids=ids, mask=mask))
    torch.testing.assert_close(got["states"], Encoder.forward(model, ids, mask) * mask[..., None])


def test_the_report_advises_it_with_what_it_would_save():
    model, inputs = Encoder(states), batch(*ROWS)
    with fxsplit.record() as report:
        torch.testing.assert_close(by_accelerate(model, {})(*inputs), model(*inputs))
    [advice] = report.to_dict()["advice"]
    assert advice["options"] == SKIP and "skip 42.9% of" in advice["text"]


def pooled_after_a_break(x, _mask):
    torch._dynamo.graph_break()
    return x.mean(1)


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, mask):
        for _ in range(1):  # Dynamo leaves this frame to eager, and compiles the inner one.
            torch._dynamo.graph_break()
            x = self.inner(ids, mask)
        return x.mean(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Encoder(pooled_after_a_break),
        lambda: Outer(Encoder(states)),
        lambda: Encoder(lambda x, _: x.flip(1) + 0),
        lambda: Encoder(lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9)),
    ],
    ids=["break", "inner frame", "moved rows", "own fill"],
)
@routes
def test_nothing_changes_but_padded_positions_that_are_returned(route, make):
    model, inputs = make(), batch(*ROWS)
    torch.testing.assert_close(route(model, SKIP)(*inputs), model(*inputs))


def test_nothing_that_crosses_a_cut_changes():
    model, (ids, mask) = Encoder(lambda x, _: (x * 2, x.mean(1))), batch(*ROWS)
    got = by_compile(model, {**SKIP, "exclude_ops": ["aten.mean"]})(ids, mask)
    doubled, mean = model(ids, mask)
    torch.testing.assert_close(got, (doubled * mask[..., None], mean))


def test_a_trace_of_the_outermost_call_skips_nothing_when_it_serves_an_inner_one():
    inner, inputs = Encoder(states), batch(*ROWS)
    assert not by_compile(inner, SKIP)(*inputs)[1, -1].any()
    with pytest.warns(fxsplit.FxsplitWarning, match="now runs inside another"):
        got = by_compile(Outer(inner), SKIP)(*inputs)
    torch.testing.assert_close(got, Outer(inner)(*inputs))


def test_a_callable_that_dynamo_wraps_is_the_outermost_call():
    (ids, mask), model = batch(*ROWS), Encoder(states)
    with fxsplit.record() as report:
        assert not by_compile(functools.partial(model, mask=mask), SKIP)(ids)[1, -1].any()
    assert "share_of_work_skipped" in notes_of(report)[0]


def test_a_hook_that_the_accelerated_model_gets_later_sees_eagers_states():
    model, inputs = Encoder(states), batch(*ROWS)
    fast = by_accelerate(model, SKIP)
    assert not fast(*inputs)[1, -1].any()
    fast.register_forward_hook(lambda _module, _args, x: x.mean(1))
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(*inputs), model(*inputs).mean(1))
    assert notes_of(report, "checks")


@routes
def test_a_result_that_is_also_kept_is_eagers(route):
    model, inputs, kept = Encoder(states), batch(*ROWS), []
    model.layers[-1].register_forward_hook(lambda _module, _args, x: kept.append(x))
    torch.testing.assert_close(route(model, SKIP)(*inputs), model(*inputs))
    torch.testing.assert_close(*kept)


def test_states_that_a_hook_keeps_are_eagers():
    model, inputs, kept = Encoder(states), batch(*ROWS), []
    model.layers[0].register_forward_hook(lambda _module, _args, x: kept.append(x))
    model(*inputs)
    assert not by_compile(model, SKIP)(*inputs)[1, -1].any()
    torch.testing.assert_close(*kept)


def test_the_mask_of_another_sequence_of_the_same_length_zeroes_nothing():
    class Crossed(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.kv = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, memory, mask):
            q, kv = self.q(x)[:, None], self.kv(memory)[:, None]
            return nn.functional.scaled_dot_product_attention(q, kv, kv, mask[:, None, None]) * 2

    model, inputs = Crossed().eval(), (*torch.randn(2, 3, 7, 8), batch(*ROWS)[1] == 1)
    torch.testing.assert_close(by_compile(model, SKIP)(*inputs), model(*inputs))


def test_a_padded_batch_of_prompts_gives_eagers_tokens():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 30}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    ids, mask = batch("1111111", "0000011", "0000111")
    given = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 3, "min_new_tokens": 3}
    given |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    with fxsplit.record() as report:
        got = by_accelerate(model, SKIP).generate(**given)
    torch.testing.assert_close(got.logits, model.generate(**given).logits)
    assert notes_of(report)[0]["share_of_work_skipped"] > 0.35
