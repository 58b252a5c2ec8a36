"""All of `python -m benchmarks.cuda` that runs on a CPU, with tiny models."""

import io
from functools import partial
from pathlib import Path

import pytest
import torch
from rich.console import Console

import fxsplit_backend as fxsplit
from benchmarks import cuda, cuda_cases, cuda_measure, timing
from benchmarks.cuda_measure import EAGER, GRAPHS, OVERHEAD, Outcome, on_targets
from fxsplit_backend.targets import Eager

TINY = {
    "resnet": partial(cuda_cases.resnet, side=16, embedding_size=8, hidden_sizes=[32], depths=[2]),
    "bert": partial(
        cuda_cases.bert,
        length=4,
        **{"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32},
        **{"num_hidden_layers": 2, "num_attention_heads": 2},
    ),
    "gpt2": partial(cuda_cases.gpt2_step, length=4, n_embd=16, n_head=2, n_layer=2, vocab_size=32),
}


@pytest.mark.parametrize("name", TINY)
def test_each_model_is_one_graph_that_is_captured_around_an_operator_in_each_block(name):
    model, args = TINY[name](1, True)
    with torch.no_grad():
        assert model(*args).isfinite().all()
        args = [x.to("meta", torch.half if x.is_floating_point() else x.dtype) for x in args]
        report = fxsplit.preview(
            model.to("meta", torch.half), args, options={"targets": ["cudagraphs"]}
        )
    (graph,) = report.to_dict()["graphs"]
    on_host = [piece["ops"] for piece in graph["pieces"] if piece["target"] is None]
    assert [ops.get("benchmarks.finite.default") for ops in on_host] == [1, 1]


@pytest.mark.parametrize("case", cuda_cases.PATTERNS, ids=lambda case: case.name)
def test_cudnn_is_given_the_whole_of_each_pattern(case):
    with torch.device("meta"):
        model, args = case.make()
    with torch.no_grad():
        report = fxsplit.preview(
            model.half(), [x.half() for x in args], options={"targets": ["cudnn"]}
        )
    assert [piece["target"] for piece in report.to_dict()["graphs"][0]["pieces"]] == ["cudnn"]


class Doubling(Eager):
    def lower(self, region):
        return lambda *args: tuple(2 * result for result in region.module(*args))


def test_a_contender_that_is_wrong_or_idle_gets_no_time(monkeypatch):
    monkeypatch.setattr(timing, "burst", timing.seconds_of)
    case = cuda_cases.Case("tiny", lambda: (torch.nn.Linear(8, 8), (torch.randn(2, 8),)), 1)
    contenders = {
        "right": on_targets("eager"),
        "wrong": on_targets(Doubling(), verify=False),
        "idle": on_targets("eager", exclude_ops=["aten.addmm", "aten.t"]),
    }
    outcome = cuda_measure.measure(case, contenders, "cpu", rounds=2)
    assert list(outcome.seconds) == [EAGER, "right"]
    assert "differs from eager" in outcome.failures["wrong"]
    assert "no piece ran" in outcome.failures["idle"]


def test_the_table_holds_each_aim_against_its_own_baseline():
    seconds = {EAGER: 6.0, OVERHEAD: 1.0, GRAPHS: 2.0}
    outcome = Outcome({name: timing.Timing((s,)) for name, s in seconds.items()}, {"x": "[why]"})
    console = Console(file=io.StringIO(), width=120)
    console.print(cuda.table_of(cuda_cases.MODELS[0], outcome))
    text = console.file.getvalue()
    assert f"2.0x of {EAGER}: 3.00x, met" in text
    assert f"1.0x of {OVERHEAD}: 0.50x, missed" in text
    assert "x failed: [why]" in text


def test_the_steps_name_every_file_of_gpu_tests():
    root = Path(__file__).parents[1]
    files = {path.relative_to(root).as_posix() for path in root.rglob("test_gpu_*.py")}
    assert {tests.partition("::")[0] for tests, *_ in cuda.TESTS.values()} == files


def test_the_conformance_steps_divide_the_suite_between_them():
    from _pytest.mark.expression import Expression

    filters = [step[2] for name, step in cuda.TESTS.items() if "conformance-cudnn" in name]
    names = ["t[uncut]", "t[odd]", "t[even-x]", "t[thirds-x]", "t[odd_sizes]", "t[seven]"]
    for name in names:
        picks = [
            Expression.compile(f).evaluate(lambda word, name=name: word in name) for f in filters
        ]
        assert sum(picks) == 1, name


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize(("steps", "message"), [([], "needs an NVIDIA GPU"), (["x*"], "no step")])
def test_the_command_stops_with_the_cause_and_prints_no_figure(steps, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cuda.main(steps)
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
