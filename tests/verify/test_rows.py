"""Checks of a few rows of a batch."""

import gc
import math
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from fxsplit_backend.verify.check import differs
from fxsplit_backend.verify.rows import some_rows
from fxsplit_backend.verify.schedule import DOUBT, MAGNITUDE, ROUTINE, SHAPE, SPECIAL, VALUES
from tests.verify.graphs import traced

pytestmark = pytest.mark.usefixtures("no_grad")


def is_cut(example, why=SHAPE):
    """If it is, the host's results for those rows are that part of its results for all."""
    fewer, part = some_rows(example, example.on_host(), why)
    if fewer is not example:
        assert_close(list(fewer.on_host()), list(part), equal_nan=True)
    return fewer is not example


def numbers(x, axis=0):
    return torch.arange(x.shape[axis])


def heads(x):
    merged = x.unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)
    return (merged @ merged.mT).softmax(-1) @ merged


def length_first(x):
    flat = x.transpose(0, 1).reshape(-1, x.shape[2]).tanh()
    return flat, flat.view(x.shape[1], -1, 2).transpose(0, 1).cumsum(1)


BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default
INDEPENDENT = {
    "tokens merged": lambda x: x.flatten(0, 1) @ torch.ones(x.shape[2], 3),
    "heads merged": heads,
    "length first": length_first,
    "a result without rows": lambda x: (x.sum(1), numbers(x, 1) * 2),
    "a size as a result": lambda x: (x + 1, x.shape[0] * 3),
    "a mask by row numbers": lambda x: x[numbers(x)[:, None], numbers(x, 1)[None]],
    "a token of each row": lambda x: x[numbers(x), x[..., 0].argmax(1)],
    "a class token": lambda x: torch.cat([torch.ones(1, 1, 6).expand(x.shape[0], 1, 6), x], 1),
    "an empty cache": lambda x: torch.cat([torch.empty(0), x], 1),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3),
    "running statistics": lambda x: BATCH_NORM(
        x, None, None, torch.zeros(5), torch.ones(5), 0.1, 1e-5
    )[0],
    "a convolution": lambda x: F.max_pool1d(F.conv1d(x, torch.ones(2, 5, 3)), 2),
}

DEPENDENT = {
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "softmax": lambda x: x.softmax(0),
    "softmax of merged rows": lambda x: x.flatten(0, 1).softmax(0),
    "sum": lambda x: x - x.sum(0),
    "sum of all": lambda x: x / x.sum(),
    "sort": lambda x: x.sort(-3).values,
    "cumsum": lambda x: x.cumsum(0),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "roll of all": lambda x: x.roll(1),
    "slice": lambda x: x[1:] + 1,
    "first row": lambda x: x - x[0],
    "doubled": lambda x: torch.cat([x, x]),
    "repeated": lambda x: x.repeat(2, 1, 1),
    "shifted by padding": lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "product": lambda x: x[:, 0].T @ x[:, 1],
    "pairs": lambda x: x[:, 0] @ x[:, 1].T,
    "triangle": lambda x: x[:, 0].tril(),
    "norm": lambda x: F.layer_norm(x, x.shape),
    "row numbers": lambda x: x + numbers(x)[:, None, None],
    "row numbers as a result": lambda x: (x + 1, numbers(x)),
    "row numbers reversed": lambda x: x[numbers(x).flip(0)],
    "row numbers on another axis": lambda x: F.pad(x, (0, 0, 0, 40))[numbers(x), numbers(x)],
    "a table by row": lambda x: x + torch.arange(99.0)[: x.shape[0], None, None],
    "the size as a value": lambda x: x / x.shape[0],
    "the size as a filling": lambda x: torch.full_like(x, x.shape[0]),
    "another row by index": lambda x: x[x[:, 0, 0].gt(0).long()],
    "another row by gather": lambda x: x.gather(0, x.gt(0).long()),
    "one row scattered": lambda x: x.scatter(1, torch.zeros(1, 1, 1, dtype=torch.long), 9.0),
    "reshaped across": lambda x: x.reshape(x.shape[1], x.shape[0], -1),
    "two orders": lambda x: x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1),
    "attention over rows": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3),
    "random": lambda x: x + torch.rand_like(x),
    "no rule": lambda x: torch.fft.fft(x).real,
}


def by_batch(function, rows=34):
    """Only the first axis is symbolic."""

    def fixed(x):
        assert x.shape[1:] == (5, 6)
        return function(x)

    return traced(fixed, torch.randn(rows, 5, 6))


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_cut(name):
    assert is_cut(by_batch(INDEPENDENT[name]))


@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_may_depend_on_each_other_are_not(name):
    assert not is_cut(by_batch(DEPENDENT[name]))


STEPS = [
    lambda x, a, b: x.transpose(a, b),
    lambda x, a, b: x.transpose(a, b).contiguous(),
    lambda x, a, b: x.flatten(min(a, b), max(a, b)),
    lambda x, a, b: x.unflatten(a, (2, -1)),
    lambda x, a, b: x.unflatten(a, (-1, 3)),
    lambda x, a, b: x.reshape(x.transpose(a, b).shape),
    lambda x, a, b: x.unsqueeze(a).expand(*x.shape[:a], 2, *x.shape[a:]),
    lambda x, a, b: x + x.transpose(a, b).reshape(x.shape),
    lambda x, a, b: x.softmax(a - x.dim()),
    lambda x, a, b: x - x.mean(a, keepdim=True),
    lambda x, a, b: x.amax(a),
    lambda x, a, b: x.cumsum(a),
    lambda x, a, b: x.flip(a),
    lambda x, a, b: x.roll(1, a),
    lambda x, a, b: x.gather(a, x.argsort(a)),
    lambda x, a, b: x.select(a, -1),
    lambda x, a, b: x.narrow(a, 0, x.shape[a] - b % 2),
    lambda x, a, b: x.index_select(a, torch.tensor([1, 0])),
    lambda x, a, b: x[(slice(None),) * a + (numbers(x, a),)],
    lambda x, a, b: x * numbers(x, -1),
    lambda x, a, b: x * x.shape[a],
    lambda x, a, b: x + x.new_ones(x.shape[a:]),
    lambda x, a, b: torch.cat([x, x.sin()], a),
    lambda x, a, b: torch.stack([x, x.sin()], a),
    lambda x, a, b: x.repeat([1 + (i == a) for i in range(x.dim())]),
    lambda x, a, b: x @ x.mT,
    lambda x, a, b: x.mT @ x,
    lambda x, a, b: torch.ones(2, x.shape[-2], dtype=x.dtype).tril() @ x,
    lambda x, a, b: F.layer_norm(x, x.shape[a:]),
    lambda x, a, b: F.pad(x, (0, 0) * a + (1, -1)),
    lambda x, a, b: x.triu(),
]


def program(seed):
    """Three steps on random axes. Those that do not suit the shape are passed over."""
    choose, steps, x = random.Random(seed), [], torch.empty(12, 4, 6)
    while len(steps) < 3:
        step = choose.choice(STEPS), choose.randrange(x.dim()), choose.randrange(x.dim())
        try:
            result = step[0](x, *step[1:])
        except (RuntimeError, IndexError):
            continue
        if result.dim() and result.numel() < 10_000:
            x = result
            steps.append(step)

    def run(x):
        assert x.shape[2] == 6 and (seed % 2 or x.shape[1] == 4)
        for step, a, b in steps:
            x = step(x, a, b)
        return x

    return run


@pytest.mark.parametrize("count", [20, pytest.param(1500, marks=pytest.mark.slow)])
def test_whenever_rows_are_cut_the_host_agrees_with_itself(count):
    calls = (traced(program(seed), torch.randn(12, 4, 6).double()) for seed in range(count))
    assert count / 4 < sum(map(is_cut, calls)) < count


@pytest.mark.parametrize("rows", [4, 7, 16, 33, 100])
def test_every_row_comes_round_and_no_random_number_is_drawn(rows):
    example, seen = traced(torch.neg, torch.arange(rows * 1.0)), []
    states = torch.get_rng_state().tolist(), random.getstate()
    for _ in range(32):
        fewer, _ = some_rows(example, example.on_host(), ROUTINE)
        seen.append(fewer.args[0].tolist())
    assert rows - 1 in seen[0]
    assert all(2 <= len(taken) <= max(3, math.ceil(rows / 16)) for taken in seen)
    assert set().union(*seen) == set(range(rows))
    assert states == (torch.get_rng_state().tolist(), random.getstate())


@pytest.mark.parametrize("first_wrong", [1, 17, 33])
def test_a_fault_in_the_later_rows_shows_in_the_first_check(first_wrong):
    example = by_batch(torch.tanh)
    (result,) = example.on_host()
    result[first_wrong:] += 0.01
    fewer, part = some_rows(example, [result], SHAPE)
    assert len(fewer.args[0]) == 3
    assert "differs" in differs(fewer, part, None)


@pytest.mark.parametrize("why", [SPECIAL, MAGNITUDE, DOUBT])
def test_some_reasons_need_every_row(why):
    assert not is_cut(by_batch(torch.tanh), why)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: [y.index_fill(0, torch.tensor(2), math.nan)],
        lambda y: [torch.cat([y, y])],
        lambda y: [y[:-1]],
        lambda y: [y.sum()],
        lambda y: [None],
        lambda y: [y, y],
    ],
)
def test_results_that_are_not_finite_or_not_whole_are_checked_whole(spoil):
    example = by_batch(torch.tanh)
    assert some_rows(example, spoil(*example.on_host()), SHAPE)[0] is example


def test_an_input_that_varies_in_one_row_is_checked_in_that_row():
    mask = torch.ones(32, 5)
    mask[4, 3:] = 0
    example = traced(torch.mul, torch.randn(32, 5), mask)
    assert not some_rows(example, example.on_host(), VALUES)[0].args[1].all()


def test_inputs_keep_the_order_of_their_axes():
    def viewed(images, wide):
        return images.permute(0, 2, 3, 1).view(-1, 3) + 1, wide.view(wide.shape[0], -1) + 1

    images = torch.randn(34, 3, 4, 5).to(memory_format=torch.channels_last)
    assert is_cut(traced(viewed, images, torch.randn(34, 1, 1).expand(34, 6, 7)))


def test_a_size_among_the_arguments_is_cut_too():
    assert is_cut(traced(lambda x, n: x.view(n * 5, -1).relu(), torch.randn(34, 5, 6), 34))


def test_torchs_own_attention_layer_is_proved():
    layer = nn.MultiheadAttention(6, 2).eval()
    weights = layer.state_dict()

    def attend(x, *values):
        given = dict(zip(weights, values, strict=True))
        return torch.func.functional_call(layer, given, (x.transpose(0, 1),) * 3)

    assert is_cut(traced(attend, torch.randn(34, 5, 6), *weights.values()))


def test_a_graph_is_studied_once_and_is_not_kept_alive(monkeypatch):
    example = by_batch(heads)

    def check():
        return differs(*some_rows(example, results, SHAPE), None)

    results = example.on_host()
    assert check() is None
    monkeypatch.setattr("fxsplit_backend._torch.host._order_of_axes", None)
    monkeypatch.setattr("fxsplit_backend.verify.rows.independent_batch", None)
    assert check() is None
    module, example = weakref.ref(example.module), None
    gc.collect()
    assert module() is None
