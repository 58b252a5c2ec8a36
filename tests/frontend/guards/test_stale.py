"""An accelerated model gives eager's result after each change, in the process that traced it."""

import copy
import gc
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import fxsplit_backend as fxsplit
from fxsplit_backend import backend
from fxsplit_backend._torch import guards
from fxsplit_backend.serving import accelerator
from tests.frontend.guards.models import Model, X, assert_right, in_eager, warm
from tests.frontend.guards.oracle.changes import tf32
from tests.spies import served


@pytest.mark.parametrize(
    ("finish", "first", "second"),
    [
        (lambda m, y, dtype: (y * 9).to(dtype), torch.float32, torch.int64),
        (lambda m, y, f: f(y, -1), torch.Tensor.amax, torch.Tensor.mean),
        (lambda m, y, f: f(y), torch.sin, torch.cos),
        (lambda m, y, f: f(y[None], 2), nn.functional.max_pool1d, nn.functional.max_pool2d),
        (lambda m, y, part: y[:, part], slice(1), slice(1, 3)),
    ],
)
def test_another_argument_of_the_same_class_gets_its_own_trace(finish, first, second):
    model = warm(Model(finish), first)
    assert_right(model, second)
    assert_right(model, first)


def test_each_thread_gets_its_own_thread_local():
    local = threading.local()
    local.factor = 2
    model = warm(Model(lambda m, y: y * local.factor))

    @torch.no_grad()
    def request():
        local.factor = 3
        return model(X)

    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(request).result(), model(X) * 1.5)


class Config:
    """Its attributes are read by Python code, in which threads may switch."""

    def __getattribute__(self, name):
        return super().__getattribute__(name)


@pytest.mark.parametrize("make", [nn.Module, SimpleNamespace, Config])
def test_a_flag_may_be_toggled_while_another_thread_serves(make):
    holder = make()
    model, wanted = Model(lambda m, y: -y if m.holder.flag else y, holder=holder), {}
    for holder.flag in (False, True):
        wanted[holder.flag] = warm(model, on_miss="eager")(X)

    @torch.no_grad()
    def serve(stop):
        while not stop.is_set():
            model(X)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        # A flag that changes between the guards of two traces fits neither.
        with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
            patch.setattr(accelerator, "warn", lambda message: None)
            for turn in range(30):
                serving = pool.submit(serve, stop := threading.Event())
                for _ in range(20_001 + turn):
                    holder.flag = not holder.flag
                stop.set()
                serving.result()
                for _ in range(2):
                    torch.testing.assert_close(model(X), wanted[holder.flag])
    finally:
        sys.setswitchinterval(interval)


def test_a_flag_that_changes_during_the_trace_does_not_label_it(monkeypatch):
    model, assemble = Model(lambda m, y: -y if m.flag else y, flag=True), backend.assemble
    with monkeypatch.context() as patch:
        patch.setattr(backend, "assemble", lambda c: setattr(model, "flag", False) or assemble(c))
        fxsplit.accelerate(model)(X)
    assert_right(model)


def test_an_attribute_that_hot_code_stores_is_seen():
    """Python writes to an instance in other ways once it has specialised the instruction."""

    def store(holder, value):
        holder.factor = value

    model = Model(lambda m, y: y * m.b.factor)
    model.b.__class__ = type("Plain", (nn.Linear,), {"__setattr__": object.__setattr__})
    for _ in range(2000):
        store(model.b, 2)
    warm(model)
    store(model.b, 3)
    assert_right(model)


def test_another_class_of_a_layer_is_seen():
    model = warm(Model())
    model.act.__class__ = nn.Tanh
    assert_right(model)


def test_an_attribute_of_a_weight_is_seen():
    model = Model(lambda m, y: y * m.a.weight.scale)
    model.a.weight.scale = 2
    warm(model).a.weight.scale = 3
    assert_right(model)


def test_a_dual_tensor_gets_its_tangent():
    model, tangents = warm(Model()), []
    for call in (model, lambda x: in_eager(model, x)):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(X, torch.ones_like(X))
            tangents.append(forward_ad.unpack_dual(call(dual)).tangent)
    assert tangents[0] is not None
    torch.testing.assert_close(*tangents)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacfwd, torch.func.jacrev])
def test_a_transform_of_torch_func_gives_eagers_result(transform):
    model = warm(Model())
    torch.testing.assert_close(transform(model)(X), transform(Model())(X))
    assert_right(model)


def test_another_default_device_is_seen():
    with torch.device("cpu"):
        model = warm(Model(lambda m, y: (y, torch.ones(2))))
    with torch.device("meta"):
        assert model(X)[1].is_meta


def test_turning_tf32_off_is_a_miss():
    with tf32():
        model = warm(Model(), on_miss="raise")
    with pytest.raises(fxsplit.FxsplitError, match=r"allow_tf32|matmul_precision"):
        model(X)


@pytest.mark.parametrize("where", ["function", "method", "property", "forward", "raising"])
def test_code_that_is_reloaded_in_place_runs(where):
    def function(y):
        return y * 2

    class Layer(nn.Module):
        def forward(self, y):
            try:
                y = self.raising(y)
            except ValueError:
                y = y + 5
            return self.method(y) * self.factor

        def method(self, y):
            return y + 1

        def raising(self, y):
            raise ValueError

        @property
        def factor(self):
            return 2

    model = warm(Model(lambda m, y: function(m.layer(y)), layer=Layer()))
    olds = {"function": function, "property": Layer.factor.fget}
    news = {"function": lambda y: y * 3, "property": lambda self: 3}
    old = olds.get(where) or getattr(Layer, where)
    old.__code__ = news.get(where, lambda self, y: y - 1).__code__
    assert_right(model)


def test_equal_code_in_another_module_reads_its_own_globals():
    def finish(model, y):
        torch._dynamo.graph_break()
        return y.tanh() * FACTOR  # noqa: F821

    model = fxsplit.accelerate(Model())
    for factor in (2, 3):
        model.finish = FunctionType(finish.__code__.replace(), globals() | {"FACTOR": factor})
        assert_right(model)


class TestShallowCopy:
    @pytest.fixture
    def model(self):
        return warm(Model(_scaled, scale=2), on_miss="raise")

    def test_it_has_its_own_attributes_and_shares_the_layers(self):
        model = warm(Model(_scaled, scale=2))
        twin = copy.copy(model)
        twin.scale = 5
        assert twin.a is model.a
        for call in (twin, twin.forward, copy.copy(twin), copy.deepcopy(twin)):
            torch.testing.assert_close(call(X), Model(_scaled, scale=5)(X))
        torch.testing.assert_close(model(X), Model(_scaled, scale=2)(X))

    @pytest.mark.usefixtures("waiting")
    def test_it_needs_no_trace(self, model, work):
        with work() as done:
            copy.copy(copy.deepcopy(model))(X)
        assert "trace" not in done

    @pytest.mark.parametrize("protocol", [0, 2, 5])
    def test_its_pickle_is_plain(self, model, protocol):
        twin = copy.copy(model)
        twin.scale = 5
        data = pickle.dumps(twin, protocol)
        assert b"fxsplit" not in data
        again = copy.copy(pickle.loads(data))
        again.scale = 7
        torch.testing.assert_close(again(X), Model(_scaled, scale=7)(X))


def _scaled(model, y):
    return y * model.scale


@pytest.mark.parametrize("has_a_break", [False, True])
@pytest.mark.usefixtures("waiting")
def test_modules_that_were_arguments_are_freed(has_a_break):
    class Head(nn.Linear):
        def forward(self, y):
            if has_a_break:
                torch._dynamo.graph_break()
            return super().forward(y)

    model, weights = fxsplit.accelerate(Model(lambda m, y, head: head(y))), []
    for _ in range(20):
        assert_right(model, head := Head(4, 4))
        weights.append(weakref.ref(head.weight))
    del head
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_a_replaced_layer_is_freed_by_the_next_call():
    model = warm(Model())
    weight, model.b = weakref.ref(model.b.weight), nn.Linear(8, 3)
    assert_right(model)
    gc.collect()
    assert weight() is None


@pytest.mark.usefixtures("waiting")
def test_an_unchanged_model_is_spared_most_guards(monkeypatch):
    model, checked, check = warm(Model()), set(), guards.Manager.check
    monkeypatch.setattr(guards.Manager, "check", lambda m, a: checked.add(m) or check(m, a))
    for model.unread in range(3):
        with fxsplit.record() as report:
            model(X)
    assert len(checked) == 1 and served(report) == (1, 0)
    model.a.weight = nn.Parameter(torch.eye(8))
    assert_right(model)
    assert len(checked) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore")
def test_a_child_that_is_forked_during_a_check_of_guards_is_served():
    is_inside, is_slow = threading.Event(), []

    model = warm(Model(), targets=["eager"])

    def pause(frame, event, argument):
        if frame.f_code.co_name == "guard" and "L" in frame.f_locals and not is_slow:  # On sizes.
            is_slow.append(is_inside.set())
            time.sleep(0.3)

    @torch.no_grad()
    def request():
        sys.setprofile(pause)
        model(X)

    (thread := threading.Thread(target=request)).start()
    assert is_inside.wait(20)
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            model(X)
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_default_of_a_new_objects_method_is_seen():
    class Made:
        def __init__(self, factor=2):
            self.factor = factor

    model = warm(Model(lambda m, y: y * Made().factor))
    Made.__init__.__defaults__ = (3,)
    assert_right(model)


def test_a_function_that_is_compiled_during_a_trace_keeps_its_guards():
    inner = torch.compile(lambda y, factor: y * factor, backend="eager", dynamic=False)

    @torch.compiler.assume_constant_result
    def constant():
        return float(inner(torch.ones(()), 2))

    warm(Model(lambda m, y: y * constant()))
    assert inner(torch.ones(()), 3) == 3


def test_models_that_are_gone_use_up_no_limit():
    def finish(model, y):
        torch._dynamo.graph_break()
        return y.tanh()

    with torch._dynamo.config.patch(recompile_limit=2):
        model = warm(Model(finish))
        for _ in range(3):
            copy.deepcopy(model)(X)
        assert_right(fxsplit.accelerate(Model(finish)))
