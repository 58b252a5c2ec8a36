"""The verifier runs after every pass of every test. These show that it finds what is wrong."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxsplit_backend.ir import passes, shapes
from fxsplit_backend.ir.program import Port, Program
from fxsplit_backend.ir.schema import SCHEMAS
from fxsplit_backend.ir.value import BOOL, FLOAT, INT, Value, constant, within
from fxsplit_backend.ir.verifier import InvalidProgram, verify
from fxsplit_backend.targets import OnnxRuntime
from fxsplit_backend.targets.onnxruntime import emit as onnx_emit
from fxsplit_backend.targets.openvino import emit as openvino_emit


def argument(*shape, kind=FLOAT):
    return Value("input", (), kind, shape, position=0)


X, N = argument(2, 3), argument(2, 3, kind=INT)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (Value("frobnicate", [X], FLOAT, (2, 3)), "no such operation"),
        (Value("exp", [X], INT, (2, 3)), "cannot give INT"),
        (Value("exp", [X, X], FLOAT, (2, 3)), "cannot take 2 input"),
        (Value("add", [X, N], FLOAT, (2, 3)), "input 1 cannot be INT"),
        (Value("concat", [X, X, N], FLOAT, (6, 3), axis=0), "input 2 cannot be INT"),
        (Value("softmax", [X], FLOAT, (2, 3)), r"\['axis'\] are missing or unknown"),
        (Value("abs", [N], INT, (2, 3), precision="bf16"), "precision"),
        (Value("softmax", [X], FLOAT, (2, 3), axis=2), "no axis 2"),
        (Value("add", [X, argument(4)], FLOAT, (2, 3)), "do not broadcast"),
        (Value("matmul", [X, X], FLOAT, (2, 3)), "do not multiply"),
        (Value("permute", [X], FLOAT, (2, 3), order=(1, 0)), r"should have sizes \(3, 2\)"),
        (Value("isnan", [X], BOOL, (2,)), "should have sizes"),
        (within(N, 0, 1, "a reason"), "should have gone when the guards were placed"),
    ],
)
def test_a_wrong_value_is_named_with_the_pass_that_left_it(value, problem):
    with pytest.raises(InvalidProgram, match=f"after my_pass, <{value.op} .*{problem}"):
        verify("my_pass", Program([], [value], [], guarded=True))


def test_a_result_must_fit_its_port():
    with pytest.raises(InvalidProgram, match=r"should have sizes \[3, 2\]"):
        verify("my_pass", Program([], [X], [Port(torch.float32, (2, 3), (1, 0))]))


SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@settings(derandomize=True, deadline=None, database=None)
@given(SHAPES, SHAPES)
def test_elementwise_shapes_are_numpys(a, b):
    try:
        shape, valid = np.broadcast_shapes(a, b), True
    except ValueError:
        shape, valid = a, False
    program = Program([], [Value("mul", [argument(*a), argument(*b)], FLOAT, shape)], [])
    if valid:
        verify("my_pass", program)
    else:
        with pytest.raises(InvalidProgram):
            verify("my_pass", program)


def test_a_size_that_changes_fits_any_other():
    rows = argument(None, 3)
    verify("my_pass", Program([], [shapes.concat([rows + X, constant(np.ones((1, 3)))], 0)], []))


def test_each_engine_emits_every_operation_that_can_reach_it():
    final = {op for op, schema in SCHEMAS.items() if schema.final} - {"input", "shared", "empty"}
    assert onnx_emit._EMITTERS.keys() == final - {"hidden", *OnnxRuntime.loses_tails}
    assert {*openvino_emit._EMITTERS, "constant", "dequantize", "matmul"} == final


def test_the_verifier_sees_each_stage_of_a_real_lowering(target):
    stages = []
    passes.OBSERVERS.append(lambda stage, program: stages.append(stage))
    with torch.no_grad():
        torch.compile(torch.nn.Linear(4, 4), backend="fxsplit", options={"targets": target})(
            torch.ones(2, 4)
        )
    assert {"the rule for aten.addmm.default", "translate", "keep_nans"} < set(stages)
    assert ("allow_listed_fusions" in stages) == (target == "openvino")
