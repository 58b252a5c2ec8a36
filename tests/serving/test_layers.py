"""The single layers of a `forward` that Dynamo gives up on are compiled one by one."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.runtime.worker import WORKER
from fxsplit_backend.serving import children
from tests.spies import pieces

slow = pytest.mark.slow
assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-4)
OPTIONS = {"targets": ["openvino"]}
LAYERS = {"aten.addmm.default", "aten.convolution.default", "aten.gru.input"}


class Experts(nn.Module):
    """A row goes to the expert that the sign of its first element names."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.eval()

    def forward(self, x):
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = (x[:, 0] > 0).long() == number
            if chosen.any():
                result[chosen] = expert(x[chosen])
        return result


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.memory = nn.Conv2d(3, 4, 3), nn.GRU(4, 4)
        self.heads = nn.ModuleList([nn.Conv2d(4, 4, 3, 2), nn.Conv2d(4, 4, 1)])

    def forward(self, image):
        x, found = self.stem(image).relu(), []
        for head in self.heads:
            boxes = head(x).flatten(2)[0].T
            order, kept = boxes[:, 0].argsort(descending=True), []
            while len(order):
                kept.append(int(order[0]))
                order = order[(boxes[order, 1] - boxes[order[0], 1]).abs() > 0.05]
            found.append(self.memory(boxes[kept])[0])
        return found


def rows(*signs):
    return torch.randn(len(signs), 8).index_copy(
        1, torch.tensor([0]), torch.tensor([signs]).T * 1.0
    )


def layers_on_engines(model, plain, x):
    with fxsplit.record() as report:
        got = model(x)
    assert_close(got, plain(x))
    return sum(p["calls"]["engine"] for p in pieces(report) if LAYERS.intersection(p["ops"]))


def test_experts_in_a_loop_reach_an_engine_and_follow_their_weights(waiting):
    model, plain = fxsplit.accelerate(Experts(), OPTIONS), Experts()
    for signs in [(1, 1, -1, -1), (1, -1, -1, -1, -1), (1,)]:
        assert layers_on_engines(model, plain, rows(*signs)) == len(set(signs))
    for each in (model, plain):
        each.experts[1].weight.mul_(3)
    assert layers_on_engines(model, plain, rows(1, 1)) == 1
    assert layers_on_engines(model.experts[0], plain.experts[0], rows(1, 1)) == 0


@slow
def test_all_layers_of_a_detector_with_nms_reach_an_engine(waiting):
    model, plain = fxsplit.accelerate(Detector(), OPTIONS), Detector()
    for _ in range(2):
        assert layers_on_engines(model, plain, torch.randn(1, 3, 12, 12)) == 5


@slow
@pytest.mark.parametrize(
    ("other", "seed", "count"),
    [
        (lambda model: fxsplit.accelerate(Experts(1), OPTIONS), 1, 2),
        (lambda model: fxsplit.accelerate(model, {"targets": ["onnxruntime"]}), 0, 2),
        (copy.deepcopy, 0, 2),
        (copy.copy, 0, 2),
        (lambda model: pickle.loads(pickle.dumps(model)), 0, 0),
    ],
    ids=["of the same class", "accelerated again", "deep copy", "shallow copy", "pickled"],
)
def test_another_model_has_layers_of_its_own(other, seed, count, waiting):
    model, x = fxsplit.accelerate(Experts(), OPTIONS), rows(1, 1, -1, -1)
    model(x)
    twin, plain = other(model), Experts(seed)
    assert layers_on_engines(twin, plain, x) == count
    is_apart = twin.experts is not model.experts
    for each in (twin, plain):
        each.experts[0].bias.add_(1)
    assert layers_on_engines(twin, plain, x) == count
    assert layers_on_engines(model, Experts() if is_apart else plain, x) == 2


@slow
@pytest.mark.parametrize("on_miss", ["compile", "background", "eager", "raise"])
def test_a_file_has_the_layers_and_an_expert_that_it_lacks_is_no_error(on_miss, saved, work):
    file = saved(Experts(), lambda model: model(rows(1, 1)), **OPTIONS)
    model, plain = fxsplit.load(Experts(), file, {"on_miss": on_miss}), Experts()
    with work() as done:
        assert layers_on_engines(model, plain, rows(1, 1, 1)) == 1
    assert not done
    with fxsplit.record(), pytest.warns() if on_miss in ("eager", "raise") else torch.no_grad():
        layers_on_engines(model, plain, rows(1, 1, -1, -1))
    for _ in range(3):
        children.join()
        WORKER.join()
        count = layers_on_engines(model, plain, rows(1, 1, -1, -1))
    assert count == (1 if on_miss in ("eager", "raise") else 2)


@slow
def test_an_upgrade_compiles_the_layers_again(saved, upgraded, waiting):
    saved(Experts(), lambda model: model(rows(1, 1, -1, -1)), **OPTIONS)
    model, _ = upgraded(Experts(), on_miss="eager")
    assert layers_on_engines(model, Experts(), rows(1, 1, -1, -1)) == 2


@slow
def test_hooks_run_once_whenever_they_are_added(waiting):
    model, plain, seen = fxsplit.accelerate(Experts(), OPTIONS), Experts(), []
    model(x := rows(1, 1, -1, -1))
    handles = [m.experts[0].register_forward_hook(lambda _, a, y: y * 2) for m in (model, plain)]
    model.experts[1].register_forward_pre_hook(lambda *_: seen.append(1))
    assert layers_on_engines(model, plain, x) == 2 and seen == [1]
    for handle in handles:
        handle.remove()
    assert layers_on_engines(model, plain, x) == 2 and seen == [1, 1]


@slow
def test_a_layer_that_is_swapped_in_later_gets_eagers_results(waiting):
    model, plain = fxsplit.accelerate(Experts(), OPTIONS), Experts()
    model(x := rows(1, 1, -1, -1))
    for each in (model, plain):
        each.experts[0] = Experts(1).experts[0]
    assert layers_on_engines(model, plain, x)


@slow
def test_threads_and_training_get_eagers_results_and_the_model_is_freed():
    model, plain = fxsplit.accelerate(Experts(), OPTIONS), Experts()

    def check(count, model=model):
        with torch.no_grad():
            assert_close(model(x := torch.randn(count, 8)), plain(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [*range(1, 20)] * 3))
    x = rows(1, 1, -1, -1)
    with torch.enable_grad():
        for each in (model, plain):
            each.train()(x).sum().backward()
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))
    WORKER.join()
    alive = weakref.ref(model.experts[0].weight)
    del model, check
    gc.collect()
    assert alive() is None


@slow
def test_a_model_with_such_layers_can_still_be_traced_by_others():
    model, x = fxsplit.accelerate(Experts(), OPTIONS), rows(1, 1, -1, -1)
    want = model(x)
    assert_close(torch.compile(model, backend="eager")(x), want)
    with pytest.warns(torch.jit.TracerWarning):
        assert_close(torch.jit.trace(model, x)(x), want)
    assert_close(torch.export.export(model.experts[0], (x,)).module()(x), model.experts[0](x))
