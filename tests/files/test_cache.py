import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxsplit_backend import FxsplitWarning
from fxsplit_backend.cli import main
from fxsplit_backend.files.cache import Cache

pytestmark = pytest.mark.usefixtures("no_grad")

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["openvino", "onnxruntime"])
def outcome(request, run, mlp, tmp_path):
    """Whether the cache had the piece, which must equal eager and run on its engine."""

    def cached(x=X, **options):
        options = {"cache_dir": tmp_path / "cache", "targets": request.param, **options}
        result, [piece] = run(mlp, x, verify=False, **options)
        torch.testing.assert_close(result, mlp(x), rtol=1e-4, atol=1e-4)
        assert piece["calls"]["engine"] == 1
        return piece["notes"].get("cache")

    return cached


def test_only_the_same_weights_and_shapes_hit(outcome, mlp):
    assert [outcome(), outcome()] == ["miss", "hit"]
    assert outcome(torch.randn(5, 64)) == "miss"
    mlp[3].weight.data[5, 7] += 1
    assert [outcome(), outcome()] == ["miss", "hit"]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"x" + b[1:]]
)
def test_a_damaged_entry_costs_one_warning_and_is_replaced(outcome, tmp_path, damage):
    outcome()
    [entry] = (tmp_path / "cache").glob("*.fxsplit")
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(FxsplitWarning, match="cannot be used") as caught:
        assert outcome() == "miss"
    assert sum(w.category is FxsplitWarning for w in caught) == 1
    assert outcome() == "hit"


def test_a_folder_that_cannot_be_made_costs_one_warning(outcome, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(FxsplitWarning, match="cannot be written"):
        assert outcome() == "miss"
    assert outcome() == "miss"


def test_a_full_disk_leaves_no_entry(outcome, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        with pytest.warns(FxsplitWarning, match="cannot be written"):
            outcome()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list((tmp_path / "cache").glob("*.fxsplit*"))


def test_none_turns_the_cache_off(outcome):
    assert outcome(cache_dir=None) is None


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = Cache(tmp_path, max_bytes=2500)
    (tmp_path / "notes.txt").write_text("mine")
    for key in "abc":
        cache.put(key, lambda path: path.write_bytes(bytes(1000)))
        for older in tmp_path.glob("*.fxsplit"):  # The clock may be too coarse to order them.
            os.utime(older, ns=(0, older.stat().st_mtime_ns - 10**9))
        assert cache.get("a") is not None
    cache.put("huge", lambda path: path.write_bytes(bytes(3000)))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "notes"]


@pytest.mark.skipif(sys.platform == "win32", reason="there, a read during a rename may be a miss")
def test_writers_of_one_key_never_show_half_an_entry(tmp_path):
    def write_and_read(number):
        cache = Cache(tmp_path)
        cache.put("key", lambda path: path.write_bytes(bytes([number]) * 100_000))
        return len(set(cache.get("key").tobytes()))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(64))) == {1}


def test_the_command_clears_only_entries(tmp_path, capsys):
    Cache(tmp_path).put("key", lambda path: path.write_text("entry"))
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["cache", "clear", "--cache-dir", str(tmp_path)]) == 0
    assert "removed 1 entries" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_piece_past_the_size_limit_says_so(outcome):
    assert "cache_max_bytes" in outcome(cache_max_bytes=1000)


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("limit", [4_300_000, 6_000_000, 10_000_000])
def test_a_piece_near_the_size_limit_is_kept_or_says_so(run, tmp_path, target, limit):
    model, x = torch.nn.Linear(1024, 1024).eval(), torch.randn(2, 1024)
    options = {"targets": target, "cache_dir": tmp_path, "cache_max_bytes": limit}
    for _ in range(2):
        _, [piece] = run(model, x, **options)
    assert piece["notes"]["cache"] == "hit" or "cache_max_bytes" in piece["notes"]["cache"]
    assert piece["notes"]["cache"] == "hit" or limit < 10_000_000


def test_an_entry_may_be_a_link(outcome, tmp_path):
    outcome()
    [entry] = (tmp_path / "cache").glob("*.fxsplit")
    entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    assert outcome() == "hit"


def test_an_engine_that_cannot_export_still_runs(run, mlp, tmp_path, monkeypatch):
    def refuse(compiled, path):
        raise RuntimeError("this device exports nothing")

    monkeypatch.setattr("fxsplit_backend.targets.openvino.session._export", refuse)
    with pytest.warns(FxsplitWarning, match="cannot be written .this device exports nothing"):
        _, [piece] = run(mlp, X, cache_dir=tmp_path)
    assert piece["calls"]["engine"] == 1


_FILLER = """
import sys, torch, fxsplit_backend as fxsplit
torch.manual_seed(0)
model, x = torch.nn.Linear(512, 512).eval(), torch.randn(3, 512)
print("ready", flush=True), input()
for target in ("openvino", "onnxruntime"):
    options = {"targets": target, "cache_dir": sys.argv[1], "verify": False}
    options["progress"] = False
    with fxsplit.record() as report, torch.no_grad():
        result = torch.compile(model, backend="fxsplit", options=options)(x)
        torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
    [piece] = report.to_dict()["graphs"][0]["pieces"]
    print(piece["calls"]["engine"], piece["notes"]["cache"])
"""


@pytest.mark.slow
def test_several_processes_fill_one_folder_at_once(tmp_path):
    def run_together(count):
        command = [sys.executable, "-c", _FILLER, tmp_path]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        fillers = [subprocess.Popen(command, text=True, **pipes) for _ in range(count)]
        for filler in fillers:
            filler.stdout.readline()
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda filler: filler.communicate("\n", timeout=300), fillers))

    for output, errors in run_together(4):
        assert (output.split()[::2], errors) == (["1", "1"], "")
    assert run_together(1) == [("1 loaded\n1 loaded\n", "")]
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".fxsplit"}


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_programs_that_differ_only_in_an_inner_size_do_not_share_an_entry(run, engine, tmp_path):
    for k in (2, 5):

        def best(x, k=k):
            return x.topk(k).values.sum(1)

        result, [piece] = run(best, X, targets=engine, cache_dir=tmp_path, verify=False)
        assert (piece["notes"]["cache"], piece["calls"]["engine"]) == ("miss", 1)
        torch.testing.assert_close(result, best(X))


def test_a_damaged_entry_does_not_hide_that_the_folder_cannot_be_written(tmp_path):
    def full(path):
        raise OSError("no space")

    (tmp_path / "key.fxsplit").write_text("damaged")
    with pytest.warns(FxsplitWarning, match="cannot be used"):
        assert Cache(tmp_path).get("key") is None
    with pytest.warns(FxsplitWarning, match="cannot be written"):
        Cache(tmp_path).put("key", full)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_an_entry_is_as_readable_as_any_new_file_and_a_new_folder_is_private(tmp_path):
    Cache(tmp_path / "new").put("key", lambda path: path.write_text("contents"))
    (tmp_path / "other").touch()
    assert (tmp_path / "new/key.fxsplit").stat().st_mode == (tmp_path / "other").stat().st_mode
    assert (tmp_path / "new").stat().st_mode & 0o077 == 0
