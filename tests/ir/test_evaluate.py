import pytest
import torch

from fxsplit_backend.ir import evaluate, schema
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.testing.sweep.idioms import IDIOMS

pytestmark = pytest.mark.usefixtures("no_grad")
#: Inputs are given, and the others arise only once a target adapts a program to its engine.
NOT_EVALUATED = {"input", "shared", "hidden", "empty"}


def test_every_operation_that_a_survey_can_meet_is_evaluated():
    final = {name for name, row in schema.SCHEMAS.items() if row.final}
    assert final - evaluate._OPERATIONS.keys() == NOT_EVALUATED


@pytest.mark.parametrize(
    "name", ["attention", "norms", "routing", "pooled upwards", "bilinear", "halves", "activations"]
)
def test_a_program_evaluates_to_what_its_region_gives(run, name):
    compared = []

    class Evaluating(OpenVINO):
        def lower(self, region):
            program, _ = self.program_for(region)
            got = evaluate.evaluate(program, region.example_inputs, lambda value, tensor: tensor)
            want = region.module(*region.example_inputs)
            compared.extend(zip(got, want, program.result_ports, strict=False))
            return super().lower(region)

    run(IDIOMS[name][0], torch.randn(3, 5, 7), targets=[Evaluating()], min_acc_module_size=1)
    assert compared
    for got, want, port in compared:
        torch.testing.assert_close(
            got.to(want.dtype), want.permute(port.order), rtol=1e-4, atol=1e-4
        )
