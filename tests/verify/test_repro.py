import importlib
import runpy
import sys

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit

ENGINE = """
import os
import torch
import fxsplit_backend as fxsplit

class Engine(fxsplit.Target):
    name = 'acme\"\"\"/1'

    def __init__(self, stage):
        self._stage = stage

    def refusal(self, node):
        return None

    def lower(self, region):
        for node in region.module.graph.find_nodes(
            op="call_function", target=torch.ops.aten.addmm.default
        ):
            if "ACME_FIXED" not in os.environ:
                if self._stage == "lower":
                    raise RuntimeError("no addmm here")
                node.kwargs = {"alpha": 2}
        region.module.recompile()
        return region.module
"""


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (tmp_path / "acme.py").write_text(ENGINE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("acme").Engine
    sys.modules.pop("acme", None)


def find_fault(target, folder, dynamic=False):
    model = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid())
    options = {"targets": [target], "repro_dir": folder}
    fast = torch.compile(model, backend="fxsplit", options=options, dynamic=dynamic)
    with torch.no_grad(), pytest.warns(fxsplit.FxsplitWarning) as caught:
        fast(torch.randn(3, 4))
    return str(caught.pop(fxsplit.FxsplitWarning).message)


def exit_status(script):
    with pytest.raises(SystemExit) as raised:
        runpy.run_path(str(script), run_name="__main__")
    return raised.value.code


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_script_fails_until_the_engine_is_fixed(engine, dynamic, tmp_path, monkeypatch, capsys):
    message = find_fault(engine("compare"), tmp_path / "new" / "folder", dynamic)
    (script,) = (tmp_path / "new" / "folder").glob("*.py")
    assert str(script) in message
    assert "addmm" in script.read_text() and "sigmoid" not in script.read_text()
    assert exit_status(script) == 1
    assert "Result 0 differs from PyTorch by" in capsys.readouterr().out
    monkeypatch.setenv("ACME_FIXED", "1")
    assert exit_status(script) == 0


def test_the_script_raises_what_the_engine_raised(engine, tmp_path):
    find_fault(engine("lower"), tmp_path / "out")
    with pytest.raises(RuntimeError, match="no addmm here"):
        runpy.run_path(str(next(tmp_path.glob("out/*.py"))), run_name="__main__")


def test_with_torch_alone_the_script_shows_the_recorded_fault(
    engine, tmp_path, monkeypatch, capsys
):
    find_fault(engine("compare"), tmp_path / "out")
    monkeypatch.setitem(sys.modules, "fxsplit_backend", None)
    assert exit_status(next(tmp_path.glob("out/*.py"))) == 1
    printed = capsys.readouterr().out
    assert "cannot be loaded here" in printed and "Result 0 differs" in printed


def test_a_second_fault_replaces_no_file(engine, tmp_path):
    class Local(engine):
        pass

    find_fault(engine("compare"), tmp_path / "out")
    find_fault(Local("lower"), tmp_path / "out")
    first, second = sorted(tmp_path.glob("out/*.py"))
    assert exit_status(first) == 1 and "no addmm here" in exit_status(second)


def test_a_folder_that_cannot_be_written_does_not_stop_the_call(engine, tmp_path):
    (tmp_path / "file").touch()
    message = find_fault(engine("compare"), tmp_path / "file")
    assert "No script that shows the fault was written" in message and "aten.addmm" in message
