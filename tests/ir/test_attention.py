"""Engines fuse attention with what is around it, by kernels that depend on its sizes."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention


def built_in(q, k, v, mask):
    return scaled_dot_product_attention(q, k, v)


def masked(q, k, v, mask):
    return scaled_dot_product_attention(q, k, v, mask)


def written_out(q, k, v, mask):
    return (q @ k.mT / math.sqrt(q.shape[-1]) + mask).softmax(-1) @ v


def heads_in_the_batch(q, k, v, mask):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT) / 16
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1)).view(q.shape)


FORMS = [built_in, masked, written_out, heads_in_the_batch]
TAILS = {
    "none": lambda y, rows: y.transpose(1, 2).flatten(2),
    "gate": lambda y, rows: y * rows[:, None],
    "scaled gate": lambda y, rows: (y * 2).tanh() + rows[:, None],
    "padding": lambda y, rows: y.masked_fill(rows[:, None] < 0, 0.0),
    "late padding": lambda y, rows: y.transpose(1, 2).masked_fill(rows[..., None] < 0, 0.0),
    "late relu": lambda y, rows: y.transpose(1, 2).relu(),
}


def check(on_engine, form, tail, width, dynamic):
    def attend(x, mask, rows):
        q, k, v = x.unflatten(2, (3, 2, width)).permute(2, 0, 3, 1, 4)
        return TAILS[tail](form(q, k, v, mask), rows)

    torch.compiler.reset()
    compiled = on_engine(attend, dynamic=None if dynamic else False)
    for batch, length in [(2, 70), (3, 21)] if dynamic else [(2, 70)]:
        sizes = (length, 6 * width), (1, length, length), (length, 1)
        compiled.serves(*(torch.randn(batch, *size) for size in sizes), atol=1e-4)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("form", FORMS)
def test_what_follows_attention_is_right_for_a_head_of_whole_blocks(on_engine, form, tail):
    check(on_engine, form, tail, 192, dynamic=False)  # Blocks are 64 with AVX-512, 24 with AVX2.


@settings(
    derandomize=True,
    deadline=None,
    max_examples=10,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
@given(st.sampled_from(FORMS), st.sampled_from(list(TAILS)), st.sampled_from([48, 80, 128, 256]))
def test_attention_is_right_at_lengths_that_change(on_engine, form, tail, width):
    check(on_engine, form, tail, width, dynamic=True)


@pytest.mark.parametrize("after", [lambda x: x, torch.tanh], ids=["plain", "tanh"])
@pytest.mark.parametrize("order", ["before", "after", "before and after"])
def test_attention_is_right_with_as_many_heads_as_tokens(on_engine, order, after):
    def attend(q, k, v):
        q = q.sin().transpose(1, 2) if "before" in order else q.sin()
        x = after(scaled_dot_product_attention(q, k.sin(), v.sin()))
        return (x.transpose(1, 2) if "after" in order else x).flatten(2)

    on_engine(attend).serves(*torch.randn(3, 2, 12, 12, 64), atol=1e-4)


def test_attention_with_fewer_values_than_keys_is_left_to_pytorch(on_engine):
    def attend(q, k):
        return scaled_dot_product_attention(q, k, k[:, :, :1]).sin()

    try:
        attend(*(inputs := torch.randn(2, 1, 2, 8, 16)))
    except RuntimeError:
        pytest.skip("this torch refuses it itself")
    (program := on_engine(attend)).equals_eager(*inputs)
    assert program.reasons == ["it has more keys than values, or fewer"]


def test_written_out_attention_is_right_with_as_many_heads_as_queries(on_engine):
    def attend(q, k, v, seen):
        q, k = (
            x.transpose(1, 2) * torch.arange(8.0).cos() + x.transpose(1, 2).flip(3) for x in (q, k)
        )
        weights = (q @ k.mT * 0.3).masked_fill(~seen, -1e9).softmax(-1)
        return (weights @ v.transpose(1, 2)).transpose(1, 2).contiguous()

    tensors = [torch.randn(4, 3, 3, 8) for _ in range(3)]
    on_engine(attend).serves(*tensors, torch.rand(4, 1, 1, 3) < 0.7, atol=1e-5)
