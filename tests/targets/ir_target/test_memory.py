"""Memory that the engines would keep from the system. Each is measured in a process of its own."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heap")

LOWERS_57_MB = """
import psutil, torch
from benchmarks.memory import resident_mb

model = torch.nn.Sequential(*(torch.nn.Conv2d(256, 256, 3, 2, 1) for _ in range(24))).eval()
options = {"targets": "onnxruntime", "cache_dir": None, "require_full": True}
with torch.no_grad():
    torch.compile(model, backend="fxsplit", options=options)(torch.randn(1, 256, 4, 4))
print(psutil.Process().memory_info().rss / 1e6 - resident_mb())
"""

SERVES_MANY_SHAPES = """
from benchmarks.memory import measure

print(measure("openvino", 200).after_deleting)
"""


def megabytes(script):
    command, root = (
        [sys.executable, "-W", "error::UserWarning", "-c", script],
        Path(__file__).parents[3],
    )
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def test_what_compiling_has_freed_goes_back_to_the_system():
    assert megabytes(LOWERS_57_MB) < 25


@pytest.mark.slow
def test_openvinos_kernels_go_with_their_model():
    assert megabytes(SERVES_MANY_SHAPES) < 25
