import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.target import Abilities, Target
from fxsplit_backend.targets import CudaGraphs, CuDNN, Eager, Inductor, OnnxRuntime, OpenVINO
from tests.spies import assert_equals_eager, compiled, perceptron, served


class Plain(Target):
    name = "plain"

    def refusal(self, node):
        return None

    def lower(self, region):
        self.addresses = {weight.data_ptr() for weight in region.module.buffers()}
        return region.module.forward


class Lending(Plain):
    abilities = Abilities(borrows_weights=True)


@pytest.mark.parametrize(("kind", "borrows"), [(Plain, False), (Lending, True)])
@torch.no_grad()
def test_a_target_gets_the_models_own_weights_only_if_its_record_says_so(kind, borrows):
    model, target = perceptron(), kind()
    own = {weight.data_ptr() for weight in model.parameters()}
    with fxsplit.record() as report:
        assert_equals_eager(compiled(model, target), model, torch.randn(2, 8))
    assert served(report) == (1, 0)
    assert len(target.addresses) == len(own)
    assert target.addresses & own == (own if borrows else set())


@pytest.mark.parametrize("built_in", [OpenVINO, OnnxRuntime, CuDNN])
def test_a_subclass_with_its_own_lower_neither_borrows_weights_nor_stores_engines(built_in):
    class Renamed(built_in):
        name = "renamed"

    class Lowering(built_in):
        def lower(self, region):
            return super().lower(region)

    assert Renamed().abilities.borrows_weights
    assert (Renamed().abilities.storage is None) == (built_in is CuDNN)
    assert not Lowering().abilities.borrows_weights
    assert Lowering().abilities.storage is None


def test_targets_that_take_the_compile_state_or_a_stream_do_not_build_in_the_background():
    kinds = OpenVINO, OnnxRuntime, Eager, Plain, Inductor, CudaGraphs, CuDNN
    waiting = [kind for kind in kinds if not kind().abilities.builds_in_background]
    assert waiting == [Inductor, CudaGraphs, CuDNN]
