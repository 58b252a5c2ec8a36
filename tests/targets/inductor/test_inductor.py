"""What is particular to Inductor. The conformance suite runs the index guard through it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import fxsplit_backend as fxsplit
from fxsplit_backend.targets.inductor.bounds import guard_indices
from tests.spies import pieces

LOOKUPS = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "subscript": lambda x, i: x[i],
    "second subscript": lambda x, i: x[:, i],
    "subscript after a mask": lambda x, i: x[None].index_put(
        (torch.ones(1, 4, dtype=torch.bool), i[:1]), x[0, 0]
    ),
    "take": lambda x, i: x[0].take(i),
    "gather": lambda x, i: x.gather(-1, i[None]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "amax"),
    "nll_loss": lambda x, i: functional.nll_loss(x[:2], i, ignore_index=7),
    "nll_loss2d": lambda x, i: functional.nll_loss(x[None, :, :2, None], i[None, :, None]),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_the_guard_flags_exactly_the_indices_for_which_eager_raises(lookup):
    x = torch.randn(4, 3)
    module = make_fx(lambda x, i: (lookup(x, i),))(x, torch.tensor([0, 1]))
    assert guard_indices(module)
    for value in range(-6, 9):
        index = torch.tensor([value, 0])
        result, flagged = module(x, index)
        if flagged:
            with pytest.raises((IndexError, RuntimeError)):
                lookup(x, index)
        else:
            torch.testing.assert_close(result, lookup(x, index))


def test_an_index_that_has_no_guard_stays_on_the_host():
    args = torch.randn(1, 1, 2, 2), torch.arange(4).view(1, 1, 2, 2)
    report = fxsplit.preview(
        lambda x, i: functional.max_unpool2d(x, i, 2), args, options={"targets": "inductor"}
    )
    assert [piece["target"] for piece in pieces(report)] == [None]


@pytest.mark.slow
def test_code_from_inductors_cache_serves_only_the_sizes_that_it_assumed():
    def halves(x):
        return functional.glu(x, 1)  # Inductor fixes the size that it halves.

    for _ in range(2):
        torch.compiler.reset()
        options = {"targets": "inductor", "on_error": "raise"}
        fast = torch.compile(halves, backend="fxsplit", dynamic=True, options=options)
        with fxsplit.record() as report:
            for x in (torch.randn(3, 4), torch.randn(5, 8)):
                torch.testing.assert_close(fast(x), halves(x))
        assert [piece["calls"]["engine"] for piece in pieces(report)] == [2]
