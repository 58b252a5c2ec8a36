"""The parts of the cudagraphs target that are the same on any device: buffers and their reuse."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import marks
from fxsplit_backend.targets.cudagraphs.captures import MAX_WEIGHT_SETS, Captures
from fxsplit_backend.targets.cudagraphs.staging import Staging, owned
from tests.weights.marks import needs_marks


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), max_size=4), st.integers(0, 3))
def test_a_buffer_takes_the_values_and_strides_of_any_view(dimensions, offset):
    shape, stride = [size for size, _ in dimensions], [step for _, step in dimensions]
    first, second = (torch.randn(64).as_strided(shape, stride, offset) for _ in range(2))
    staging = Staging([first], ())
    (buffer,) = staging.staged([first])
    staging.load([second])
    assert torch.equal(buffer, second)
    assert buffer.stride() == second.stride()
    assert buffer.untyped_storage() is not first.untyped_storage()


def test_weights_and_numbers_are_passed_as_they_are():
    x, weight = torch.randn(3), torch.randn(3)
    staged = Staging([x, weight, 7], {1}).staged([x, weight, 7])
    assert staged[0] is not x
    assert staged[1] is weight
    assert staged[2] == 7


def test_buffers_made_in_inference_mode_can_be_loaded_outside_it():
    with torch.inference_mode():
        staging = Staging([torch.zeros(3)], ())
    staging.load([torch.ones(3)])
    assert staging.staged([None])[0].tolist() == [1, 1, 1]


def test_the_caller_owns_each_result():
    results = (torch.ones(2, 3).T, torch.ones(2, dtype=torch.bool), 5)
    mine = owned(results)
    results[0].zero_(), results[1].zero_()
    assert mine[0].all() and mine[1].all() and mine[2] == 5
    assert mine[0].stride() == results[0].stride()


class Log:
    """Each capture answers with its own number, and notes what it reads in place."""

    def __init__(self):
        self.in_place, self.alive = [], weakref.WeakSet()

    def __call__(self, args, in_place):
        self.in_place.append(set(in_place))
        number = len(self.in_place)

        def run(args):
            return number

        self.alive.add(run)
        return run


def test_a_capture_serves_one_shape_layout_and_set_of_numbers():
    captures, x = Captures(Log(), 2, [], 8), torch.zeros(2, 2)
    calls = [(x, 0.0), (x + 1, 0.0), (x.T, 0.0), (x[:1], 0.0), (x, -0.0), (x, 0.0)]
    assert list(map(captures, calls)) == [1, 1, 2, 3, 4, 1]


def test_shapes_past_the_limit_are_declined_and_the_others_still_served():
    captures = Captures(Log(), 1, [], 2)
    assert [captures([torch.zeros(n)]) for n in (1, 2)] == [1, 2]
    with pytest.raises(fxsplit.Declined, match="max_shapes"):
        captures([torch.zeros(3)])
    assert captures([torch.zeros(1)]) == 1


def test_a_weight_that_moves_gets_a_new_capture_and_its_old_one_is_freed():
    log, x = Log(), torch.zeros(2)
    captures, mine, other = Captures(log, 2, [1], 1), torch.ones(2), torch.ones(2)
    assert [captures([x, w]) for w in (mine, other, mine.mul_(2))] == [1, 2, 1]
    mine.data = mine.data.clone()
    assert [captures([x, w]) for w in (mine, other)] == [3, 2]
    gc.collect()
    assert len(log.alive) == 2


def test_weights_that_keep_moving_are_copied_in_with_one_warning():
    log, weights = Log(), [torch.ones(2) for _ in range(MAX_WEIGHT_SETS + 5)]
    captures = Captures(log, 1, [0], 1)
    with pytest.warns(fxsplit.FxsplitWarning, match="copies them in") as warned:
        for weight in weights:
            captures([weight])
    assert log.in_place == [{0}] * MAX_WEIGHT_SETS + [set()]
    assert len(warned) == 1


def test_a_capture_that_failed_is_not_tried_again():
    def capture(args, in_place):
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    captures = Captures(capture, 1, [], 4)
    with pytest.raises(RuntimeError, match="more"):
        captures([torch.zeros(1)])
    with pytest.raises(fxsplit.Declined, match=r"capture failed: .* is capturing$"):
        captures([torch.zeros(1)])


@needs_marks
def test_looking_for_a_capture_takes_no_mark_off_a_weight():
    weight = torch.ones(2)
    mark = marks.mark_of(weight.untyped_storage())
    mark.put_on()
    assert Captures(Log(), 1, [0], 1)([weight]) == 1
    assert mark.is_on()


def test_weights_that_are_parts_of_one_storage_have_a_capture_each():
    captures = Captures(Log(), 1, [0], 1)
    assert [captures([weight]) for weight in torch.ones(2, 3)] == [1, 2]
