"""What gets frozen, and how often. That no weight is stale is in the conformance suite."""

import copy
import ctypes
import gc
import io
import os
import weakref

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import _torch
from fxsplit_backend.weights.snapshot import Snapshots
from fxsplit_backend.weights.watch import WeightWatch
from tests.spies import Spy, assert_equals_eager, compiled, perceptron, served

X = torch.linspace(-1, 1, 16).view(2, 8)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def watched(model, **options):
    """The target, and a function that checks one call."""
    spy = Spy()
    fast = compiled(model, spy, **options)
    return spy, lambda x=X: assert_equals_eager(fast, model, x)


def test_one_change_is_frozen_again():
    spy, check = watched(model := perceptron())
    check()
    model.load_state_dict(perceptron().state_dict())
    check()
    check()
    assert spy.frozen == [4, 4]


CHANGES = {
    "data": lambda layer, kept: layer.bias.data.add_(1),
    "numpy": lambda layer, kept: layer.bias.detach().numpy().fill(len(kept)),
    "parameter": lambda layer, kept: setattr(layer, "bias", nn.Parameter(torch.randn(8))),
    "kept data": lambda layer, kept: setattr(layer.bias, "data", kept[-1]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_weight_that_keeps_changing_becomes_an_input_and_the_rest_stay_frozen(change):
    spy, check = watched(model := perceptron())
    kept = []
    with fxsplit.record() as report:
        for _ in range(600):
            check()
            kept.append(torch.randn(8))
            change(model[0], kept)
    assert spy.frozen == [4, 4, 3]
    assert served(report) == (600, 0)


def test_a_weight_that_settles_is_frozen_again():
    spy, check = watched(model := perceptron())
    for _ in range(3):
        check()
        model[0].bias.add_(1)
    for _ in range(1000):
        check()
    model[0].bias.data.add_(1)
    check()
    assert spy.frozen[:4] == [4, 4, 3, 4]


def test_a_changing_instance_leaves_a_still_one_frozen():
    spy, teacher, student = Spy(), perceptron(), perceptron()
    pairs = [(compiled(model, spy), model) for model in (teacher, student)]
    for _ in range(6):
        for fast, model in pairs:
            assert_equals_eager(fast, model, X)
        student.load_state_dict(perceptron().state_dict())
    assert spy.frozen == [4, 4, 4, 0]


def test_reading_weights_lowers_nothing_again():
    spy, check = watched(model := perceptron())
    for read in (
        lambda: torch.save(model, io.BytesIO()),
        lambda: safetensors.torch.save(model.state_dict()),
        lambda: copy.deepcopy(model),
        lambda: model[0].weight.data_ptr(),
    ):
        check()
        read()
    check()
    assert spy.frozen == [4]


def test_all_graphs_and_the_model_share_one_copy_of_each_weight():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)).eval()
    spy, check = watched(model)
    for batch in (1, 2, 3):
        check(torch.randn(batch, 2, 9))
    own = {_torch.address(weight) for weight in model.state_dict().values() if weight.dim()}
    assert list(map(set, spy.lowered)) == [own, own]


def test_freeze_weights_false_leaves_weights_alone():
    spy, check = watched(model := perceptron(), freeze_weights=False)
    address = _torch.address(model[0].bias)
    for _ in range(3):
        check()
        model[0].bias.add_(1)
    assert spy.frozen == [0]
    assert _torch.address(model[0].bias) == address


def _saved(model, path):
    torch.save(model.state_dict(), path)
    return path


LOADERS = {
    "torch.load": lambda model, path: torch.load(_saved(model, path)),
    "mmap": lambda model, path: torch.load(_saved(model, path), mmap=True),
    "safetensors": lambda model, path: (
        safetensors.torch.save_file(model.state_dict(), path) or safetensors.torch.load_file(path)
    ),
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_a_loaded_checkpoint_is_frozen_and_can_be_written(load, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    model.load_state_dict(load(model, tmp_path / "weights"), assign=True)
    spy, check = watched(model)
    check()
    model[0].weight.data.mul_(2)
    model[1].running_mean.add_(1)
    check()
    assert spy.frozen == [6, 6]


def test_a_transformers_checkpoint_with_tied_weights_is_frozen_whole(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=50, use_cache=False)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    spy, check = watched(lambda ids: model(ids).logits)
    check(torch.tensor([[1, 2, 3]]))
    model.lm_head.weight.data.mul_(2)
    check(torch.tensor([[1, 2, 3]]))
    assert spy.frozen == [len(list(model.parameters()))] * 2
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="needs Linux's page map")
@pytest.mark.parametrize("written", [False, True])
def test_a_checkpoints_pages_are_released_unless_they_were_written(written, tmp_path):
    path = tmp_path / "weights"
    torch.save({"weight": torch.ones(1 << 20), "unused": torch.ones(1)}, path)
    checkpoint = torch.load(path, mmap=True)
    weight = checkpoint.pop("weight")
    if written:
        weight[5000] += 1
    reader = ctypes.c_float.from_address(weight.data_ptr() + 4 * 5000)
    Snapshots().take(weight)
    [resident] = [m.rss for m in psutil.Process().memory_maps() if m.path == str(path)]
    assert (resident > weight.nbytes / 2) == written
    assert reader.value == weight[5000] == 1 + written


def _viewed(layer):
    return layer.weight.detach().numpy()


def _from_numpy(layer):
    array = np.ones(layer.weight.shape, np.float32)
    layer.weight.data = torch.from_numpy(array)
    return array


def _shared(layer):
    return layer.weight.share_memory_().data


@pytest.mark.parametrize("expose", [_viewed, _from_numpy, _shared])
def test_a_weight_that_others_can_write_stays_an_input(expose):
    model = perceptron()
    outside = expose(model[0])
    spy, check = watched(model)
    for _ in range(300):
        check()
        outside[0] += 0.01
    assert spy.frozen == [3]
    torch.testing.assert_close(model[0].weight, torch.as_tensor(outside))


@pytest.mark.parametrize("expose", [_viewed, _shared])
def test_a_weight_that_is_exposed_after_freezing_becomes_an_input(expose):
    spy, check = watched(model := perceptron())
    check()
    outside = expose(model[0])
    for _ in range(3):
        check()
        outside[0] += 1
    assert spy.frozen == [4, 3]


def test_large_weights_that_cannot_be_frozen_get_one_warning():
    _, check = watched(nn.Linear(8, 40_000).share_memory())
    with pytest.warns(fxsplit.FxsplitWarning, match="shared memory") as warned:
        check()
        check()
    assert len(warned) == 1


def test_an_instances_engine_is_freed_with_it_while_the_graph_lives():
    engines = weakref.WeakSet()

    class Tracked(Spy):
        def lower(self, region):
            engine = super().lower(region)
            engines.add(wrapper := lambda *args: engine(*args))
            return wrapper

    target, first, second = Tracked(), perceptron(), perceptron()
    compiled(first, target)(X)
    compiled(second, target)(X)
    assert len(engines) == 2
    del second
    gc.collect()
    assert len(engines) == 1


def test_a_weight_that_moves_on_every_call_is_not_compared_for_ever():
    watch, args = WeightWatch([0, 1]), [torch.ones(3), torch.ones(3)]
    for _ in range(40):
        binding = watch.find(args) or watch.add(args, Snapshots(), "a piece")
        args[0].data_ptr()
    assert list(binding.frozen) == [1]


def _swap(args, i):
    args[i].data, args[1 - i].data = args[1 - i].data, args[i].data


EVENTS = [
    lambda args, i: None,
    lambda args, i: args[i].add_(1),
    lambda args, i: args[i].data.add_(1),
    lambda args, i: args[i].numpy().__iadd__(1),
    lambda args, i: args[i].data_ptr(),
    lambda args, i: args[i].share_memory_(),
    lambda args, i: setattr(args[i], "data", args[i] + 1),
    lambda args, i: args.__setitem__(i, args[i] + 1),
    lambda args, i: args.__setitem__(i, args[1 - i]),
    _swap,
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.booleans(), st.booleans()), max_size=25))
def test_the_chosen_binding_always_holds_the_calls_weights(history):
    watch, lowered = WeightWatch([0, 1]), {}
    instances = [[torch.randn(3), torch.randn(3)] for _ in range(2)]
    for event, instance, weight in history:
        event(instances[instance], int(weight))
        for args in instances:
            binding = watch.find(args) or watch.add(args, Snapshots(), "a piece")
            constants = lowered.setdefault(binding, {i: args[i].clone() for i in binding.frozen})
            assert all(args[i].equal(constant) for i, constant in constants.items())
