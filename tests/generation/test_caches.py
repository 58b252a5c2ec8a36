"""A KV cache grows in place, and to its owner stays an ordinary tensor."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend.testing.suite import engine_calls

pytestmark = pytest.mark.usefixtures("no_grad")


def step(x, keys, values, mask=None, repeats=False, window=None):
    q, k, v = (x * 2).split([4, 2, 2], 1)
    keys, values = torch.cat([keys, k], 2), torch.cat([values, v], -2)
    seen = [
        each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) if repeats else each
        for each in (keys, values)
    ]
    y = functional.scaled_dot_product_attention(q, *seen, mask, enable_gqa=not repeats)
    return (
        (y, keys, values) if window is None else (y, keys[:, :, -window:], values[:, :, -window:])
    )


def compiled(function=step):
    options = {"verify": False, "on_error": "raise"}
    return torch.compile(function, backend="fxsplit", options=options)


def token(batch=3, dtype=torch.float32):
    return torch.randn(batch, 8, 1, 16, dtype=dtype)


def cache(length=5, batch=3, dtype=torch.float32):
    return [torch.randn(batch, 2, length, 16, dtype=dtype) for _ in range(2)]


def checked(fast, x, caches, **settings):
    tolerance = 1e-5 if x.dtype is torch.float32 else 3e-2
    want = step(x, *caches, **settings)
    got = fast(x, *caches, **settings)
    assert_close(got, want, atol=tolerance, rtol=tolerance)
    return list(got[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["plain", "repeated heads", "a mask for each head", "a window"])
def test_a_cache_is_seldom_copied(form, dtype):
    fast, caches, moves = compiled(), cache(dtype=dtype), 0
    with fxsplit.record() as report:
        for _ in range(100):
            settings = {"window": 5} if form == "a window" else {"repeats": form != "plain"}
            if form == "a mask for each head":
                settings["mask"] = torch.rand(3, 4, 1, caches[0].shape[2] + 1) < 0.3
            before = caches[0].untyped_storage().data_ptr()
            caches = checked(fast, token(dtype=dtype), caches, **settings)
            moves += caches[0].untyped_storage().data_ptr() != before
    assert engine_calls(report) == 100 and moves == 2
    assert len(report.to_dict()["graphs"]) <= 2


EDITS = {
    "step": lambda c: c,
    "copy": copy.deepcopy,
    "crop": lambda c: [each[:, :, : max(each.shape[2] - 2, 2)] for each in c],
    "drop the first": lambda c: [each[:, :, -max(each.shape[2] - 1, 2) :] for each in c],
    "reorder": lambda c: [each[[2, 0, 0]] for each in c],
    "swap": lambda c: c[::-1],
    "write": lambda c: [c[0].mul_(0.5), c[1]],
    "replace one": lambda c: [c[0], c[1] + 1],
}


def test_no_use_of_a_cache_changes_what_another_holds():
    fast = compiled()

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.tuples(st.sampled_from(sorted(EDITS)), st.booleans()), max_size=12))
    def play(moves):
        caches, kept = checked(fast, token(), cache()), []
        for edit, forks in moves:
            caches = EDITS[edit](caches)
            if forks:
                other = checked(fast, token(), caches)
                kept.append((other, [each.clone() for each in other]))
            caches = checked(fast, token(), caches)
            caches = checked(fast, token(), caches)
        for held, values in kept:
            assert_close(held, values, atol=0, rtol=0)

    with fxsplit.record() as report:
        play()
    assert engine_calls(report) > 200


def test_a_cache_that_is_kept_is_on_its_own_from_the_second_step_after_it():
    fast = compiled()
    kept = checked(fast, token(), cache())
    values = kept[0].clone()
    checked(fast, token(), checked(fast, token(), kept))[0].zero_()
    assert torch.equal(kept[0], values)


def test_threads_may_go_on_from_one_cache():
    fast = compiled()
    start = checked(fast, token(), checked(fast, token(), cache()))

    @torch.no_grad()
    def chat(_):
        caches = start
        for _ in range(70):
            caches = checked(fast, token(), caches)
        return caches[0].shape[2]

    with fxsplit.record() as report, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(chat, range(4))) == {77}
    assert engine_calls(report) == 280


def test_a_cache_that_the_host_reads_has_its_traced_strides():
    def program(x, *caches):
        y, keys, values = step(x, *caches)
        return y, keys, values, keys.view(-1).double().sum()

    x, caches = token(), cache()
    with fxsplit.record() as report:
        got = compiled(program)(x, *caches)
    assert_close(got, program(x, *caches), atol=1e-5, rtol=1e-5)
    assert engine_calls(report) and got[1].is_contiguous()


def test_caches_whose_lengths_come_apart_stay_on_the_engine():
    def program(x, a, b):
        return step(x, *a), step(x + 1, *b)

    fast = compiled(program)
    with fxsplit.record() as report:
        for lengths in [(4, 4), (5, 5), (6, 9)]:
            args = token(), *map(cache, lengths)
            assert_close(fast(*args), program(*args), atol=1e-5, rtol=1e-5)
    assert engine_calls(report) == 3


def static_step(x, keys, values, place):
    q, k, v = (x * 2).split([4, 2, 2], 1)
    keys.index_copy_(2, place, k)
    values.index_copy_(2, place, v)
    mask = torch.arange(keys.shape[2]) <= place
    return functional.scaled_dot_product_attention(q, keys, values, mask[None], enable_gqa=True)


def test_a_static_cache_gets_its_new_row_alone(openvino_programs):
    fast, eager = compiled(static_step), cache(9)
    ours = copy.deepcopy(eager)
    with fxsplit.record() as report:
        for place in torch.tensor([[0], [1], [5], [2], [8]]):
            x = token()
            assert_close(fast(x, *ours, place), static_step(x, *eager, place))
            assert_close(ours, eager)
    assert engine_calls(report) == 5
    assert not [v for program in openvino_programs for v in program.values() if v.op == "scatter"]
    with pytest.raises(IndexError):
        fast(x, *ours, torch.tensor([9]))
    assert_close(ours, eager)


def _rows_from_the_other(a, b, place):
    kept = a[:1]
    b.index_copy_(0, place, kept)
    a.index_copy_(0, place - 1, b[2:] * 3)
    return a @ b.T


def _place_moves_on(a, b, place):
    a.index_copy_(0, place, b[:1].exp())
    place.add_(1)
    return a @ b.T


def _cache_is_returned(a, b, place):
    return a.index_copy_(0, place, b[:1]), a[1], b @ b.T


def _rows_are_an_input(a, b, place):
    a.index_copy_(0, place, b[:1])
    return b @ b.T


@pytest.mark.parametrize(
    "function", [_rows_from_the_other, _place_moves_on, _cache_is_returned, _rows_are_an_input]
)
def test_rows_are_written_as_in_eager(function):
    eager = [torch.randn(3, 4), torch.randn(3, 4), torch.tensor([1])]
    ours = copy.deepcopy(eager)
    assert_close(compiled(function)(*ours), function(*eager))
    assert_close(ours, eager)


def _rotated(x, sines, order):
    low, high = x.chunk(2, -1)
    parts = {"usual": (-high, low), "other sign": (high, -low), "unswapped": (-low, high)}[order]
    return x + torch.cat(parts, -1) * sines


@pytest.mark.parametrize("order", ["usual", "other sign", "unswapped"])
def test_a_rotary_embedding_of_one_position_is_eagers(order, openvino_programs):
    fast = compiled(_rotated)
    with fxsplit.record() as report:
        for batch in (1, 2, 3):
            args = token(batch), torch.randn(batch, 1, 1, 16), order
            assert_close(fast(*args), _rotated(*args))
    takes = {any(v.op == "take" for v in program.values()) for program in openvino_programs}
    assert engine_calls(report) == 3 and takes == {order == "usual"}


@pytest.mark.parametrize("heads", [1, 2, 3])
def test_a_step_is_eagers_however_many_heads_share_a_key(heads):
    def program(q, k, keys, values):
        keys, values = torch.cat([keys, k], 2), torch.cat([values, -k], 2)
        y = functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
        return y, keys, values

    fast, caches = compiled(program), [each[..., :12] for each in cache()]
    with fxsplit.record() as report:
        for _ in range(4):
            args = torch.randn(3, 2 * heads, 1, 12), torch.randn(3, 2, 1, 12), *caches
            want = program(*args)
            assert_close(got := fast(*args), want)
            caches = got[1:]
    assert engine_calls(report) == 4
