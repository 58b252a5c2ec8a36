"""A KV cache grows in place, and to its owner stays an ordinary tensor."""

import copy
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import memory, sharing
from fxsplit_backend.testing.suite import engine_calls
from tests.weights.marks import needs_marks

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


def _buffer(tensor):
    return memory.extent(tensor.untyped_storage())[0]


def checked(fast, x, caches, **settings):
    tolerance = 1e-5 if x.dtype is torch.float32 else 3e-2
    want = step(x, *caches, **settings)
    got = fast(x, *caches, **settings)
    assert_close(got, want, atol=tolerance, rtol=tolerance)
    return list(got[1:])


@needs_marks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["plain", "repeated heads", "a mask for each head", "a window"])
def test_a_cache_is_seldom_copied(form, dtype):
    fast, caches, moves = compiled(), cache(dtype=dtype), 0
    with fxsplit.record() as report:
        for _ in range(100):
            settings = {"window": 5} if form == "a window" else {"repeats": form != "plain"}
            if form == "a mask for each head":
                settings["mask"] = torch.rand(3, 4, 1, caches[0].shape[2] + 1) < 0.3
            before = _buffer(caches[0])
            caches = checked(fast, token(dtype=dtype), caches, **settings)
            moves += _buffer(caches[0]) != before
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


#: Each gives something through which the tensor can be written.
ALIASES = {
    "itself": lambda t: t,
    "shallow copy": copy.copy,
    "data": lambda t: t.data,
    "view": lambda t: t[1:, :, 1:3],
    "numpy": lambda t: t.numpy(),
    "dlpack": torch.from_dlpack,
    "dlpack of a view": lambda t: np.from_dlpack(t[1]),
    "slice of the storage": lambda t: torch.empty(0).set_(t.untyped_storage()[:256]),
}


@pytest.mark.parametrize("window", [None, 5])
def test_a_write_to_one_branch_of_a_cache_never_shows_in_another(window):
    fast = compiled()

    def play(function, alias, side, is_early, steps):
        torch.manual_seed(1)
        kept = function(token(), *function(token(), *cache(), window=window)[1:], window=window)[1:]
        written, branch = alias(kept[0]) if is_early else None, kept
        for _ in range(steps):
            branch = function(token(), *branch, window=window)[1:]
        written = written if is_early else alias((kept, branch)[side][0])
        written[...] = 3
        return [kept, branch, *(function(token(), *c, window=window) for c in (kept, branch))]

    with fxsplit.record() as report:
        for name, alias in ALIASES.items():
            if window and name == "slice of the storage":
                continue  # Which positions a storage begins with is not promised.
            for case in [(0, True, 1), (0, False, 1), (1, False, 1), (0, True, 2), (1, False, 2)]:
                got, want = (play(function, alias, *case) for function in (fast, step))
                assert_close(got, want, atol=1e-5, rtol=1e-5, msg=f"{name} {case}")
    assert engine_calls(report) > 150


@needs_marks
def test_a_cache_that_was_written_saved_or_is_kept_still_grows_in_place():
    fast = compiled()
    caches, kept = checked(fast, token(), checked(fast, token(), cache())), []
    start = _buffer(caches[0])
    for use in (
        lambda caches: caches[0].mul_(2),
        lambda caches: torch.save(caches, io.BytesIO()),
        lambda caches: caches[0].numpy().sum(),
        lambda caches: kept.append(caches[0][:, :, 1:]),
    ):
        use(caches)
        caches = checked(fast, token(), caches)
        assert _buffer(caches[0]) == start
    values = kept[0].clone()
    caches[0].zero_()
    assert kept[0].equal(values) and values.any()


def test_without_torchs_hook_a_kept_cache_is_on_its_own_too(monkeypatch):
    monkeypatch.setattr(sharing, "is_available", lambda: False)  # As up to torch 2.12.
    fast = compiled()
    kept = checked(fast, token(), checked(fast, token(), cache()))
    values = kept[0].clone()
    checked(fast, token(), kept)[0].zero_()
    assert kept[0].equal(values)


def test_threads_may_begin_to_write_a_branch_at_once():
    fast, barrier = compiled(), threading.Barrier(3)
    caches = checked(fast, token(), checked(fast, token(), cache(2000)))
    with ThreadPoolExecutor(3) as pool:
        for _ in range(30):
            kept = fast(token(), *caches)[1:]
            values, rows = kept[0].clone(), fast(token(), *kept)[1].unbind()
            list(pool.map(lambda row: (barrier.wait(), row.fill_(7)), rows))
            assert all((row == 7).all() for row in rows) and kept[0].equal(values)


def test_a_branch_may_be_written_by_eager_code_inside_a_compiled_function():
    fast, graphs = compiled(), []
    kept = checked(fast, token(), checked(fast, token(), cache()))
    values, branch = kept[0].clone(), checked(fast, token(), kept)

    def write(tensor):
        torch._dynamo.skip_frame()
        tensor.zero_()

    torch.compile(write, backend=lambda graph, inputs: graphs.append(graph) or graph)(branch[0])
    assert kept[0].equal(values) and not branch[0].any() and not graphs


def test_a_cache_may_be_resized_or_shared_and_frees_its_buffer():
    fast = compiled()
    kept = checked(fast, token(), checked(fast, token(), cache()))
    values, (keys, others) = copy.deepcopy(kept), checked(fast, token(), kept)
    keys.resize_(100_000).zero_()
    others.share_memory_().zero_()
    assert_close(kept, values, atol=0, rtol=0)
    storage = kept[0].untyped_storage()
    buffer = weakref.ref(getattr(storage, sharing.BUFFER, storage))
    del kept, keys, storage
    assert buffer() is None


@pytest.mark.parametrize("window", [None, 5])
def test_a_cache_is_an_inference_tensor_only_if_its_latest_step_was_in_that_mode(window):
    fast, caches = compiled(), cache()
    with fxsplit.record() as report:
        for mode in (True, True, False, False, True, False):
            with torch.inference_mode() if mode else torch.no_grad():
                caches = checked(fast, token(), caches, window=window)
                assert [each.is_inference() for each in caches] == [mode, mode]
                caches[0].mul_(0.5)
    assert engine_calls(report) == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_caches_of_unlike_heads_and_widths_grow_together(dtype):
    def program(rows, caches):
        caches = [torch.cat([old, 2 * row], 2) for old, row in zip(caches, rows, strict=True)]
        attend = functional.scaled_dot_product_attention
        return [attend(rows[i], caches[i], caches[i + 1]) for i in (0, 2)], caches

    def draw(length):
        rows = (2, 6), (2, 6), (3, 5), (3, 5)
        return [torch.randn(2, heads, length, width, dtype=dtype) for heads, width in rows]

    fast, caches = compiled(program), draw(4)
    with fxsplit.record() as report:
        for _ in range(4):
            want = program(rows := draw(1), caches)
            assert_close(got := fast(rows, caches), want, atol=1e-2, rtol=1e-2)
            caches = got[1]
    assert engine_calls(report) == 4 and not any(each.is_contiguous() for each in caches)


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


@pytest.mark.usefixtures("waiting")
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
