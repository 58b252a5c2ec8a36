"""A report's times add up and agree. The tests assert identities, and no timings."""

import dataclasses
import random
import re
import threading
import time
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.profiling import profile_modules
from fxsplit_backend.report import clock, whole_call, words
from fxsplit_backend.report.clock import PLACES, Clock
from fxsplit_backend.runtime.graph import CompiledGraph
from tests.report.samples import Picky, Stack, pieces_of
from tests.report.test_headline import X, recorded

pytestmark = pytest.mark.usefixtures("no_grad")
CUT = {"exclude_ops": ["aten.erf"], "targets": ["openvino"]}


def shares_in(report):
    total, parts = re.search(r"(?m)^Of (.*?): (.*)\.$", str(report)).groups()
    return total, {what: share for share, what in re.findall(r"([<>]?[\d.]+%) (\w+ ?\w*)", parts)}


def assert_adds_up(report):
    spent = report.to_dict()["time"]
    total, shares = shares_in(report)
    assert sum(spent[place] for place in PLACES) == pytest.approx(spent["total"])
    assert min(spent[place] for place in PLACES) >= 0 and total == words.duration(spent["total"])
    plain = [float(share[:-1]) for share in shares.values() if share[0].isdigit()]
    assert sum(plain) == pytest.approx(100) or ">99.9%" in shares.values()
    return spent


def lowered(report):
    return sum(piece["notes"].get("lowering_seconds", 0) for piece in pieces_of(report))


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_figures_of_a_real_run_are_parts_of_one_time(accelerated):
    model = Stack(1)
    fast = torch.compile(model, backend="fxsplit", options=CUT)
    fast = fxsplit.accelerate(model, CUT) if accelerated else fast
    before = time.perf_counter()
    with fxsplit.record() as first:
        start = time.perf_counter()
        fast(X)
        inner = time.perf_counter() - start
    outer = time.perf_counter() - before
    spent = assert_adds_up(first)
    assert inner <= spent["total"] + spent["left_out"] <= outer
    assert sum(graph["trace_seconds"] for graph in spent["graphs"]) == pytest.approx(
        spent["tracing"]
    )
    assert 0 < lowered(first) <= spent["checks"] + 0.001 and spent["engines"] > 0 < spent["host"]
    assert "on engines" in shares_in(first)[1] and "to trace" not in str(first)

    spent = assert_adds_up(later := recorded(fast, (X,)))
    assert (
        spent["tracing"] == 0 < spent["earlier"]["tracing"] == spent["graphs"][0]["trace_seconds"]
    )
    assert spent["earlier"]["lowering"] == pytest.approx(lowered(later))
    assert f"{words.duration(lowered(later))} to lower" in str(later)


@pytest.fixture
def ticks(monkeypatch):
    """The clock stands still but for what a test adds to `now`."""
    fake = types.SimpleNamespace(now=1.0, perf_counter=lambda: fake.now)
    for module in ("report.clock", "report.recording", "runtime.piece"):
        monkeypatch.setattr(f"fxsplit_backend.{module}.time", fake)
    monkeypatch.setattr("fxsplit_backend.verify.check.perf_counter", fake.perf_counter)
    return fake


def test_each_second_goes_to_where_it_was_spent(ticks, monkeypatch):
    class Slow(Picky):
        def lower(self, region):
            ticks.now += 100

            def run(*args):
                ticks.now += 10
                return region.module(*args)

            return run

    def slow_to_read(*args):
        ticks.now += 5000
        return "a text"

    fast = torch.compile(Stack(1), backend="fxsplit", options={"targets": [Slow()]})
    monkeypatch.setattr("fxsplit_backend.report.text.render", lambda *a, **k: slow_to_read())
    with fxsplit.record() as report:
        for _ in range(3):
            fast(X)
            ticks.now += 1
        str(report)
    ticks.now += 7
    spent = report.to_dict()["time"]
    expected = dict.fromkeys(PLACES, 0) | {"engines": 30, "checks": 100, "outside": 3}
    assert {place: spent[place] for place in PLACES} == expected and spent["left_out"] == 5000


def test_the_end_of_a_warm_up_is_not_the_programs_own_code(ticks, monkeypatch):
    def finish(_warm_up):
        ticks.now += 9

    monkeypatch.setattr("fxsplit_backend.serving.warming._WarmUp.finish", finish)
    with fxsplit.record() as report, fxsplit.warm_up():
        pass
    spent = report.to_dict()["time"]
    assert (spent["checks"], spent["outside"]) == (9, 0)


def test_tracing_counts_after_a_reset_and_torch_is_left_as_it_was():
    entry = torch._dynamo.eval_frame._callback_from_stance
    with fxsplit.record() as report:
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(lambda x: x + 1, backend="fxsplit", options={"targets": ["eager"]})(X)
    spent = report.to_dict()["time"]
    first, second = (graph["trace_seconds"] for graph in spent["graphs"])
    assert first > 0 < second and first + second == pytest.approx(spent["tracing"])
    assert torch._dynamo.eval_frame._callback_from_stance is entry


def test_a_profile_reports_a_call_without_its_own_work(ticks):
    class Counted(fxsplit.targets.OpenVINO):
        @property
        def abilities(self):
            def kernel_times(region, calls):
                ticks.now += 1000
                return usual.kernel_times(region, calls)

            usual = super().abilities
            return dataclasses.replace(usual, kernel_times=kernel_times)

    times = profile_modules(Stack(1), X, options={"targets": [Counted()]}, calls=1)
    spent = times.report.to_dict()["time"]
    assert times.kernels and ticks.now > 1000 and spent["total"] == 0
    assert spent["earlier"]["lowering"] == pytest.approx(lowered(times.report))


SPANS = st.recursive(
    st.integers(0, 9),
    lambda inner: st.tuples(st.sampled_from(PLACES[:-1]), st.lists(inner, max_size=4)),
)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(SPANS, max_size=5))
def test_nested_spans_give_each_second_to_the_innermost(spans):
    fake = types.SimpleNamespace(now=0, perf_counter=lambda: fake.now)
    expected = dict.fromkeys(PLACES, 0)

    def run(place, parts):
        for part in parts:
            if isinstance(part, int):
                fake.now += part
                expected[place] += part
            else:
                with watch.span(part[0]):
                    run(*part)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "time", fake)
        with (watch := Clock()).running():
            run("outside", spans)
        assert watch.seconds() == expected | {"own": 0}


def test_threads_times_add_up_and_only_idle_time_is_outside(ticks):
    def work():
        with watch.span("host"):
            ticks.now += 2

    with (watch := Clock()).running():
        with watch.span("engines"):
            (thread := threading.Thread(target=work)).start()
            thread.join()
        ticks.now += 1
    assert [watch.seconds()[place] for place in ("engines", "host", "outside")] == [2, 2, 1]


@settings(max_examples=200, derandomize=True, database=None)
@given(st.lists(st.floats(1, 100), min_size=2, max_size=6))
def test_printed_shares_add_up_to_100(amounts):
    shares = [float(share[:-1]) for share in words.percents(amounts)]
    assert sum(shares) == pytest.approx(100)
    assert shares == pytest.approx([100 * each / sum(amounts) for each in amounts], abs=0.1)


@pytest.fixture
def repeats(monkeypatch):
    """The third call is repeated. Gives, for each repeat, whether a graph ran in it."""
    found, graph_calls = [], []
    usual = CompiledGraph.__call__
    monkeypatch.setattr(CompiledGraph, "__call__", lambda *a: graph_calls.append(0) or usual(*a))

    def timed(function):
        before, result = len(graph_calls), function()
        found.append(len(graph_calls) > before)
        return result, 2e-4 if found[-1] else 1e-4

    monkeypatch.setattr(whole_call, "timed", timed)
    monkeypatch.setattr(whole_call, "_STEADY_CALLS", [3])
    monkeypatch.setattr(whole_call, "_LONGEST_SECONDS", 1e3)
    return found


@pytest.mark.parametrize("kind", [Stack, lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU())])
def test_a_speed_over_eager_is_that_of_whole_calls(kind, repeats):
    model = kind()
    fast = torch.compile(model, backend="fxsplit")
    with fxsplit.record() as outer, fxsplit.record() as report:
        for _ in range(4):
            torch.testing.assert_close(fast(X), model(X))
    assert repeats.count(True) == repeats.count(False) > 0
    assert "200 us, and 100 us in eager: 0.50 times eager's speed, so it is slower" in str(report)
    assert report.to_dict()["advice"][0]["text"].startswith(
        f"Do not compile {type(model).__name__}"
    )
    assert [pieces_of(each)[0]["calls"]["engine"] for each in (outer, report)] == [4, 4]


class Effect(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.seen = effect, []
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        self.effect(self, x)
        return x.sin()


EFFECTS = {
    "a list": lambda self, x: self.seen.append(1),
    "a buffer": lambda self, x: self.count.add_(1),
    "torch's generator": lambda self, x: x.add_(torch.rand(1)),
    "Python's generator": lambda self, x: random.random(),
    "only in eager": lambda self, x: torch.compiler.is_compiling() or self.seen.append(1),
    "a graph break": lambda self, x: print(end=""),
}


@pytest.mark.parametrize("effect", [None, *EFFECTS, "a late hook", "an outer function"])
def test_a_call_with_an_effect_is_never_repeated(effect, repeats):
    def outer(x):
        print(end="")
        return model(x)

    model = Effect(EFFECTS.get(effect, lambda self, x: None))
    fast = torch.compile(outer if effect == "an outer function" else model, backend="fxsplit")
    fast(X.clone())
    if effect == "a late hook":
        model.register_forward_hook(lambda *_: None)
    report = recorded(fast, *[(X.clone(),)] * 4)
    assert pieces_of(report)
    assert bool(repeats) == ("eager's speed" in str(report)) == (effect is None)
