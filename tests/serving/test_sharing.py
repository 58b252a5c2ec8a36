"""A loaded model's engines lie in a copy of its file, which workers share."""

import shutil
import stat
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.files.cache import Cache
from fxsplit_backend.storage import archive
from tests.spies import pieces

X = torch.linspace(-1, 1, 4 * 512).view(4, 512)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).eval()


@pytest.fixture(scope="module", params=["openvino", "onnxruntime"])
def original(request, tmp_path_factory):
    with torch.no_grad(), fxsplit.warm_up():
        fast = fxsplit.accelerate(model(), {"targets": [request.param], "cache_dir": None})
        fast(X.clone())
    fxsplit.save(fast, path := tmp_path_factory.mktemp("saved") / "model")
    return path


@pytest.fixture
def file(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


def assert_serves_from_the_file(fast):
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(X.clone()), model()(X), rtol=1e-4, atol=1e-5)
    assert [(p["calls"]["engine"], p["notes"]["cache"]) for p in pieces(report)] == [(1, "loaded")]


@pytest.mark.parametrize("cache", ["a folder", "none", "unwritable", "too small", "cleared"])
def test_it_serves_on_when_its_file_is_written_over(file, tmp_path, cache):
    options = {"cache_dir": {"none": None, "unwritable": file / "x"}.get(cache, tmp_path / "cache")}
    options |= {"cache_max_bytes": 1000} if cache == "too small" else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fxsplit.FxsplitWarning)
        called, uncalled = (fxsplit.load(model(), file, options) for _ in range(2))
    told = ["holds its own" in str(w.message) for w in caught]
    assert told == [True] * (cache in ("unwritable", "too small"))
    assert_serves_from_the_file(called)
    file.write_bytes(b"shorter")
    if cache == "cleared":
        Cache(tmp_path / "cache").clear()
    assert_serves_from_the_file(called)
    assert_serves_from_the_file(uncalled)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_engine_reads_its_weights_from_the_shared_copy(file, tmp_path):
    def mapped_bytes():
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in lines if line.endswith(str(copy))]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    fast = fxsplit.load(model(), file, options := {"cache_dir": tmp_path / "cache"})
    [copy] = (tmp_path / "cache").iterdir()
    before, inode = mapped_bytes(), copy.stat().st_ino
    with fxsplit.record() as report:
        assert_serves_from_the_file(fast)
    assert before >= file.stat().st_size
    if pieces(report)[0]["target"] == "onnxruntime":  # It maps them for itself.
        assert mapped_bytes() - before >= 2 * 512 * 512 * 4
    fxsplit.load(model(), file, options)
    assert [path.stat().st_ino for path in (tmp_path / "cache").iterdir()] == [inode]
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600


def test_workers_that_start_together_end_up_with_one_copy(tmp_path):
    def write(path):
        first.append(cache.shared_copy("key", 3, lambda other: other.write_bytes(b"one")))
        path.write_bytes(b"two")

    cache, first = Cache(tmp_path), []
    assert bytes(cache.shared_copy("key", 3, write)) == bytes(first[0]) == b"one"


def test_a_file_that_is_written_during_load_is_refused_and_not_copied(file, tmp_path, monkeypatch):
    def lasting(self, cache, usual=archive.Archive.lasting):
        file.write_bytes(b"shorter")
        return usual(self, cache)

    monkeypatch.setattr(archive.Archive, "lasting", lasting)
    with pytest.raises(fxsplit.FxsplitError, match="written to while it was being read"):
        fxsplit.load(model(), file, {"cache_dir": tmp_path / "cache"})
    assert not list((tmp_path / "cache").iterdir())
