"""Weights that something can write through a pointer which it already has."""

import ctypes
import gc
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.weights import exposure, snapshot
from tests.spies import Spy, assert_equals_eager, compiled, perceptron, pieces, served
from tests.weights.marks import needs_marks

pytestmark = pytest.mark.usefixtures("no_grad", "no_samples")

X = torch.linspace(-1, 1, 16).view(2, 8)
COMPARED = "weights compared on each call"


def _from_numpy(weight):
    array = np.ones(weight.shape, np.float32)
    weight.data = torch.from_numpy(array)
    return array


def _from_dlpack(weight):
    array = np.ones(weight.shape, np.float32)
    weight.data = torch.from_dlpack(array)
    return array


def _from_a_view_of_an_array(weight):
    array = np.ones(weight.numel(), np.float32)
    weight.data = torch.from_numpy(array.reshape(weight.shape))
    return array


def _from_a_buffer(weight, wrap=lambda buffer: buffer):
    buffer = bytearray(weight.nbytes)
    weight.data = torch.frombuffer(wrap(buffer), dtype=weight.dtype).view(weight.shape)
    return np.frombuffer(buffer, np.float32)


def _from_a_slice(weight):
    whole = torch.ones(2 * weight.numel())
    weight.data = torch.empty(0).set_(whole.untyped_storage()[: weight.nbytes]).view(weight.shape)
    return whole


def _kept_and_exported(weight):
    weight.kept = weight.detach()
    return torch.from_dlpack(weight.kept)


#: Each returns something whose first item is in the weight.
EXPOSURES = {
    "numpy view": lambda w: w.detach().numpy(),
    "dlpack of an alias": lambda w: torch.from_dlpack(w.detach()),
    "dlpack of a kept alias": _kept_and_exported,
    "dlpack of a row": lambda w: torch.from_dlpack(w.data[0]),
    "dlpack of itself": lambda w: torch.from_dlpack(w.requires_grad_(False)),
    "tensor on a slice": lambda w: torch.empty(0).set_(w.untyped_storage()[:16]),
    "from numpy": _from_numpy,
    "from a view of an array": _from_a_view_of_an_array,
    "from a buffer": _from_a_buffer,
    "from a view of a buffer": lambda w: _from_a_buffer(w, memoryview),
    "from dlpack": _from_dlpack,
    "from a slice": _from_a_slice,
    "shared": lambda w: w.share_memory_().detach().numpy(),
}


@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("expose", EXPOSURES.values(), ids=EXPOSURES)
def test_the_next_call_sees_a_write_through_an_earlier_pointer(expose, early):
    fast = compiled(model := perceptron(), spy := Spy(), verify=False)
    if not early:
        fast(X)
    outside = expose(model[0].weight)
    with fxsplit.record() as report:
        for _ in range(3):
            assert_equals_eager(fast, model, X)
        assert spy.frozen[-1] == 4 and COMPARED in report.to_text(full=True)
        before = model(X)
        outside[0] += 1
        assert not model(X).equal(before)
        assert_equals_eager(fast, model, X)
    assert served(report) == (4, 0)


@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
def test_the_next_call_sees_a_write_through_a_slice_of_the_storage(early):
    fast = compiled(model := perceptron(), verify=False)
    if not early:
        fast(X)
    part = model[0].weight.untyped_storage()[:32]
    with fxsplit.record() as report:
        fast(X)
        part.fill_(0)
        assert_equals_eager(fast, model, X)
    assert served(report) == (2, 0)


def test_an_array_of_a_mapped_checkpoint_is_found(tmp_path):
    safetensors.torch.save_file((model := perceptron()).state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    array, fast = model[0].weight.detach().numpy(), compiled(model, verify=False)
    fast(X)
    array += 1
    assert_equals_eager(fast, model, X)


def test_a_private_memmap_is_not_taken_for_a_checkpoint(tmp_path):
    np.save(tmp_path / "bias.npy", np.ones(8, np.float32))
    array, model = np.load(tmp_path / "bias.npy", mmap_mode="c"), perceptron()
    model[0].bias.data = torch.from_numpy(array)
    with fxsplit.record() as report:
        (fast := compiled(model, verify=False))(X)
        array += 1
        assert_equals_eager(fast, model, X)
    assert (model[0].bias == 2).all() and served(report) == (2, 0)


def test_an_array_is_found_among_objects_that_the_collector_has_frozen():
    fast = compiled(model := perceptron(), verify=False)
    array = model[0].weight.detach().numpy()
    gc.freeze()
    try:
        fast(X)
        array += 1
        assert_equals_eager(fast, model, X)
    finally:
        gc.unfreeze()


def _autograd_graph(model):
    with torch.enable_grad():
        return model(X)


HARMLESS = {
    "state dict": lambda model: model.state_dict(),
    "rows": lambda model: list(model[0].weight),
    "autograd graph": _autograd_graph,
    "state dict that numpy has seen": lambda model: [
        t for t in model.state_dict().values() if t.numpy().size
    ],
}


@needs_marks
@pytest.mark.parametrize("hold", HARMLESS.values(), ids=HARMLESS)
def test_a_holder_without_a_pointer_costs_nothing(hold, digests):
    fast = compiled(model := perceptron(), spy := Spy())
    _held = hold(model)
    fast(X)
    digests.clear()
    assert_equals_eager(fast, model, X)
    assert not digests and spy.frozen == [4]


@needs_marks
def test_a_weight_is_compared_only_while_its_array_lives(digests):
    fast = compiled(model := perceptron(), spy := Spy())
    array = model[0].weight.detach().numpy()
    with fxsplit.record() as report:
        fast(X)
        digests.clear()
        fast(X)
        assert digests == [64]
        del array
        fast(X)
        digests.clear()
        fast(X)
    assert not digests and spy.frozen == [4] and COMPARED not in pieces(report)[0]["notes"]


@needs_marks
def test_a_pointer_that_is_taken_on_every_call_costs_no_search_on_every_call(monkeypatch):
    searches, search = [], exposure.aliased
    monkeypatch.setattr(exposure, "aliased", lambda ws: searches.append(1) or search(ws))
    fast = compiled(model := perceptron(), spy := Spy())
    kept = model.state_dict()
    fast(X)
    monkeypatch.setattr(snapshot, "SETTLING_SECONDS", 1000)
    for _ in range(20):
        kept["0.weight"].data_ptr()
        assert_equals_eager(fast, model, X)
    assert len(searches) == 1 and spy.frozen == [4]


@needs_marks
def test_large_weights_that_are_compared_get_one_warning():
    fast = compiled(nn.Linear(8, 40_000).share_memory())
    with pytest.warns(fxsplit.FxsplitWarning, match="shared memory") as warned:
        fast(X)
        fast(X)
        fast(X)
    assert len(warned) == 1


@needs_marks
def test_another_instance_does_not_erase_the_note():
    exposed, other, spy = perceptron().share_memory(), perceptron(), Spy()
    with fxsplit.record() as report:
        for model in (exposed, exposed, other, other):
            assert_equals_eager(compiled(model, spy), model, X)
    [piece] = pieces(report)
    assert "shared memory" in piece["notes"][COMPARED]


@needs_marks
def test_an_export_to_onnx_leaves_the_weights_frozen():
    """With three axes, the exported program keeps a transposed array of each weight."""
    pytest.importorskip("onnxscript")
    fast, x = compiled(model := perceptron(256), spy := Spy()), X[None]
    fast(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(model, (x,), verbose=False)
    with fxsplit.record() as report:
        assert_equals_eager(fast, model, x)
    assert "NumPy array" in pieces(report)[0]["notes"][COMPARED] and served(report) == (1, 0)
    assert spy.frozen == [4] and program.model.graph.initializers


@needs_marks
def test_a_check_finds_a_write_through_a_raw_pointer_and_spares_the_engine():
    model = perceptron()
    first = ctypes.c_float.from_address(model[2].bias.data_ptr())
    fast = compiled(model)
    with fxsplit.record() as report:
        fast(torch.zeros_like(X))  # The first call that is not flat is checked too.
        first.value += 1
        with pytest.warns(fxsplit.FxsplitWarning, match="pointer that torch does not know of"):
            assert_equals_eager(fast, model, X)
        for _ in range(20):
            assert_equals_eager(fast, model, X)
        first.value += 1
        assert_equals_eager(fast, model, X)
    assert served(report) == (22, 1)
