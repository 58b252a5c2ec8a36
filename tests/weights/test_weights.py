"""What gets frozen, and how often. That no weight is stale is in the conformance suite."""

import copy
import ctypes
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import _torch
from fxsplit_backend._torch import marks
from fxsplit_backend.targets import OpenVINO
from fxsplit_backend.weights.notes import WeightNotes
from fxsplit_backend.weights.watch import WeightWatch
from tests.spies import Spy, assert_equals_eager, compiled, perceptron, pieces, served
from tests.weights.marks import needs_marks

pytestmark = pytest.mark.usefixtures("no_grad", "no_samples")

X = torch.linspace(-1, 1, 16).view(2, 8)
COMPARED = "weights compared on each call"


def watched(model, **options):
    """The target, and a function that checks one call."""
    spy = Spy()
    fast = compiled(model, spy, **options)
    return spy, lambda x=X: assert_equals_eager(fast, model, x)


def is_marked(weight):
    return (mark := marks.mark_of(weight.untyped_storage())) is not None and mark.is_on()


@needs_marks
def test_torchs_hook_is_found():
    assert marks.hook_fields() is not None


@needs_marks
def test_weights_that_are_still_are_not_read_again(digests):
    _, check = watched(perceptron())
    check()
    digests.clear()
    for _ in range(100):
        check()
    assert not digests


def test_without_the_hook_digests_decide_and_no_storage_is_touched(monkeypatch, digests, tmp_path):
    monkeypatch.setattr(marks, "hook_fields", lambda: None)  # As up to torch 2.12.
    model = perceptron(40_000)
    model.load_state_dict(LOADERS["safetensors"](model, tmp_path / "weights"), assign=True)
    addresses = list(map(_torch.address, model.parameters()))
    spy, check = watched(model, verify=False)
    with fxsplit.record() as report:
        check()
        digests.clear()
        check()
        assert len(digests) == 4
        assert list(map(_torch.address, model.parameters())) == addresses
        assert not any(map(torch._C._is_cow_tensor, model.parameters()))
        model[2].bias.data[1] += 1
        check()
        check()
    assert spy.frozen == [4, 4] and "2.13" in pieces(report)[0]["notes"][COMPARED]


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
    assert "it keeps changing" in pieces(report)[0]["notes"]["weights taken as inputs"]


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
        lambda: model.load_state_dict(copy.deepcopy(model.state_dict())),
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
    for _ in range(3):
        check()
        model[0].bias.add_(1)
    check()
    assert spy.frozen == [0]
    assert not is_marked(model[0].bias)


def _saved(model, path):
    torch.save(model.state_dict(), path)
    return path


def _read(model, path):
    """As transformers does on Windows."""
    safetensors.torch.save_file(model.state_dict(), path)
    with safetensors.safe_open(path, framework="pt", backend="pread") as file:
        return {name: file.get_slice(name)[...] for name in model.state_dict()}


def _arrays(model, path):
    arrays = {name: t.flatten().clone().numpy().copy() for name, t in model.state_dict().items()}
    return {k: torch.from_numpy(arrays[k].reshape(t.shape)) for k, t in model.state_dict().items()}


LOADERS = {
    "bytes": lambda model, path: safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    "pread": _read,
    "arrays": _arrays,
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


@needs_marks
@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_a_loaded_checkpoint_is_not_read_on_each_call(load, tmp_path, digests):
    model = perceptron()
    model.load_state_dict(load(model, tmp_path / "weights"), assign=True)
    _, check = watched(model)
    check()
    digests.clear()
    check()
    assert not digests


@pytest.mark.parametrize("disable_mmap", [False, True])
def test_a_transformers_checkpoint_with_tied_weights_is_frozen_whole(
    disable_mmap, tmp_path, digests
):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=50, use_cache=False)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, disable_mmap=disable_mmap)
    spy, check = watched(lambda ids: model(ids).logits)
    check(torch.tensor([[1, 2, 3]]))
    digests.clear()
    check(torch.tensor([[1, 2, 3]]))
    assert not digests or marks.hook_fields() is None
    model.lm_head.weight.data.mul_(2)
    check(torch.tensor([[1, 2, 3]]))
    assert spy.frozen == [len(list(model.parameters()))] * 2
    assert model.lm_head.weight is model.transformer.wte.weight


@needs_marks
@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_an_embedding_table_is_read_in_place_and_not_watched(target):
    model = nn.Sequential(nn.Embedding(1024, 64), nn.Linear(64, 4)).eval()
    fast, ids = compiled(model, target), torch.tensor([1, 2])
    with fxsplit.record() as report:
        assert_equals_eager(fast, model, ids)
        assert not is_marked(model[0].weight) and is_marked(model[1].weight)
        ctypes.c_float.from_address(_torch.address(model[0].weight[1])).value = 9
        assert_equals_eager(fast, model, ids)
        model[0].weight.data = torch.randn(1024, 64)
        assert_equals_eager(fast, model, ids)
    assert served(report) == (3, 0)
    assert "weights" not in report.to_text()


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_memory_that_stays_bound_is_read_anew_and_in_each_calls_shape(target, dtype):
    def model(x):
        return x * 2 + 1

    fast = torch.compile(
        model, backend="fxsplit", dynamic=True, options={"targets": [target], "verify": False}
    )
    memory, other = torch.empty(2, 1 << 16, dtype=dtype)
    calls = [(memory, 64), (memory, 64), (memory, 128), (other, 128), (memory, 128)]
    with fxsplit.record() as report:
        for buffer, rows in calls:
            assert_equals_eager(fast, model, buffer.random_(1000).view(rows, -1))
    assert served(report) == (len(calls), 0)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Embedding(1024, 64).bfloat16(), nn.Identity()],
        lambda: [nn.Embedding(1024, 64), nn.Conv1d(2, 2, 3), nn.ReLU()],
    ],
    ids=["converted", "scanned"],
)
def test_a_table_that_each_call_would_go_through_is_frozen(layers):
    spy, check = watched(model := nn.Sequential(*layers()))
    check(torch.tensor([[1, 2]]))
    assert spy.frozen == [len(list(model.parameters()))]


def test_a_target_of_ones_own_may_edit_and_keep_its_weights():
    kept = []

    class Own(fxsplit.Target):
        name = "own"

        def refusal(self, node):
            return None

        def lower(self, region):
            kept.extend(region.module.buffers())
            return region.module.forward

    model = perceptron()
    assert_equals_eager(compiled(model, Own()), model, X)
    before = model(X)
    for weight in kept:
        weight.zero_()
    assert len(kept) == 4 and model(X).equal(before)


def test_a_subclass_of_a_built_in_target_may_edit_its_weights():
    class Pruning(OpenVINO):
        def lower(self, region):
            for weight in region.module.buffers():
                weight.zero_()
            return super().lower(region)

    before = (model := perceptron())(X)
    assert not compiled(model, Pruning(), verify=False)(X).any()
    assert model(X).equal(before)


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
    lambda args, i: args[i].untyped_storage()[:4].fill_(i + 1),
    lambda args, i: (
        torch._lazy_clone(args[i].data.add_(1))
        if args[i].untyped_storage().resizable() and not args[i].is_shared()
        else None
    ),
    _swap,
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.booleans(), st.booleans()), max_size=25))
def test_the_chosen_binding_always_holds_the_calls_weights(history):
    watch, lowered = WeightWatch([0, 1], [], WeightNotes("a piece", {})), {}
    instances = [[torch.randn(3), torch.randn(3)] for _ in range(2)]
    for event, instance, weight in history:
        event(instances[instance], int(weight))
        for args in instances:
            binding, _ = watch.bind(args)
            constants = lowered.setdefault(binding, {i: args[i].clone() for i in binding.frozen})
            assert all(args[i].equal(constant) for i, constant in constants.items())
