import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxsplit_backend.cli.callers import Caller
from fxsplit_backend.cli.samples import MOST, read_samples
from fxsplit_backend.cli.typical_calls import typical_calls

KINDS = ("text", "image", "sound", "saved call")
TEXTS = ["Where is the caf\u00e9?", 'She said "no".', "One line\u2028all the same"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values_in(name, kinds=KINDS):
    return [sample.value for sample in read_samples([Path(name)], kinds)[0]]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    start=st.sampled_from(["", "\ufeff", "\ufeff\r\n", "\n\n"]),
    ends=st.lists(
        st.sampled_from(["\n", "\r\n", "\r", " \t\r\n\r\n", "\n\ufeff"]), min_size=2, max_size=2
    ),
    last=st.sampled_from(["", "\n", "\r\n \r\n"]),
    name=st.sampled_from(["texts.txt", "TEXTS.TXT", "texts", "texts.jsonl"]),
)
def test_texts_are_the_same_however_an_editor_saves_them(start, ends, last, name):
    Path("clean.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    lines = [json.dumps({"id": 1, "text": t}) if name.endswith("l") else t for t in TEXTS]
    Path(name).write_bytes((start + "".join(map(str.__add__, lines, [*ends, last]))).encode())
    assert values_in(name, ["text"]) == values_in("clean.txt")
    assert sorted(values_in("clean.txt")) == sorted(TEXTS)


def test_samples_are_drawn_from_the_whole_file_and_none_is_in_both_warm_up_and_tests():
    Path("texts.txt").write_text("".join(f"{n}\n{n}\n" for n in range(1000)))
    samples, total = read_samples([Path("texts.txt")], KINDS)
    assert (len({sample.value for sample in samples}), total) == (MOST, 1000)
    assert max(int(sample.value) for sample in samples) > 500

    class Echo(Caller):
        def arguments(self, batch):
            return tuple(sample.value for sample in batch), {}

    calls = typical_calls(Echo(None), samples)
    warming, tests = (
        {x for c in each for x in c.arguments[0]} for each in (calls.warming, calls.tests)
    )
    assert (len(warming), len(tests), len(warming | tests)) == (48, 16, MOST)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.txt", "one\ncaf\u00e9".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbf\r\n", "there are no samples"),
        ("a.jsonl", b'"one"\n\n{"text": ', "line 3 is not JSON"),
        ("a.jsonl", b'{"body": "one"}', 'an object with a "text"'),
        ("a.csv", b"text\none", "a .csv file: this model takes texts"),
        ("a.pt", b"not an archive", "torch.save"),
        ("a.pt", b"", "torch.save"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(name, contents, cause):
    Path(name).write_bytes(contents)
    with pytest.raises(ValueError, match=re.escape(cause)) as raised:
        values_in(name, ["text", "saved call"])
    assert name in str(raised.value)


def test_saved_calls_are_tensors_tuples_or_dicts_and_nothing_that_runs_code():
    x = torch.ones(1)
    torch.save([x, (x, 2), {"x": x}], "calls.pt")
    assert sorted(values_in("calls.pt"), key=lambda call: len(call[0])) == [
        ((), {"x": x}),
        ((x,), {}),
        ((x, 2), {}),
    ]
    torch.save([torch.nn.ReLU()], "calls.pt")
    with pytest.raises(ValueError, match=r"it holds torch\S+ReLU"):
        values_in("calls.pt")


def test_a_folder_gives_its_images_upright_and_in_colour():
    from PIL import ExifTags, Image

    Path("photos/cats").mkdir(parents=True)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (8, 4)).save("photos/cats/a.JPG", exif=exif)
    Image.new("LA", (4, 8)).save("photos/b.png")
    for other in ("labels.txt", "._b.png"):
        Path("photos", other).write_text("cat")
    assert [(x.mode, x.size) for x in values_in("photos", ["image"])] == [("RGB", (4, 8))] * 2
    Path("photos/c.png").write_text("cat")
    with pytest.raises(ValueError, match=r"c\.png.*cannot identify"):
        values_in("photos", ["image"])


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 44100, 2), ("a.flac", 8000, 1)])
def test_a_sound_has_one_channel_at_the_models_rate(name, rate, channels):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    pytest.importorskip("soundfile").write(name, np.stack([tone(rate)] * channels, 1), rate)
    [sound] = values_in(name)
    np.testing.assert_allclose(sound.at(16000)[500:-500], tone(16000)[500:-500], atol=1e-3)
