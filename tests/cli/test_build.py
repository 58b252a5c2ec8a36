import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.cli import main
from fxsplit_backend.cli.hugging_face import load_as_served
from fxsplit_backend.cli.outcome import error_of
from fxsplit_backend.cli.samples import read_samples
from fxsplit_backend.report import words
from fxsplit_backend.serving.modules import accelerator_of
from fxsplit_backend.verify.measures import precision_error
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


def build(capsys, *arguments):
    """Returns all that was printed, and the closing facts by their labels."""
    assert main(["build", *arguments, "--seconds", "0.01", "-o", "out/model.fxsplit"]) == 0
    out = capsys.readouterr().out
    return out, dict(re.findall(r"^  (\w+) +(.*)", out, re.MULTILINE))


def worst_error(facts):
    return float(re.search(r"(\S+) at worst", facts["error"])[1])


def write_texts(count):
    Path("texts.txt").write_text("".join(f"text {'no ' * n}\n" for n in range(count)))


def wide():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)
    )


@pytest.mark.usefixtures("waiting")
def test_a_factorys_model_is_built_for_any_batch(capsys):
    out, facts = build(capsys, "tests.spies:perceptron", "--input", "2x8")
    assert "1 graph(s)" in out and "Pass a Sequential" in out
    assert facts["precision"] == "the model's own" and "the warm-up saw too" in facts["error"]
    x = torch.randn(7, 8)
    assert_served_from_the_file(perceptron(), lambda model: model(x))


@pytest.mark.parametrize(("flag", "dynamic"), [("--dynamic", True), ("--no-dynamic", False)])
def test_the_mode_and_the_choice_of_shapes_reach_the_file(flag, dynamic):
    command = f"build tests.spies:perceptron --input 2x8 -o model {flag} --mode reduce-overhead"
    assert main([*command.split(), "--seconds=0.01"]) == 0
    settings = accelerator_of(fxsplit.load(perceptron(), "model")).settings
    assert (settings.mode, settings.dynamic) == ("reduce-overhead", dynamic)


def test_a_checkpoint_is_built_as_the_class_that_is_named(capsys, tmp_path):
    from transformers import AutoModel, AutoModelForSequenceClassification

    folder = checkpoints.bert(tmp_path / "bert", "BertForSequenceClassification")
    out, _ = build(capsys, folder, "--class", "AutoModel")
    assert out.startswith(f"Building {folder} for BertModel.\n")
    with pytest.raises(fxsplit.FxsplitError, match="--class BertForSequenceClassification"):
        fxsplit.load(
            AutoModelForSequenceClassification.from_pretrained(folder), "out/model.fxsplit"
        )
    inputs = checkpoints.tokenizer()(checkpoints.TEXTS, padding=True, return_tensors="pt")
    assert_served_from_the_file(AutoModel.from_pretrained(folder), lambda model: model(**inputs)[0])


@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
def test_the_precision_and_the_error_that_are_printed_are_those_of_the_file(capsys):
    torch.save([torch.randn(64, 256) for _ in range(8)], "calls.pt")
    out, facts = build(capsys, f"{__name__}:wide", "--samples=calls.pt", "--precision=int8")
    assert "8 saved calls. 6 warm the model up, and 2 test it." in out
    assert facts["precision"] == "int8 in 2 of 2 layers" and "host" not in facts
    assert "2 samples that the warm-up did not see; 2 within the tolerance" in facts["error"]
    assert "times eager's" in facts["speed"]
    assert facts["size"].startswith(words.size(Path("out/model.fxsplit").stat().st_size))
    eager, fast = wide(), fxsplit.load(wide(), "out/model.fxsplit")
    unseen = [sample.value[0][0] for sample in read_samples([Path("calls.pt")], ["saved call"])[0]]
    error = max(precision_error(fast(x), eager(x)) for x in unseen[6:])
    assert error > 1e-3 and worst_error(facts) == pytest.approx(error, rel=0.06)


@pytest.mark.filterwarnings("default::fxsplit_backend.FxsplitWarning")
def test_a_precision_that_no_layer_gets_and_the_lack_of_samples_are_told(capsys):
    command = f"build {__name__}:wide -i 64x256 --precision int8 --option tolerance=1e-7"
    assert main([*command.split(), "--seconds=0.01", "-o", "model"]) == 0
    out, err = capsys.readouterr()
    assert "no layer in int8: " in out and "Give some dozens of those with --samples" in err


@pytest.mark.filterwarnings("default::fxsplit_backend.FxsplitWarning")
def test_a_sample_that_no_graph_of_the_file_fits_is_told(capsys):
    torch.save([torch.randn(rows, 8) for rows in range(2, 6)], "calls.pt")
    _, facts = build(capsys, "tests.spies:perceptron", "--samples=calls.pt", "--no-dynamic")
    assert "on 1 of those samples: no graph in the file fits" in facts["host"]


def test_a_sample_that_the_model_fails_on_is_named(capsys):
    torch.save([torch.randn(2, 8), torch.randn(2, 9), torch.randn(2, 8)], "calls.pt")
    assert main(["build", "tests.spies:perceptron", "--samples", "calls.pt", "-o", "model"]) == 1
    assert "fails on call 2 of calls.pt" in capsys.readouterr().err


def test_the_samples_are_not_written_over(capsys):
    torch.save([torch.ones(2, 8)], "calls.pt")
    assert main(["build", "tests.spies:perceptron", "--samples", "calls.pt", "-o", "calls.pt"]) == 1
    assert "write over" in capsys.readouterr().err and torch.load("calls.pt")[0].all()


def test_a_checkpoint_with_only_a_list_of_modules_is_a_sentence_transformer(tmp_path):
    folder = checkpoints.embedder(tmp_path)
    Path(folder, "config_sentence_transformers.json").unlink()
    assert type(load_as_served(folder, None, None)).__name__ == "SentenceTransformer"


@pytest.mark.slow
def test_an_embedder_is_built_on_texts(capsys, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = checkpoints.embedder(tmp_path)
    write_texts(12)
    out, facts = build(capsys, folder, "--samples", "texts.txt")
    assert "for SentenceTransformer." in out.splitlines()[0] and worst_error(facts) < 1e-4
    assert_served_from_the_file(SentenceTransformer(folder), lambda m: m.encode(checkpoints.TEXTS))


@pytest.mark.slow
def test_a_cross_encoder_is_built_on_pairs(capsys, tmp_path):
    from sentence_transformers import CrossEncoder

    folder = checkpoints.bert(tmp_path / "bert", "BertForSequenceClassification", num_labels=1)
    write_texts(8)
    assert main(["build", folder, "--class=CrossEncoder", "--samples=texts.txt", "-o", "x"]) == 1
    assert "of texts.txt is not a pair" in capsys.readouterr().err
    Path("texts.txt").write_text("".join(f"what\t{'a ' * n}\n" for n in range(1, 9)))
    _, facts = build(capsys, folder, "--class=CrossEncoder", "--samples=texts.txt")
    assert worst_error(facts) < 1e-4
    pairs = [("what is it", text) for text in checkpoints.TEXTS]
    assert_served_from_the_file(CrossEncoder(folder), lambda model: model.predict(pairs))


@pytest.mark.slow
def test_a_language_model_is_built_through_generate(capsys):
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=32, **tokens)
    GPT2LMHeadModel(config).save_pretrained("gpt")
    checkpoints.tokenizer().save_pretrained("gpt")
    write_texts(8)
    Path("long.txt").write_text("a " * 100)
    out, facts = build(capsys, "gpt", "--samples", "texts.txt", "long.txt")
    assert "9 texts" in out and 0 < worst_error(facts) < 1e-4 and "host" not in facts


@pytest.mark.slow
def test_an_image_model_is_built_on_a_folder_of_images(capsys):
    import transformers
    from PIL import Image

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("net")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained("net")
    Path("photos").mkdir()
    for n in range(8):
        Image.effect_noise((40 + n, 50), 60).save(f"photos/{n}.png")
    out, facts = build(capsys, "net", "--samples", "photos")
    assert "8 images" in out and worst_error(facts) < 1e-4
    model, x = (
        transformers.ResNetForImageClassification.from_pretrained("net"),
        torch.randn(2, 3, 32, 32),
    )
    assert_served_from_the_file(model, lambda model: model(pixel_values=x).logits)


@pytest.mark.slow
def test_an_audio_model_is_built_on_sounds_of_any_rate(capsys):
    import transformers

    soundfile = pytest.importorskip("soundfile")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    convolutions = {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 8]}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, **sizes, **convolutions)
    transformers.Wav2Vec2ForCTC(config).save_pretrained("net")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("net")
    for n in range(8):
        rate = (8000, 44100)[n % 2]
        soundfile.write(f"{n}.wav", np.random.randn(rate * (n + 2) // 40) / 9, rate)
    out, facts = build(capsys, "net", "--samples", *(f"{n}.wav" for n in range(8)))
    assert "8 sounds" in out and 0 < worst_error(facts) < 1e-4 and "host" not in facts


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o model.fxsplit", "--input"),
        ("--input 2x8 -o .", "is a folder"),
        ("--input 2x9 -o model.fxsplit", "fails on "),
        ("--input 2x8 --device meta -o model.fxsplit", "nothing to build"),
        ("--samples none.pt -o model.fxsplit", "none.pt: there is no such file"),
        ("--samples . -o model.fxsplit", "there are no samples in the folder"),
        ("--samples . --input 2x8 -o model.fxsplit", "leave one out"),
        ("--input 2x8 --class AutoModel -o model.fxsplit", "--class is for Hugging Face"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(capsys, tmp_path, arguments, cause):
    assert main(["build", "tests.spies:perceptron", *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())


def test_the_error_of_int4_leaves_out_what_softmax_ignores_in_logits_alone():
    model, logits, states = torch.nn.Embedding(50, 8), torch.randn(2, 50), torch.randn(2, 8)
    assert error_of(model, "int4", [logits + 5], [logits]) < 1e-5
    assert error_of(model, "int8", [logits + 5], [logits]) > 1
    assert error_of(model, "int4", [states + 5], [states]) > 1
