"""Changing shapes, and what happens when an engine fails."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OpenVINO
from tests.spies import assert_equals_eager, compiled, perceptron, pieces, served

X = torch.linspace(-1, 1, 16).view(2, 8)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def test_twenty_shapes_all_run_on_the_engine_in_no_more_graphs_than_dynamo_needs():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Softmax(1)).eval()
    batches = [torch.randint(9, (batch, n)) for batch in (2, 1, 3, 8) for n in (5, 9, 2, 16, 7)]
    graphs = []
    counting = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for ids in batches:
        counting(ids)
    torch.compiler.reset()
    fast = torch.compile(model, backend="fxsplit")
    with fxsplit.record() as report:
        for ids in batches:
            assert_equals_eager(fast, model, ids)
    assert len(report.to_dict()["graphs"]) <= len(graphs)
    assert served(report) == (20, 0)
    assert {piece["target"] for piece in pieces(report)} == {"openvino"}


class NoTanh(OpenVINO):
    def lower(self, region):
        if tanhs := region.module.graph.find_nodes(
            op="call_function", target=torch.ops.aten.tanh.default
        ):
            tanhs[0].target = torch.ops.aten.sin.default
            region.module.recompile()
            raise RuntimeError("the tanh unit is on fire")
        return super().lower(region)


def sandwich(x):
    return (x * 2).tanh() + 1


@pytest.mark.parametrize("verify", [True, False])
def test_a_piece_that_fails_to_lower_warns_once_and_runs_untouched_on_the_host(verify):
    fast = compiled(sandwich, NoTanh(), verify=verify)
    with pytest.warns(fxsplit.FxsplitWarning) as warned:
        for _ in range(3):
            assert_equals_eager(fast, sandwich, X)
    (message,) = (str(warning.message) for warning in warned)
    assert re.search(rf"on fire.*test_piece.py:{sandwich.__code__.co_firstlineno + 1}", message)


def test_a_fault_is_reported_although_a_later_piece_of_the_call_raises():
    fast = compiled(lambda x, i: sandwich(x)[i], NoTanh(), exclude_ops="aten.index")
    with pytest.warns(fxsplit.FxsplitWarning, match="on fire"), pytest.raises(IndexError):
        fast(X, torch.tensor([5]))


def test_on_error_raise_raises_on_every_call():
    fast = compiled(sandwich, NoTanh(), on_error="raise")
    for _ in range(2):
        with pytest.raises(fxsplit.FxsplitError, match="on fire"):
            fast(X)


def assert_each_piece_counts(report, calls):
    counts = [piece["calls"]["engine"] + piece["calls"]["host"] for piece in pieces(report)]
    assert counts == [calls] * len(counts)


@pytest.mark.filterwarnings("ignore:.*on fire")
@pytest.mark.parametrize("verify", [True, False])
def test_each_call_counts_once_for_each_piece_across_evictions(verify):
    def program(x):
        return sandwich(sandwich(x).cos()).cos() * 3

    fast = compiled(program, NoTanh(), exclude_ops="aten.cos", verify=verify)
    with fxsplit.record() as report:
        for _ in range(3):
            assert_equals_eager(fast, program, X)
    assert_each_piece_counts(report, 3)
    assert served(report)[0] > 0


@pytest.mark.filterwarnings("ignore:.*on fire")
def test_calls_that_wait_for_an_eviction_are_counted():
    arrived = threading.Barrier(3)

    @torch.library.custom_op("test_piece::meet", mutates_args=())
    def meet(x: torch.Tensor) -> torch.Tensor:
        arrived.wait(60)
        return x.clone()

    meet.register_fake(torch.empty_like)
    fast = compiled(lambda x: sandwich(meet(x)), NoTanh())
    with fxsplit.record() as report, ThreadPoolExecutor(3) as pool:
        for result in pool.map(fast, [X] * 3):
            torch.testing.assert_close(result, sandwich(X))
    assert_each_piece_counts(report, 3)


@pytest.mark.parametrize("bad_call", [0, 1])
def test_a_bad_input_raises_eagers_error_with_no_warning_and_the_engine_stays_on(bad_call):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Tanh()).eval()
    fast, good = compiled(model), torch.tensor([1, 2])
    with fxsplit.record() as report:
        for call in range(3):
            if call != bad_call:
                assert_equals_eager(fast, model, good)
                continue
            with pytest.raises(IndexError, match="index out of range") as raised:
                fast(good + 8)
            assert raised.value.__context__ is None
    assert served(report) == (2, 0)


class Flaky(OpenVINO):
    """Raises on its second call."""

    def lower(self, region):
        engine, calls = super().lower(region), iter(range(100))

        def run(*args):
            if next(calls) == 1:
                raise MemoryError("the device is full")
            return engine(*args)

        return run


def test_a_call_on_which_the_engine_raises_goes_to_the_host_alone():
    fast = compiled(model := perceptron(), Flaky())
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning, match="device is full"):
        for _ in range(3):
            assert_equals_eager(fast, model, X)
    assert served(report) == (2, 1)


def test_with_on_error_raise_the_engines_error_reaches_the_caller():
    fast = compiled(model := perceptron(), Flaky(), on_error="raise")
    fast(X)
    with pytest.raises(fxsplit.FxsplitError, match="device is full"):
        fast(X)
    assert_equals_eager(fast, model, X)


def test_a_weight_written_during_the_check_is_not_blamed_on_the_engine():
    model, writes = perceptron(), [torch.ones(8)]

    class Raced(OpenVINO):
        def lower(self, region):
            engine = super().lower(region)

            def run(*args):
                if not writes:
                    return engine(*args)
                model[0].bias.add_(writes[0])  # As another thread might.
                results = engine(*args)
                model[0].bias.sub_(writes.pop())
                return results

            return run

    fast = compiled(model, Raced(), freeze_weights=False)
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning, match="was written"):
        for _ in range(2):
            assert_equals_eager(fast, model, X)
    assert served(report) == (1, 1)


def test_a_target_may_trace_while_other_threads_serve():
    other = compiled(sandwich)
    other(X)

    class Traces(OpenVINO):
        def lower(self, region):
            def traced(x):
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(torch.no_grad()(other), X).result(60)
                return x

            torch.fx.symbolic_trace(traced)
            return super().lower(region)

    assert_equals_eager(compiled(model := perceptron(), Traces(), on_error="raise"), model, X)
