"""The calls that a warm-up makes up."""

import pytest
import torch
from torch.nn import functional as F

from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.kv_cache.nodes import mark_caches
from fxsplit_backend.targets.build import Example
from fxsplit_backend.verify.ahead import calls_of_other_shapes
from fxsplit_backend.verify.envelope import Envelope
from fxsplit_backend.verify.schedule import FLAT, MADE_UP, SHAPE, SPECIAL, VALUES, CheckSchedule
from tests.verify.graphs import traced

pytestmark = pytest.mark.usefixtures("no_grad")


def made_up(example):
    """The calls' arguments, and the schedule after the real call and all of them have passed."""
    schedule, calls = CheckSchedule(example.module, routine=True), []
    schedule.passed(None, example.args, example.on_host(), 0)
    for call in calls_of_other_shapes(example, schedule):
        schedule.passed(MADE_UP, call.args, call.on_host(), 0)
        calls.append(call.args)
    return calls, schedule


def test_a_few_calls_leave_no_likely_shape_to_be_checked():
    example = traced(torch.tanh, torch.randn(3, 9))
    calls, schedule = made_up(example)
    assert len(calls) <= 14
    assert [x.numel() for (x,) in calls] == sorted(x.numel() for (x,) in calls)
    assert not any(schedule.unseen((b, n)) for b in range(2, 100) for n in range(2, 1000, 7))
    assert not list(calls_of_other_shapes(example, schedule))


def test_made_up_calls_stand_in_only_for_varied_values_of_their_scale():
    _, schedule = made_up(traced(torch.tanh, torch.randn(3, 9)))
    assert schedule.before([torch.randn(3, 9)]) is None
    assert schedule.before([torch.randn(3, 9) * 50]) == VALUES
    assert schedule.before([torch.randn(3, 9) / 50]) == VALUES
    assert schedule.before([torch.ones(3, 9)]) == FLAT
    _, schedule = made_up(traced(torch.tanh, torch.ones(3, 9)))
    assert schedule.before([torch.randn(3, 9)]) == VALUES


def test_made_up_calls_do_not_stand_in_for_a_quantized_engines_new_values():
    x, y = torch.rand(2, 3, 9)
    module = traced(torch.tanh, x.clone()).module
    schedule = CheckSchedule(module, routine=True)
    schedule.envelope = Envelope(module)
    schedule.passed(MADE_UP, [x], [x], 0)
    assert schedule.before([y]) == VALUES


def test_made_up_calls_make_no_nan_trusted():
    def root(x):
        return (2.5 - torch.ones_like(x).sum(0)).sqrt() * x

    calls, schedule = made_up(traced(root, torch.randn(2, 9)))
    assert sum(len(x) > 2 for (x,) in calls) > 3
    assert schedule.after(None, [torch.full((2, 9), torch.nan)], 0) == SPECIAL


def test_a_call_far_larger_than_all_made_up_ones_is_still_checked():
    _, schedule = made_up(traced(torch.tanh, torch.randn(3, 9)))
    large = [torch.randn(100, 1000)]
    assert schedule.before(large) == SHAPE
    schedule.passed(SHAPE, large, large, 0)
    assert schedule.before([torch.randn(101, 1001)]) is None


def test_repeated_rows_differ():
    calls, _ = made_up(traced(torch.tanh, torch.randn(2, 9)))
    x = next(x for (x,) in calls if x.shape[0] > 2 and x.shape[1] > 2)
    assert not torch.equal(x[0], x[2])


def test_a_guard_is_kept():
    def in_fours(x):
        assert x.shape[1] % 4 == 0 and x.shape[1] < 100
        return x.tanh()

    lengths = {x.shape[1] for (x,) in made_up(traced(in_fours, torch.randn(3, 8)))[0]}
    assert {4, 16, 32, 64} <= lengths <= {4, 8, 16, 32, 64}


def test_a_length_past_a_table_of_positions_is_skipped():
    def placed(x):
        return x + F.embedding(torch.arange(x.shape[1]), torch.ones(40, 1))[:, 0]

    calls, schedule = made_up(traced(placed, torch.randn(3, 9)))
    assert max(x.shape[1] for (x,) in calls) in (32, 33)
    assert not schedule.unseen((64, 32))


def test_a_length_that_raises_between_two_that_do_not_is_skipped():
    def looked_up(x):
        return x + torch.ones(1)[(torch.ones_like(x[0]).sum() == 64).long()[None]]

    lengths = [x.shape[1] for (x,) in made_up(traced(looked_up, torch.randn(3, 300)))[0]]
    assert 64 not in lengths and 65 in lengths


def test_no_call_is_made_up_for_a_graph_that_draws_random_numbers():
    assert made_up(traced(lambda x: x + torch.rand_like(x), torch.randn(3, 9)))[0] == []


def test_a_steps_mask_follows_its_cache():
    def step(cache, new, mask):
        assert new.shape[1:] == (2, 1, 4) and cache.shape[1::2] == (2, 4)
        keys = torch.cat([cache, new], 2)
        return keys, keys.sum((1, 3)) * mask[:, torch.arange(keys.shape[2])]

    example = traced(step, torch.randn(3, 2, 9, 4), torch.randn(3, 2, 1, 4), torch.ones(3, 10))
    assert mark_caches(example.module.graph)
    calls, _ = made_up(example)
    assert all(mask.shape == (len(cache), cache.shape[2] + 1) for cache, _, mask in calls)
    assert max(cache.shape[2] for cache, _, _ in calls) >= 256


def test_images_stay_near_their_size_and_keep_their_layout():
    def convolved(x):
        return F.conv2d(x, torch.ones(2, 3, 1, 1))

    images = torch.randn(2, 3, 40, 50).to(memory_format=torch.channels_last)
    calls, _ = made_up(traced(convolved, images))
    assert all(20 <= x.shape[2] <= 80 and 25 <= x.shape[3] <= 100 for (x,) in calls)
    assert {x.shape[2] > x.shape[3] for (x,) in calls} == {True, False}
    assert all(x.is_contiguous(memory_format=torch.channels_last) for (x,) in calls)


def test_costly_calls_are_not_made():
    def wide(x):
        assert x.shape[1] == 4
        return x.new_ones(x.shape[0], 8 << 20).sum(1) + x.sum(1)

    example = traced(wide, torch.randn(2, 4))
    schedule = CheckSchedule(example.module, routine=True)
    sizes = ChangingSizes(example.module.graph)
    batches = [sizes.of(call.args)[0] for call in calls_of_other_shapes(example, schedule)]
    assert 2 <= max(batches) < 8


def test_equal_batches_of_three_inputs_of_two_ranks_change_together():
    def apart(a, b, c):
        return a.tanh(), b.tanh(), c.tanh()

    shapes = (3, 4), (9, 5, 6), (10, 7, 8)  # Equal sizes would be traced as one symbol.
    graph = traced(apart, *map(torch.randn, shapes)).module
    example = Example(graph, [torch.randn(3, *shape[1:]) for shape in shapes], {})
    batches = [{len(x) for x in args} for args in made_up(example)[0]]
    assert all(len(batch) == 1 for batch in batches) and len(set().union(*batches)) > 1
