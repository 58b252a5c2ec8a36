"""The slice of the sweep that is part of the conformance suite."""

import random

import pytest

from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.testing.suite import Suite
from fxsplit_backend.testing.sweep.cases import DTYPES, all_cases
from fxsplit_backend.testing.sweep.trial import run_case

_GROUPS = [*(("op_db", dtype) for dtype in DTYPES), ("module_db", "float32")]


class SweepTests(Suite):
    #: How many operators are drawn for each dtype, and how many modules. None takes them all.
    sweep_cases: int | None = 8
    #: How many samples of each are run.
    sweep_samples: int = 3
    sweep_seed: int = 0

    @pytest.mark.parametrize(("source", "dtype"), _GROUPS)
    def test_no_sample_that_ships_in_torch_is_wrong(self, source: str, dtype: str) -> None:
        if self.device != "cpu":
            pytest.skip("the samples are made on the CPU")
        targets = parse_options({"targets": [self.target]}).targets
        assert targets != "auto", "the suite needs one target"
        cases = [case for case in all_cases() if (case.source, case.dtype) == (source, dtype)]
        random.Random(self.sweep_seed).shuffle(cases)
        settings = self.sweep_samples, self.sweep_seed, self.tolerance
        outcomes = {c: run_case(c, targets, *settings)[0] for c in cases[: self.sweep_cases]}
        faults = [f"{case}: {fault}" for case, found in outcomes.items() for fault in found.faults]
        assert not faults, "\n".join(faults)
        if not any(outcome.operators for outcome in outcomes.values()):
            pytest.skip("equal to eager, but the target took no part in these samples")
