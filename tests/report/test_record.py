import json
import re
import threading

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.report import file
from fxsplit_backend.target import Lowered
from tests.report.samples import Picky, Stack, pieces_of

X = torch.ones(4, 8)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def compiled(model, **options):
    return torch.compile(model, backend="fxsplit", options={"targets": [Picky("erf")], **options})


def untimed(report):
    return {**report, "time": None}


def counts(report):
    return [(piece["calls"]["engine"], piece["calls"]["host"]) for piece in pieces_of(report)]


def test_a_block_counts_its_own_calls_of_a_graph_compiled_before():
    fast = compiled(Stack(1))
    fast(X)
    with fxsplit.record() as outer:
        fast(X)
        with fxsplit.record() as inner:
            fast(X)
    fast(X)
    assert counts(outer) == [(2, 0), (0, 2), (2, 0)]
    assert counts(inner) == [(1, 0), (0, 1), (1, 0)]
    assert outer.to_dict()["graphs"][0]["calls"] == 2


def test_calls_from_threads_are_all_counted():
    fast = compiled(Stack(1))
    fast(X)
    work = torch.no_grad()(lambda: [fast(X) for _ in range(50)])
    with fxsplit.record() as report:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert counts(report)[0] == (200, 0)


def test_a_call_that_the_host_served_has_its_reason():
    class Shy(Picky):
        def lower(self, region):
            def run(x):
                if x.min() < 0:
                    raise fxsplit.Declined("an input is negative")
                return region.module(x)

            return run

    fast = compiled(lambda x: x.sin(), targets=[Shy()])
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning):
        for x in (X, -X, -X):
            fast(x)
    calls = {"engine": 1, "host": 2, "host_reasons": {"an input is negative": 2}}
    assert pieces_of(report)[0]["calls"] == calls
    assert "an input is negative" in str(report)


def test_a_culprit_shows_in_the_new_plan_and_in_the_file(tmp_path):
    class Wrong(Picky):
        def lower(self, region):
            off = "aten.cos" in region.module.code
            return lambda *args: [y + off for y in region.module(*args)]

    fast = compiled(lambda x: x.sin().cos().tan(), targets=[Wrong()], report=tmp_path / "a.json")
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning):
        fast(X)
    assert [piece["nodes"] for piece in pieces_of(report)] == [["sin"], ["cos"], ["tan"]]
    assert re.search("aten.cos.default at .* would join 3 pieces into 1", str(report))
    assert untimed(fxsplit.Report.load(tmp_path / "a.json").to_dict()) == untimed(report.to_dict())


def test_training_shows_a_forward_and_a_backward_graph():
    with torch.enable_grad(), fxsplit.record() as report:
        compiled(Stack(1))(X).sum().backward()
    assert [graph["kind"] for graph in report.to_dict()["graphs"]] == ["forward", "backward"]
    assert "1 forward graph and 1 backward graph" in str(report)


def test_preview_record_and_the_option_tell_the_same_story(tmp_path):
    model = Stack(2)

    def broken(x):
        print(end="")
        x = model(x)
        torch._dynamo.graph_break()
        return x.erf() + 1

    path = tmp_path / "new" / "plan.json"
    previewed = fxsplit.preview(broken, (X,), options={"targets": [Picky("erf")]}).to_dict()
    fast = compiled(broken, report=path)
    with fxsplit.record() as first:
        fast(X)
    assert untimed(json.loads(path.read_text())) == untimed(first.to_dict())
    with fxsplit.record() as later:
        fast(X)
    recorded = untimed(later.to_dict())
    assert recorded == untimed(first.to_dict())
    assert len(recorded["graph_breaks"]) == len(recorded["graphs"]) == 2
    for report in (previewed, recorded):
        del report["origin"]
        for graph in report["graphs"]:
            for piece in graph["pieces"]:
                del piece["calls"]
                piece["notes"].pop("lowering_seconds", None)
                piece["notes"].pop("checks", None)
                piece["notes"].pop("weights compared on each call", None)  # Before torch 2.13.
    assert previewed == recorded


def test_the_file_follows_the_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_ALLOWANCE", 1e6)
    fast = compiled(Stack(1), report=tmp_path / "plan.json")
    for _ in range(3):
        fast(X)
    assert counts(fxsplit.Report.load(tmp_path / "plan.json"))[0] == (3, 0)


def test_counts_that_were_too_dear_to_write_are_written_at_exit(tmp_path, monkeypatch):
    at_exit = []
    monkeypatch.setattr(file, "_ALLOWANCE", 0)
    monkeypatch.setattr(file, "_SHARE", 1e-12)
    monkeypatch.setattr(file.atexit, "register", at_exit.append)
    fast = compiled(Stack(1), report=tmp_path / "plan.json")
    for _ in range(9):
        fast(X)
    assert counts(fxsplit.Report.load(tmp_path / "plan.json"))[0] == (2, 0)
    at_exit[-1]()
    assert counts(fxsplit.Report.load(tmp_path / "plan.json"))[0] == (9, 0)


def test_a_file_that_cannot_be_written_costs_one_warning_and_no_result(tmp_path):
    (tmp_path / "file").touch()
    model = Stack(1)
    fast = compiled(model, report=tmp_path / "file" / "plan.txt")
    with pytest.warns(fxsplit.FxsplitWarning, match="cannot be written") as warned:
        results = [fast(X) for _ in range(3)]
    assert len(warned) == 1
    torch.testing.assert_close(results[-1], model(X))


def test_a_note_stays_with_its_piece_in_every_format():
    class Noted(Lowered):
        def __init__(self, region):
            self.notes, self._module = {"autotune": {"fast-kernel": 0.25}}, region.module

        def __call__(self, *args):
            return self._module(*args)

    class Noting(Picky):
        lower = staticmethod(Noted)

    fast = compiled(Stack(1), targets=[Noting()])
    fast(X)
    with fxsplit.record() as report:
        fast(X)
    assert pieces_of(report)[0]["notes"]["autotune"] == {"fast-kernel": 0.25}
    for rendered in (str(report), report.to_html(), report.to_dot()):
        assert "fast-kernel: 0.25" in rendered
