"""The package as users get it: installed from a wheel or a git URL, away from the checkout."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

MAIN_JOB = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
x = torch.randn(2, 8)
fast = torch.compile(model, backend="fxsplit", options={"report": "report.html"})
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
    import fxsplit_backend
    with fxsplit_backend.record() as report:
        fast(x)
[piece] = report.to_dict()["graphs"][0]["pieces"]
assert (piece["target"], piece["calls"]["engine"]) == ("openvino", 1)
import importlib.metadata
assert importlib.metadata.version("fxsplit") == fxsplit_backend.__version__
assert fxsplit_backend.__file__.startswith(sys.prefix)
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python = tmp_path / "env" / "bin" / "python"
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "--wheel", "--outdir", ".", "clone", cwd=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    torch_version = metadata.version("torch").partition("+")[0]
    run(python, "-m", "pip", "install", f"torch=={torch_version}", cwd=tmp_path)
    run(python, "-m", "pip", "install", requirement, cwd=tmp_path)
    run(python, "-c", MAIN_JOB, cwd=tmp_path)
    assert "_run_on_acc_0" in (tmp_path / "report.html").read_text()
    assert "OpenVINO" in run(python.with_name("fxsplit"), "targets", cwd=tmp_path)
