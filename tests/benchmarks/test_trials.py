"""A trial that fails in any way is a failure, and only those that pass are kept."""

import argparse
import math
import os
import time
from functools import partial

import pytest

from benchmarks import trials
from benchmarks.agreement import passing


@pytest.mark.slow
def test_failures_are_told_apart_and_tried_again(tmp_path):
    args = argparse.Namespace(jobs=2, limit=5, results=tmp_path / "kept")
    chosen = {
        "passes": partial(dict, error=0),
        "raises": partial(math.sqrt, -1),
        "hangs": partial(time.sleep, 600),
        "crashes": partial(os._exit, 3),
    }
    failures = {outcome.name: outcome.failure for outcome in trials.run_all(chosen, args)}
    assert failures.pop("passes") is None
    assert "ValueError" in failures.pop("raises")
    assert failures == {
        "hangs": "it was stopped after 5 s",
        "crashes": "its process ended with code 3",
    }
    again = trials.run_all(dict.fromkeys(chosen, partial(dict, error=1)), args)
    assert {o.name: o.figures["error"] for o in again} == dict.fromkeys(chosen, 1) | {"passes": 0}


@pytest.mark.parametrize(
    ("error", "share", "rounding", "words"),
    [
        (2e-4, 1, 1e-6, "differs"),
        (math.nan, 1, 1e-6, "differs"),
        (0.1, 1, math.inf, "differs"),
        (0, 0, 1e-6, "no engine ran"),
    ],
)
def test_what_does_not_pass(error, share, rounding, words):
    with pytest.raises(AssertionError, match=words):
        passing({"error": error, "share": share}, lambda: rounding)


def test_a_model_that_magnifies_rounding_is_allowed_more():
    assert passing({"error": 2e-4, "share": 1}, lambda: 1e-4)["allowed"] == 4e-4
