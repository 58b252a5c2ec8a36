"""A whole weight that is overwritten through a kept pointer shows in the next call."""

import ctypes
import mmap

import numpy as np
import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.weights import samples
from fxsplit_backend.weights.samples import Samples
from tests.spies import Spy, assert_equals_eager, compiled, perceptron, served

pytestmark = pytest.mark.usefixtures("no_grad")

X = torch.linspace(-1, 1, 16).view(2, 8)


def overwrite(pointer, values):
    ctypes.memmove(pointer, values.data_ptr(), values.nbytes)


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("name", ["0.weight", "2.bias"])
def test_the_next_call_sees_a_weight_that_was_overwritten(name, target):
    fast = compiled(model := perceptron(300), target, verify=False)
    weight = model.get_parameter(name)
    pointer = weight.data_ptr()
    with fxsplit.record() as report:
        for _ in range(3):
            for _ in range(3):
                assert_equals_eager(fast, model, X)
            overwrite(pointer, torch.randn_like(weight))
        assert_equals_eager(fast, model, X)
    assert served(report) == (10, 0)


def test_once_a_pointer_has_shown_each_write_through_it_does():
    fast = compiled(model := perceptron(300), spy := Spy(), verify=False)
    pointer = model[2].weight.data_ptr()
    fast(X)
    overwrite(pointer, torch.randn(4, 300))
    for _ in range(3):
        assert_equals_eager(fast, model, X)
    overwrite(pointer + 4 * 501, torch.tensor([50.0]))
    assert_equals_eager(fast, model, X)
    assert len(spy.frozen) == 3


def test_each_graph_that_has_the_weight_sees_it():
    model = nn.Linear(8, 300)
    pointer, fast = model.weight.data_ptr(), compiled(model, verify=False)
    with fxsplit.record() as report:
        for _ in range(2):
            for x in (X, X[None], X, X[None]):
                assert_equals_eager(fast, model, x)
            overwrite(pointer, torch.randn(300, 8))
    assert served(report) == (8, 0)


def _lone(value):
    weight = torch.zeros(300, 200)
    weight[123, 45] = value
    return weight


WEIGHTS = {
    "dense": lambda: torch.randn(300, 200),
    "pruned": lambda: torch.randn(300, 200) * (torch.rand(300, 200) < 0.01),
    "negative where not zero": lambda: -torch.rand(300, 200) * (torch.rand(300, 200) < 0.01),
    "one positive element": lambda: _lone(2),
    "one negative element": lambda: _lone(-2),
    "identity": lambda: torch.eye(300),
    "causal mask": lambda: torch.ones(300, 300).tril().bool(),
    "zeros": lambda: torch.zeros(1000),
    "ones": lambda: torch.ones(1000),
    "scalar": lambda: torch.tensor(2.0),
    "three bytes": lambda: torch.tensor([0, 1, 2, 3], dtype=torch.int8)[1:],
    "bfloat16": lambda: torch.randn(300, 200).bfloat16(),
    "complex": lambda: torch.randn(30, 20, dtype=torch.complex128),
    "transposed": lambda: torch.randn(300, 200).T,
    "a column": lambda: torch.randn(300, 200)[:, 77],
    "channels last": lambda: torch.randn(8, 9, 3, 3).to(memory_format=torch.channels_last),
}
WRITES = [lambda w: w * 2, lambda w: w * 0, torch.ones_like, lambda w: w + 1]


@pytest.fixture(params=["cpu", "as on a gpu"])
def sample(request, monkeypatch):
    def sample(weights):
        if request.param != "cpu":
            monkeypatch.setattr(samples, "_OnTheCpu", lambda at: samples._OnADevice(at, weights))
        return Samples(weights)

    return sample


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
def test_samples_show_a_write_to_all_of_a_weight_of_any_kind(make, sample):
    for write in WRITES:
        weight, other = make(), torch.randn(5)
        taken = sample({2: other, 4: torch.empty(0, 3), 7: weight})
        assert not taken.changed()
        before = weight.clone()
        weight.copy_(write(weight))
        assert taken.changed() == {7} or weight.equal(before)


def test_samples_take_in_nothing_of_a_neighbour(sample):
    whole = torch.randn(40)
    taken = sample({0: whole[3:6], 1: whole[9:30]})
    for part in (whole[:3], whole[6:9], whole[30:]):
        part += 1
    assert not taken.changed()


@pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")
def test_samples_read_no_page_beside_a_weight():
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
    for page in (0, 2):
        start = ctypes.c_void_p(pages.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    middle = torch.from_numpy(pages[mmap.PAGESIZE : 2 * mmap.PAGESIZE])
    del pages  # A failure would print it.
    taken = Samples({0: middle[:1], 1: middle[-1:]})
    middle[-1] = 1
    assert taken.changed() == {1}
