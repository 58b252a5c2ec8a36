"""Runs the scenarios: each one eagerly and compiled, under every cut."""

import pytest

from fxsplit_backend.testing.cuts import CUTS
from fxsplit_backend.testing.run import Scenario, Scenarios
from fxsplit_backend.testing.scenarios import (
    layers,
    layout,
    memory,
    opaque,
    randomness,
    sizes,
    training,
    values,
    weights,
)
from fxsplit_backend.testing.suite import Suite


def _each(scenarios: Scenarios) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("scenario", scenarios.values(), ids=list(scenarios))


class ProgramTests(Suite):
    def _check_cut(self, scenario: Scenario, cut: str) -> None:
        if not self.check(scenario, CUTS[cut]) and cut == "uncut":
            pytest.skip("equal to eager, but the target took no part of the program")

    def test_the_target_takes_part_in_a_network(self) -> None:
        assert self.check(layers.scenarios["convolutional_classifier"]), "it refused every node"

    @_each(layers.scenarios)
    def test_layers_equal_eager(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(memory.scenarios)
    def test_memory_is_shared_and_written_as_in_eager(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(layout.scenarios)
    def test_layouts_equal_eager(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(sizes.scenarios)
    def test_sizes_and_scalars_cross_cuts(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(randomness.scenarios)
    def test_randomness_follows_the_seed(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(weights.scenarios)
    def test_weights_are_never_stale(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(opaque.scenarios)
    def test_opaque_nodes_work(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(training.scenarios)
    def test_gradients_equal_eager(self, scenario: Scenario, cut: str) -> None:
        self._check_cut(scenario, cut)

    @_each(values.scenarios)
    def test_values_that_the_first_call_never_saw_equal_eager(self, scenario: Scenario) -> None:
        self.check(scenario)

    @_each(values.errors)
    def test_a_bad_input_raises_as_in_eager_and_the_engine_stays_on(
        self, scenario: Scenario
    ) -> None:
        if self.device != "cpu":
            pytest.skip(
                "on a GPU, eager's own error is an assertion that ends the process's use of it"
            )
        self.check(scenario)
