"""A fixed slice of the hunt, and proof that the hunt can find something."""

import os
import signal
import time

import pytest
import torch

from tests.hunt.builder import Builder, Invalid
from tests.hunt.children import hunt
from tests.hunt.families import FAMILIES, program_for, seeds_of
from tests.hunt.oracle import difference
from tests.hunt.program import Call, Program


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] * (f == "kernels")) for f in FAMILIES]
)
@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_a_slice_of_the_hunt_finds_nothing(target, family):
    ran = list(hunt(target, program_for, seeds_of(family, 0, 20)))
    assert [f"seed {seed}: {o.finding}\n{text}" for seed, text, o in ran if o.finding] == []
    assert sum(o.on_engine for *_, o in ran) >= 0.9 * sum(o.nodes for *_, o in ran) > 0
    assert family != "padding" or sum(o.is_packed for *_, o in ran) >= 5


def test_a_seed_always_gives_the_same_program():
    assert [str(program_for(n)) for n in range(6)] == [str(program_for(n)) for n in range(6)]


def test_no_program_has_eager_read_past_a_tensor():
    builder = Builder(0)
    builder.start([1, 2, 4, 8], ["normal"])
    builder.add("x = F.scaled_dot_product_attention(x[:, :, 1:], x, x)")
    with pytest.raises(Invalid):
        builder.add("x = F.scaled_dot_product_attention(x, x[:, :, 1:], x)")


def program_of(formula, x):
    return Program(f"def program(s, x):\n    return {formula},", (Call("flat", (x,)),))


@pytest.mark.parametrize(
    ("formula", "x", "wrong"),
    [
        ("(1 - x + 1e-8).log()", torch.ones(2), lambda x: (1 + 1e-8 - x).log()),
        ("x.sigmoid()", torch.tensor([3.0, -17]), lambda x: 1 - (-x).sigmoid()),
        ("x.erf()", torch.tensor([1, 1e-6]), lambda x: (x.erf() + 1) - 1),
        ("x.mean(0, True)", torch.full([9999], 0.1), lambda x: x[:1] * 1.0001),
    ],
)
def test_the_oracle_passes_float64_and_not_a_small_fault(formula, x, wrong):
    program = program_of(formula, x)
    assert difference(program, program.calls[0], [program.run([x.double()])[0].float()]) is None
    assert "elements are wrong" in difference(program, program.calls[0], [wrong(x)])


class Fatal(Program):
    def run(self, inputs, weights=None):
        if self.title == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(100)


def crash_then_right_then_hang(seed):
    plain = program_of("x + 1", torch.ones(3))
    return plain if seed == 1 else Fatal(plain.source, plain.calls, title=["crash", "", ""][seed])


def test_a_crash_is_a_finding_and_the_hunt_goes_on():
    findings = [o.finding for *_, o in hunt("openvino", crash_then_right_then_hang, [0, 1])]
    assert findings == ["the process crashed with SIGSEGV", None]


def test_a_hang_is_a_finding():
    [(*_, outcome)] = hunt("openvino", crash_then_right_then_hang, [2], seconds=1)
    assert outcome.finding == "the process hung for 1 s"
