"""What a long wait prints."""

import io
import logging
import re
import sys
import time
import types

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend import progress
from tests.spies import perceptron

pytestmark = pytest.mark.usefixtures("no_grad")


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


def without_times(lines):
    return [re.sub(r"\d+ s", "N s", line) for line in lines]


def test_a_first_call_a_miss_and_a_kept_trace_each_say_what_why_and_how_long(told):
    model = fxsplit.accelerate(perceptron())
    for x in (torch.randn(3, 8), torch.randn(5, 8), torch.randn(2, 3, 8)):
        model(x)
    fxsplit.accelerate(perceptron())(torch.randn(3, 8))
    first, done, miss, _, *kept = without_times(told())
    assert first == "fxsplit: compiling Sequential (its first call)"
    assert done == "fxsplit: compiling Sequential: done in N s"
    assert re.fullmatch(r"fxsplit: compiling Sequential \(input .*\)", miss)
    assert kept[1:] == ["fxsplit: loading Sequential from the cache: done in N s"]


def test_plain_compile_and_a_warm_up_tell_too(told):
    with fxsplit.warm_up():
        torch.compile(perceptron(), backend="fxsplit")(torch.randn(3, 8))
    assert told()[::2][:3] == [
        "fxsplit: compiling Sequential (its first call)",
        "fxsplit: building _run_on_acc_0 on openvino (its first call)",
        "fxsplit: finishing the warm-up",
    ]


@pytest.mark.parametrize("kind", [Terminal, Cell])
def test_a_terminal_or_a_notebook_sees_the_time_go_by(kind, told, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", screen := kind())
    with (
        progress.waiting("compiling Net", "its first call", is_shown=True),
        progress.waiting("building a piece", is_shown=True) as stage,
    ):
        stage.remarks.append("A remark")
        deadline = time.monotonic() + 30
        while "building" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.02)
    head, line, rest = screen.getvalue().split("\n")
    _, *ticks, last = without_times(line.split("\r"))
    assert (head, rest) == ("fxsplit: compiling Net (its first call)", "")
    assert "fxsplit: N s, building a piece" in ticks
    assert last.rstrip() == "fxsplit: done in N s. A remark"
    assert not told() and not capsys.readouterr().out


def test_a_stand_in_for_stderr_needs_only_write(told, monkeypatch):
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=len))
    with progress.waiting("compiling Net", is_shown=True):
        pass
    assert len(told()) == 2


def test_a_short_wait_is_silent_and_one_that_is_cut_short_says_so(caplog):
    with progress.waiting("compiling Quick", is_shown=True):
        pass
    with (
        pytest.raises(KeyboardInterrupt),
        progress.waiting("compiling Slow", is_shown=True, so_far=30),
    ):
        raise KeyboardInterrupt
    assert without_times(caplog.messages) == [
        "fxsplit: compiling Slow",
        "fxsplit: compiling Slow: stopped after N s",
    ]


@pytest.mark.parametrize("switch", ["option", "logger"])
def test_it_can_be_turned_off(switch, told, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    options = {"progress": switch != "option"}
    with (
        caplog.at_level(
            logging.ERROR if switch == "logger" else logging.WARNING, progress.__name__
        ),
        fxsplit.warm_up(),
    ):
        fxsplit.accelerate(perceptron(), options)(torch.randn(3, 8))
        torch.compile(perceptron(), backend="fxsplit", options=options)(torch.randn(3, 8))
    assert not told() and not screen.getvalue()
