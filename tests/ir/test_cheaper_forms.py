"""Forms that spare an engine work still give eager's results, or leave the call to the host."""

from math import inf, nan

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  Defines the grouped product of float32.
from torch import nn
from torch.nn import functional

from fxsplit_backend import FxsplitWarning

slow = pytest.mark.slow


@pytest.mark.parametrize("groups", [2, pytest.param(1, marks=slow), pytest.param(6, marks=slow)])
def test_a_group_norm_of_images_is_right_on_hard_values(on_engine, groups):
    norm = nn.GroupNorm(groups, 6).requires_grad_(False)
    norm.weight.normal_(), norm.bias.normal_()
    program, noise = on_engine(norm), torch.randn(2, 6, 40, 50)
    flat, apart = torch.full_like(noise, 255.1), noise + torch.arange(6).view(6, 1, 1) * 1e4
    broken = [noise.clone().index_put_([torch.tensor(1)] * 4, torch.tensor(v)) for v in (nan, inf)]
    for x in (noise, flat, noise + 3e4, apart, noise * 1e-4, noise * 1e12, *broken):
        exact = functional.group_norm(x.double(), groups, norm.weight.double(), norm.bias.double())
        got = program.result(x)
        torch.testing.assert_close(got, exact.float(), atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("slope", [0.2, *(pytest.param(s, marks=slow) for s in (0.0, -0.5, 3.0))])
def test_leaky_relu_keeps_what_is_not_finite(on_engine, slope):
    layers = nn.Conv1d(1, 8, 1), nn.Linear(7, 7, bias=False), nn.Identity()
    program = on_engine(lambda x: [functional.leaky_relu(f(x), slope) for f in layers])
    x = torch.randn(4, 1, 7)
    x[:3, 0, 2] = torch.tensor([nan, inf, -inf])
    program.serves(x)


def test_the_columns_of_one_tensor_are_each_held_to_their_own_table(on_engine):
    tables = {0: torch.randn(3, 2), 1: torch.randn(9, 2), -1: torch.randn(5, 2)}
    second = torch.randn(4, 2)

    def looked_up(x):
        found = [functional.embedding(x[:, column], table) for column, table in tables.items()]
        return torch.cat([*found, functional.embedding(x[:, 3], second), x[:, 2:3]], 1)

    program, most = on_engine(looked_up), torch.tensor([[2, 8, 1000, 3], [0, 0, -1000, 0]])
    program.serves(most)
    for column, bad in [(0, 3), (0, -1), (1, 9), (1, -1), (3, 4), (3, -1), (1, 1 << 32)]:
        x = most.clone()
        x[1, column] = bad
        with pytest.raises(IndexError):
            program.result(x)
        program.serves(most)


def test_results_share_memory_with_nothing(on_engine):
    def results(x, n):
        same = (x * 2, x * 2, (x * 2).view(-1).clone(), x.clone(), x.view(-1).clone(), x > 0, n + 0)
        return *same, torch.ones(3), torch.ones(3) * 1, x.tanh().int(), x.new_tensor(len(x)) * 2

    program, args = on_engine(results), (torch.randn(2, 3), torch.arange(3))
    tensors = [*program.result(*args), *program.result(*args)]
    assert len({t.data_ptr() for t in (*tensors, *args)}) == len(tensors) + len(args)
    for tensor in tensors:
        tensor.zero_()
    program.serves(*args)


@pytest.mark.parametrize("descending", [False, pytest.param(True, marks=slow)])
def test_a_list_of_integers_of_any_length_is_sorted_stably(on_engine, descending):
    def sort_and_undo(keys):
        values, order = keys.sort(stable=True, descending=descending)
        back = torch.empty_like(keys).index_copy(0, order, values * 2)
        return (
            values,
            order,
            back,
            *order.sort(stable=True),
            order.argsort(stable=True, descending=True),
        )

    program = on_engine(sort_and_undo, dynamic=True)
    for length, most in [(40, 3), (2, 2), (3000, 50), (33, 400_000)]:
        program.serves(torch.randint(-most, most, [length]))
    with pytest.warns(FxsplitWarning, match="an integer reaches"):
        for sign in (1, -1):
            program.equals_eager(sign * torch.randint(2**23, 2**24 - 1, [600]) // 2)
            assert not program.engine_calls


def test_a_long_sort_is_inverted_on_the_engine(on_engine):
    program = on_engine(lambda keys: keys.argsort(stable=True).argsort(stable=True))
    program.serves(torch.randint(8, [50_000]))


def test_a_grouped_product_takes_empty_groups_and_leaves_odd_ones_to_the_host(on_engine):
    weights = nn.Parameter(torch.randn(3, 5, 4))
    product = torch.ops.transformers.grouped_mm_fallback
    program = on_engine(lambda x, ends: product(x, weights.mT, ends), dynamic=True)
    for ends in ([2, 4, 7], [0, 0, 6], [9, 9, 9], [1, 1, 2]):
        program.serves(torch.randn(ends[-1], 4), torch.tensor(ends).int(), atol=1e-5)
    with pytest.warns(FxsplitWarning, match="do not cover the rows"):
        for ends in ([2, 4, 5], [4, 2, 7], [2, 4, 9], [-1, 4, 7]):
            program.equals_eager(torch.randn(7, 4), torch.tensor(ends).int(), atol=1e-5)
            assert not program.engine_calls


@slow
def test_histc_counts_whole_numbers_and_leaves_fractions_to_the_host(on_engine):
    program = on_engine(lambda x: x.histc(512, 0, 511))
    program.serves(x := torch.randint(-9, 520, [40, 50]).float())
    with pytest.warns(FxsplitWarning, match="histc meets a fraction"):
        program.equals_eager(x + 0.5)
