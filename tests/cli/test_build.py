import sys

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.cli import main
from fxsplit_backend.serving.modules import accelerator_of
from tests.serving import checkpoints
from tests.spies import perceptron, served

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def assert_served_from_the_file(model, call):
    expected = call(model)
    with fxsplit.record() as report:
        result = call(fxsplit.load(model, "out/model.fxsplit", {"on_miss": "raise"}))
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    assert served(report) == (1, 0)


@pytest.mark.usefixtures("waiting")
def test_a_factorys_model_is_built_for_any_batch(capsys):
    assert (
        main(["build", "tests.spies:perceptron", "--input", "2x8", "-o", "out/model.fxsplit"]) == 0
    )
    assert "1 graph(s)" in (out := capsys.readouterr().out) and "Pass a Sequential" in out
    x = torch.randn(7, 8)
    assert_served_from_the_file(perceptron(), lambda model: model(x))


@pytest.mark.parametrize(("flag", "dynamic"), [("--dynamic", True), ("--no-dynamic", False)])
def test_the_mode_and_the_choice_of_shapes_reach_the_file(flag, dynamic):
    command = f"build tests.spies:perceptron --input 2x8 -o model {flag} --mode reduce-overhead"
    assert main(command.split()) == 0
    settings = accelerator_of(fxsplit.load(perceptron(), "model")).settings
    assert (settings.mode, settings.dynamic) == ("reduce-overhead", dynamic)


def test_a_checkpoint_is_built_as_the_class_that_is_named(tmp_path):
    from transformers import AutoModel

    folder = checkpoints.bert(tmp_path / "bert", "BertForSequenceClassification")
    assert main(["build", folder, "--class", "AutoModel", "-o", "out/model.fxsplit"]) == 0
    inputs = checkpoints.tokenizer()(checkpoints.TEXTS, padding=True, return_tensors="pt")
    assert_served_from_the_file(AutoModel.from_pretrained(folder), lambda model: model(**inputs)[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o model.fxsplit", "--input"),
        ("--input 2x8 -o .", "is a folder"),
        ("--input 2x9 -o model.fxsplit", "cannot compile"),
        ("--input 2x8 --device meta -o model.fxsplit", "nothing to build"),
        ("--input 2x8 --class AutoModel -o model.fxsplit", "--class is for Hugging Face"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(capsys, tmp_path, arguments, cause):
    assert main(["build", "tests.spies:perceptron", *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())
