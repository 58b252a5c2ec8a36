import re
from xml.etree import ElementTree

import pytest
import torch

from fxsplit_backend.cli import main

MODEL = """
from torch import nn
def make():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a<b.py").write_text(MODEL)
    (tmp_path / "texts.txt").write_text("A text.")
    torch.save([torch.randn(64, 256) for _ in range(6)], "calls.pt")
    return tmp_path


def test_bench_prints_and_draws_speed_against_error(folder, capsys):
    flags = "--precision=int8 --samples=calls.pt --chart=trade.svg --seconds=0.01"
    assert not main(["bench", "a<b.py:make", *flags.split(), "--option", "tolerance=0.05"])
    printed = capsys.readouterr().out
    errors = dict(re.findall(r"^(float32|int8 within 0.05) +(\S+) .*x ", printed, re.MULTILINE))
    assert float(errors["float32"]) < 1e-5 and 1e-3 < float(errors["int8 within 0.05"]) <= 0.05
    texts = [element.text for element in ElementTree.parse("trade.svg").iter()]
    assert {"a<b.py:make", "3. int8 within 0.05"} <= set(texts)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--samples calls.pt", "go with --precision"),
        ("--precision all --samples none.pt", "cannot read samples from none.pt"),
        ("--precision all --samples texts.txt", "this model takes saved calls"),
        ("--precision all --chart trade.png", "takes an .svg"),
    ],
)
def test_a_mistake_is_named(folder, capsys, flags, message):
    assert main(["bench", "a<b.py:make", *flags.split()])
    assert message in capsys.readouterr().err
