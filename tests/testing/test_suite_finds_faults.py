"""Each target here has one fault that real engines have had, and the suite has to find it."""

import pytest
import torch

from fxsplit_backend import Declined
from fxsplit_backend.targets import Eager
from fxsplit_backend.testing import Conformance
from fxsplit_backend.testing.scenarios import layout, memory, randomness, values


class Faulty(Eager):
    def __init__(self, spoil):
        self.spoil = spoil

    def lower(self, region):
        return self.spoil(region.module.forward)


def reuses_its_outputs(run):
    kept = []

    def engine(*args):
        kept[:] = kept or run(*args)
        return [old.copy_(new) for old, new in zip(kept, run(*args), strict=True)]

    return engine


def merges_equal_outputs(run):
    def engine(*args):
        results = run(*args)
        return [next(first for first in results if first.equal(r)) for r in results]

    return engine


def on_inputs(change):
    return lambda run: lambda *args: run(*map(change, args))


def draws_twice(run):
    return lambda *args: (run(*args), run(*args))[1]


def declines_everything(run):
    def engine(*args):
        raise Declined("it would rather not")

    return engine


FAULTS = {
    "after the later calls": (
        reuses_its_outputs,
        memory.scenarios["large_result_survives_later_calls"],
    ),
    "in the memory of": (
        merges_equal_outputs,
        memory.scenarios["equal_results_have_memory_of_their_own"],
    ),
    "call 1 .* differs": (
        on_inputs(lambda x: x.as_strided(x.shape, (x.shape[1], 1))),
        layout.scenarios["sliced_input"],
    ),
    "result of call 1": (draws_twice, randomness.scenarios["dropout"]),
    "result of call 2": (on_inputs(torch.nan_to_num), values.scenarios["nan_relu"]),
    "call 2 .* differs": (
        on_inputs(lambda x: x.int().long()),
        values.scenarios["int64_times_three"],
    ),
    "in eager, Raised": (on_inputs(lambda x: x % 4), values.errors["embedding"]),
    "left an ordinary call": (declines_everything, memory.scenarios["result_is_fed_back"]),
}


def suite_for(target):
    suite = Conformance()
    suite.target = target
    return suite


@pytest.mark.filterwarnings("ignore:.*left a call to the host")
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_fails_its_scenario(message):
    spoil, scenario = FAULTS[message]
    with pytest.raises(AssertionError, match=message):
        suite_for(Faulty(spoil)).check(scenario)


def test_a_target_that_refuses_everything_does_not_pass():
    class Idle(Eager):
        def refusal(self, node):
            return "no"

    with pytest.raises(AssertionError, match="refused every node"):
        suite_for(Idle()).test_the_target_takes_part_in_a_network()
