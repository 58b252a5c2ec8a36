"""The sweep finds what a first call would miss, survives a crash, and resumes."""

import os

import pytest
import torch

from fxsplit_backend import Target
from fxsplit_backend.testing.sweep.__main__ import main
from fxsplit_backend.testing.sweep.cases import Case
from fxsplit_backend.testing.sweep.journal import Journal
from fxsplit_backend.testing.sweep.trial import Outcome, run_case
from fxsplit_backend.testing.sweep.worker import Worker


class Spoiled(Target):
    """PyTorch, with `spoil(result, first_result)` applied to each result."""

    name = "spoiled"

    def __init__(self, spoil):
        self._spoil = spoil

    def refusal(self, node):
        return None

    def lower(self, region):
        first = region.module(*region.example_inputs)
        return lambda *args: tuple(map(self._spoil, region.module(*args), first))


def outcome(spoil, name="neg", dtype="float32"):
    return run_case(Case("op_db", name, dtype), [Spoiled(spoil)], 3)[0]


def test_a_right_target_has_the_operator_verified():
    found = outcome(lambda x, first: x)
    assert (found.faults, found.operators) == ([], ["aten.neg float32"])
    assert found.whole == found.samples >= 2


@pytest.mark.parametrize(
    ("spoil", "dtype", "words"),
    [
        (lambda x, first: x + 0.01, "float32", "fixed, with its own values"),
        (lambda x, first: x.nan_to_num(), "float32", "with a NaN"),
        (lambda x, first: x.int().long(), "int64", "with an integer past 2^32"),
        (lambda x, first: x[: len(first)], "float32", "symbolic, with the shapes"),
    ],
)
def test_a_wrong_target_is_caught(spoil, dtype, words):
    assert any(words in fault for fault in outcome(spoil, dtype=dtype).faults)


def test_the_samples_leave_torchs_flags_free_to_set():
    outcome(lambda x, first: x)
    assert not torch.backends.flags_frozen()


def test_a_journal_resumes_with_the_cases_that_failed(tmp_path):
    path, settings = tmp_path / "sweep.jsonl", {"targets": ["mine"]}
    good, bad = Case("op_db", "neg", "int64"), Case("op_db", "abs", "int64")
    journal = Journal(path, settings)
    journal.add(good, [Outcome(2, 2, ["aten.neg int64"])])
    journal.add(bad, [Outcome(2, 1, ["aten.abs int64"], ["wrong"])])
    resumed = Journal(path, settings)
    assert resumed.has_passed(good) and not resumed.has_passed(bad)
    assert resumed.summary()["targets"]["mine"]["operators"] == ["aten.neg int64"]
    with pytest.raises(ValueError, match="not a journal of this sweep"):
        Journal(path, {"targets": ["another"]})


class EndsItsReader:
    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.slow
def test_a_crash_fails_one_case_and_the_sweep_goes_on():
    worker = Worker(["eager"], 1, 0)
    (crashed,) = worker.run(EndsItsReader())
    (following,) = worker.run(Case("op_db", "neg", "float32"))
    worker.close()
    assert "crashed" in crashed.faults[0]
    assert following.whole and not following.faults


def test_the_command_names_an_unknown_target(capsys):
    with pytest.raises(SystemExit):
        main(["openvin"])
    assert "openvino" in capsys.readouterr().err
