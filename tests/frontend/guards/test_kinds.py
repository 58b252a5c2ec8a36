"""Our verdicts are Dynamo's, for each kind of guard that it has."""

import pytest
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext

import fxsplit_backend as fxsplit
from fxsplit_backend import backend
from fxsplit_backend._torch import guards
from fxsplit_backend.frontend.guards import kinds, reads
from tests.frontend.guards.models import Model, X, assert_right, warm
from tests.frontend.guards.oracle.trial import run

#: Dynamo evaluates these on each call, and a trace that has one is not saved.
LEFT_TO_DYNAMO = {
    *("NN_MODULE", "DISPATCH_KEY_SET_MATCH", "COUNT_ITERATOR_MATCH", "CURRENT_STREAM_MATCH"),
    *("TENSOR_SUBCLASS_METADATA_MATCH", "DTENSOR_SPEC_MATCH", "COW_TENSOR_MATCH"),
    *("OPAQUE_OBJ_GUARD_FN_MATCH", "FAKE_SCRIPT_TYPE_MATCH"),
    *("FUNCTION_CODE_MATCH", "NATIVE_METHOD_MATCH"),  # Only torch's own way of saving makes these.
}


def test_each_kind_of_guard_in_this_torch_has_been_decided_on():
    assert not guards.KINDS - kinds.COMPARABLE - LEFT_TO_DYNAMO
    assert reads.WATCHED <= kinds.COMPARABLE and "TENSOR_MATCH" in guards.KINDS


def test_a_new_kind_of_guard_is_evaluated_and_its_trace_is_not_saved(monkeypatch, file):
    verdict, assemble = [True], backend.assemble

    def NEW_MATCH(builder, guard):
        builder.add_python_lambda_leaf_guard_to_root(["holds[0]"], ["new"], {"holds": verdict})

    def guarding(captured):
        guard = LocalSource("self").make_guard(GuardBuilder.NEW_MATCH)
        TracingContext.get().guards_context.dynamo_guards.add(guard)
        return assemble(captured)

    monkeypatch.setattr(GuardBuilder, "NEW_MATCH", NEW_MATCH, raising=False)
    monkeypatch.setattr(backend, "assemble", guarding)
    assert_right(model := warm(Model(), on_miss="raise"))
    verdict[0] = False
    with pytest.raises(fxsplit.FxsplitError, match="No graph of Model fits"):
        model(X)
    with pytest.warns(fxsplit.FxsplitWarning, match="not saved.*NEW_MATCH"):
        fxsplit.save(model, file)


@pytest.mark.parametrize("seed", range(3))
def test_a_trace_is_reused_exactly_when_dynamos_guards_hold(seed, file):
    counts = run(seed, file, new=55, serving=30, loaded=9)
    assert len(counts) == 6  # Both verdicts came up each time.


def test_the_generated_test_finds_a_watch_that_misses_changes(monkeypatch, file):
    monkeypatch.setattr("fxsplit_backend.frontend.guards.watch.Watch.is_current", lambda self: True)
    with pytest.raises(AssertionError, match="reused although Dynamo's guards fail"):
        run(0, file, new=80, serving=0, loaded=0)


def test_the_generated_test_finds_reads_that_miss_changes(monkeypatch, file):
    monkeypatch.setattr(reads.Reads, "difference", lambda self, model: None)
    with pytest.raises(AssertionError, match=r"serving.*reused although Dynamo's guards fail"):
        run(0, file, new=0, serving=30, loaded=0)
