"""Support is earned in the operator sweep, whose summary ships with the package."""

import json
from pathlib import Path

import torch

from benchmarks.operator_table import page
from fxsplit_backend.targets.ir import earned
from fxsplit_backend.targets.registry import target_named
from fxsplit_backend.testing.sweep.cases import Case
from fxsplit_backend.testing.sweep.trial import run_case

SUMMARY = json.loads(earned.SUMMARY.read_text())


def test_an_operator_is_refused_at_a_dtype_that_it_has_not_earned(on_engine, monkeypatch):
    fewer = earned.earned() - {"aten.add int64", "aten.lerp float32"}
    monkeypatch.setattr(earned, "earned", lambda: fewer)
    program = on_engine(lambda x, n: (x + 1, n + 1, x.lerp(x * 2, 0.3)))
    program.equals_eager(torch.randn(3), torch.arange(3))
    assert program.engine_calls
    reason = "the operator sweep has not shown it to be right at {}"
    assert program.reasons == [reason.format("int64"), reason.format("float32")]


def test_the_stored_sweep_has_no_wrong_sample():
    counts = [row for target in SUMMARY["targets"].values() for row in target["counts"].values()]
    assert len(counts) == 14 and not any(row["wrong"] for row in counts)


def test_half_of_the_float32_operators_run_on_openvino():
    row = SUMMARY["targets"]["openvino"]["counts"]["op_db float32"]
    assert row["cases_on_engine"] >= row["cases"] / 2 > 300


def test_the_stored_sweep_is_what_a_fresh_one_finds(target):
    for name, dtype in (("flip", "bool"), ("gather", "int64"), ("logaddexp", "float32")):
        with earned.on_trial():
            (outcome,) = run_case(Case("op_db", name, dtype), [target_named(target)], 2)
        assert not outcome.faults
        assert f"aten.{name} {dtype}" in earned.earned().intersection(outcome.operators)


def test_the_table_in_the_docs_is_that_of_the_stored_sweep():
    assert (Path(__file__).parents[3] / "docs/operators.md").read_text() == page()
