"""An operator is supported once the sweep has verified it. The summary ships with the package."""

import json
from pathlib import Path

import torch

from benchmarks.operator_table import page
from fxsplit_backend.ir import verified_ops
from fxsplit_backend.targets.registry import target_named
from fxsplit_backend.testing.sweep.cases import Case
from fxsplit_backend.testing.sweep.trial import run_case

SUMMARY = json.loads(verified_ops.SUMMARY.read_text())


def test_an_operator_is_refused_at_a_dtype_that_the_sweep_has_not_verified(on_engine, monkeypatch):
    fewer = verified_ops.verified_entries() - {"aten.add int64", "aten.lerp float32"}
    monkeypatch.setattr(verified_ops, "verified_entries", lambda: fewer)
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
        with verified_ops.allow_unverified():
            (outcome,) = run_case(Case("op_db", name, dtype), [target_named(target)], 2)
        assert not outcome.faults
        assert f"aten.{name} {dtype}" in verified_ops.verified_entries().intersection(
            outcome.operators
        )


def test_the_table_in_the_docs_is_that_of_the_stored_sweep():
    assert (Path(__file__).parents[2] / "docs/reference/operators.md").read_text() == page()
