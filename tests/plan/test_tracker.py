import json
import logging
import re
import sys

import pytest
import torch
from torch.fx import symbolic_trace
from torch.fx.passes import splitter_base
from torch.fx.passes.operator_support import create_op_support

from fxsplit_backend import split

VARIABLE = "FX_NET_ACC_SPLITTER_TRACKER_"
SUPPORT = create_op_support(lambda _, node: node.name not in ("item", "getitem_1"))


def model(x):
    pair = (x * (x.sum().item() + 1)).max(0)
    return pair[0] + pair[1]


def split_model():
    split(symbolic_trace(model), (torch.randn(3),), {"operator_support": SUPPORT})


def dumps(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MODE", "DUMP_PATH", "TRACKED_NODES"):
        monkeypatch.delenv(VARIABLE + name, raising=False)


@pytest.mark.parametrize(("mode", "files"), [("0", 0), ("1", 1), ("2", 2), ("3", 2)])
def test_the_dumps_are_those_that_torch_writes(mode, files, tmp_path, monkeypatch):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ours.mkdir(), theirs.mkdir()
    monkeypatch.setenv(VARIABLE + "MODE", mode)
    monkeypatch.setenv(VARIABLE + "DUMP_PATH", str(ours / "events"))
    monkeypatch.setenv(VARIABLE + "TRACKED_NODES", "mul,getitem,absent")
    split_model()

    monkeypatch.setattr(sys, "argv", ["pytest"])
    monkeypatch.setattr(splitter_base, "TRACKER_MODE", mode)
    monkeypatch.setattr(splitter_base, "DUMP_PREFIX", str(theirs / "events"))
    settings = splitter_base._SplitterSettingBase()
    splitter_base._SplitterBase(symbolic_trace(model), (torch.randn(3),), SUPPORT, settings)
    mine, torchs = dumps(ours), dumps(theirs)
    if "=====" not in torchs.get("events_nodes.txt", "====="):  # torch 2.11 loses its headings.
        mine["events_nodes.txt"] = re.sub(r"=====.*\n", "", mine["events_nodes.txt"])
    assert mine == torchs and len(mine) == files


def test_nothing_is_written_unasked(tmp_path):
    split_model()
    assert dumps(tmp_path) == {}


def test_the_backend_dumps_too_under_torchs_default_name(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE + "MODE", "2")
    monkeypatch.setenv(VARIABLE + "TRACKED_NODES", "cos, sin")
    options = {"targets": ["eager"], "exclude_ops": ["aten.sin"]}
    torch.compile(lambda x: x.cos().sin(), backend="fxsplit", options=options)(torch.ones(2))
    written = dumps(tmp_path)
    assert "Node: cos:\n  cos: init_acc|" in written["_fx_net_tracker_all.txt"]
    assert "|-sin: init_cpu|exclude_ops #" in written["_fx_net_tracker_nodes.txt"]


def test_an_unknown_mode_is_an_error_that_names_the_variable(monkeypatch):
    monkeypatch.setenv(VARIABLE + "MODE", "all")
    with pytest.raises(ValueError, match=VARIABLE + "MODE must be 0, 1, 2 or 3"):
        split_model()


def test_the_events_reach_the_log_of_torch_trace():
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    log = logging.getLogger("torch.__trace")
    log.addHandler(handler)
    try:
        split_model()
    finally:
        log.removeHandler(handler)
    (record,) = [r for r in records if "artifact" in r.metadata]
    assert record.metadata["artifact"]["name"] == "fx_net_acc_splitter_finder_events"
    assert json.loads(record.payload)["mul"][1] == "mul: acc_del|user_of_new_cpu_node add"
