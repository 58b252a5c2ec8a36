"""What macOS, Windows and other hardware lack or do differently, brought about on any system."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.cli import main
from fxsplit_backend.files.cache import Cache
from fxsplit_backend.targets import OnnxRuntime
from fxsplit_backend.targets.onnxruntime.engine import ort
from fxsplit_backend.targets.openvino import engine as openvino

BARE_SYSTEM = """
import ctypes, os, sys, warnings
import safetensors.torch, torch, torch._dynamo

def no_proc(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith("/proc"):
        raise FileNotFoundError(args[0])

sys.addaudithook(no_proc)
sys.modules["nvtx"] = None
ctypes.PyDLL = lambda path: object()  # No OpenMP's or MKL's functions.
for name in ("fork", "register_at_fork", "sched_getaffinity", "pread"):
    vars(os).pop(name, None)

import fxsplit_backend as fxsplit

warnings.simplefilter("error", fxsplit.FxsplitWarning)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 8))
safetensors.torch.save_file(model.state_dict(), "model.safetensors")
model.load_state_dict(safetensors.torch.load_file("model.safetensors"), assign=True)
fast = torch.compile(model.eval(), backend="fxsplit", options={"exclude_ops": ["aten.gelu"]})
x = torch.randn(512, 256)
with torch.no_grad(), fxsplit.record() as report, torch.profiler.profile() as profile:
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    model[0].weight.mul_(2)
    with fxsplit.warm_up():
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
for piece in report.to_dict()["graphs"][0]["pieces"][::2]:
    assert (piece["target"], piece["calls"]["engine"]) == ("openvino", 3), piece
    notes = [note for key, note in piece["notes"].items() if "weights" in key]
    assert all("2.13" in note and torch.__version__ < "2.13" for note in notes), notes
assert any(event.name.startswith("_run_on_acc_0") for event in profile.events())
"""


def test_the_main_job_needs_no_nvtx_proc_fork_or_openmp(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", BARE_SYSTEM], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture
def held(tmp_path, monkeypatch):
    """A cache whose entry "a" can be neither replaced nor deleted, as a mapped file on Windows."""
    cache = Cache(tmp_path, max_bytes=2500)
    cache.put("a", lambda path: path.write_bytes(bytes(1000)))
    os.utime(tmp_path / "a.fxsplit", (1, 1))

    def refusing(real):
        def call(*paths, **settings):
            if Path(paths[-1]).name == "a.fxsplit":
                raise PermissionError(13, "The file is being used by another process")
            return real(*paths, **settings)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return cache


def test_an_entry_in_use_stops_neither_a_write_nor_a_trim(held):
    for key in "abcd":
        held.put(key, lambda path: path.write_bytes(bytes(1000)))
    assert held.get("a") is not None
    assert len(list(held.folder.iterdir())) == 3


def test_clearing_the_cache_names_what_is_in_use(held, capsys):
    held.put("b", lambda path: path.write_bytes(bytes(1000)))
    assert main(["cache", "clear", "--cache-dir", str(held.folder)]) != 0
    printed = capsys.readouterr()
    assert "removed 1 entries" in printed.out and "in use" in printed.err


@pytest.mark.parametrize(("own_choice", "given"), [(1, None), (2, None), (3, 2)])
def test_torchs_thread_count_only_lowers_openvinos_own(own_choice, given, monkeypatch):
    assert 1 <= openvino.start_cpu() <= os.cpu_count()
    monkeypatch.setattr(openvino, "start_cpu", lambda: own_choice)
    monkeypatch.setattr(openvino, "engine_threads", lambda: 2)
    assert openvino.settings("CPU", {}).get("INFERENCE_NUM_THREADS") == given


@pytest.mark.parametrize("raises", [True, False], ids=["it fails", "its library is missing"])
def test_a_provider_that_does_not_start_is_not_replaced_in_silence(
    raises, run, no_grad, monkeypatch
):
    gpu, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    create = ort.InferenceSession._create_inference_session

    def without_a_gpu(session, providers, *args):
        session._fallback_providers = [cpu]
        if raises and gpu in providers:
            raise RuntimeError("CUDA failure 100")
        create(session, [cpu], None)

    monkeypatch.setattr(ort, "get_available_providers", lambda: [gpu, cpu])
    monkeypatch.setattr(ort.InferenceSession, "_create_inference_session", without_a_gpu)
    with pytest.raises(fxsplit.FxsplitError, match="CUDA failure" if raises else gpu):
        run(lambda x: x.sin(), torch.ones(4), targets=[OnnxRuntime([gpu])], on_error="raise")
