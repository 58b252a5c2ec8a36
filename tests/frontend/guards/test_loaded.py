"""A loaded trace serves only the code and the values that it was made for."""

import enum
import functools
import importlib
import itertools
import re
import subprocess
import sys
import textwrap
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import guards, pickling
from fxsplit_backend.frontend.guards.describe import Describer, Incomparable
from tests.frontend.guards.models import Model, X, assert_right

_SOURCE = """
import collections, dataclasses, enum, functools, os, torch

Point = collections.namedtuple("Point", "x y")
Level = enum.Enum("Level", {"LOW": 9, "HIGH": 10})
torch.Tensor.added_by_a_test = lambda self: self * 11

STEP = 14
def stepped(y): return y + STEP

@torch.compiler.allow_in_graph
def opaque(y): return stepped(y)

class Made:
    def __init__(self, factor=12, *, dtype=torch.float32):
        self.factor, self.dtype = factor, dtype

def total(y): return y.sum(-1, keepdim=True)

def scaled(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args) * 2
    return wrapper

class Base:
    weight = 3
    def shift(self, y): return y + 1

class Helper(Base):
    def reduce(self, y): return y.sum(0) + self.shift(y) * self.weight
    @scaled
    def wrapped(self, y): return y + 4
    @property
    def factor(self): return 5
    def __call__(self, y): return y * 6

@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: int = 7

class Net(torch.nn.Linear):
    weight_of_class = 8
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.helper = Helper()
    def forward(self, x):
        y = self.helper.reduce(super().forward(x).abs())
        y = self.helper(self.helper.wrapped(y)) * self.helper.factor + total(y)
        y = Point(y, -y).x.added_by_a_test() * Level["LOW"].value * Made().factor
        y = opaque(y).to(Made().dtype).float() + (os.getenv("SET_BY_A_TEST") is None)
        return y * Pair(y).second * abs(-2) + self.weight_of_class
"""


@pytest.fixture
def edition(tmp_path, monkeypatch):
    """Imports a source as a module of a new name, and returns its model."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.Tensor, "added_by_a_test", None, raising=False)
    names = (f"{re.sub('[^a-z0-9]', '_', tmp_path.name)}_{n}" for n in itertools.count())

    def make(source):
        (tmp_path / f"{(name := next(names))}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name).Net().eval()

    return make


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("y.sum(0)", "y.mean(0)"),
        ("y.sum(-1", "y.amax(-1"),
        ("(*args) * 2", "(*args) * 3"),
        ("y + 1", "y + 2"),
        ("y + 4", "y + 5"),
        ("return 5", "return 6"),
        ("y * 6", "y * 7"),
        ("int = 7", "int = 8"),
        ("weight = 3", "weight = 4"),
        ('"x y"', '"y x"'),
        ('"LOW": 9', '"LOW": 8'),
        ("self * 11", "self * 12"),
        ("STEP = 14", "STEP = 15"),
        ("factor=12", "factor=13"),
        ("torch.float32", "torch.int64"),
        ("Helper(Base):", "Helper(Base):\n    weight = 4"),
        ("Helper(Base):", "Helper(Base):\n    def shift(self, y): return y"),
        ("class Base:", "def abs(n): return n\nclass Base:"),
    ],
)
def test_an_edit_between_save_and_load_is_told_of_and_runs(saved, edition, old, new):
    file = saved(edition(_SOURCE), lambda model: model(X))
    with pytest.warns(fxsplit.FxsplitWarning, match="changed|No graph of"):
        assert_right(fxsplit.load(edition(_SOURCE.replace(old, new)), file))


def test_an_environment_variable_that_was_unset_is_seen(saved, edition, monkeypatch):
    file = saved(edition(_SOURCE), lambda model: model(X))
    monkeypatch.setenv("SET_BY_A_TEST", "1")
    with pytest.warns(fxsplit.FxsplitWarning, match="SET_BY_A_TEST"):
        assert_right(fxsplit.load(edition(_SOURCE), file))


def test_an_edited_helper_is_compiled_before_load_returns(saved, edition, work):
    file = saved(edition(_SOURCE), lambda model: model(X), on_miss="raise")
    with pytest.warns(fxsplit.FxsplitWarning, match="Helper.reduce changed"):
        model = fxsplit.load(edition(_SOURCE.replace("y.sum(0)", "y.mean(0)")), file)
    with work() as done:
        assert_right(model)
    assert "trace" not in done


def test_code_that_has_only_moved_keeps_its_trace(saved, edition, work):
    file = saved(edition(_SOURCE), lambda model: model(X))
    with work() as done:
        assert_right(fxsplit.load(edition(f"# A comment.\nUNREAD = 1\n{_SOURCE}"), file))
    assert not done


def test_a_function_of_torchs_that_is_patched_in_one_process_is_seen(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nn.ReLU, "forward", _negated)
        file = saved(Model(), lambda model: model(X))
    with pytest.warns(fxsplit.FxsplitWarning):
        assert_right(fxsplit.load(Model(), file))


def _negated(self, x):
    return -x


class Mode(enum.Enum):
    ADD = enum.auto()
    SUBTRACT = enum.auto()


def _times(factor):
    return lambda y: y * factor


@pytest.mark.parametrize(
    ("finish", "then", "now"),
    [
        pytest.param(
            *(lambda m, y: m.value(y, -1), torch.Tensor.amax, torch.Tensor.mean),
            marks=pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo breaks there"),
        ),
        (lambda m, y: m.value[0](y, -1), [torch.Tensor.amax], [torch.Tensor.mean]),
        (lambda m, y: m.value(y), torch.ops.aten.sin.default, torch.ops.aten.cos.default),
        (lambda m, y: m.value(y[None], 2), F.max_pool1d, F.max_pool2d),
        (lambda m, y: m.value(y), _times(2), _times(3)),
        (lambda m, y: m.value(y), *(functools.partial(F.softmax, dim=d) for d in (0, 1))),
        (lambda m, y: (y * 9).to(m.value), torch.float32, torch.int32),
        (lambda m, y: y + 1 if m.value is Mode.ADD else y - 1, Mode.ADD, Mode.SUBTRACT),
        (lambda m, y: y + isinstance((), m.value), (tuple, list), (dict, list)),
        (lambda m, y: y + (type(m.value) == tuple), (), []),  # noqa: E721
        (lambda m, y: y + bool(m.value.match("a")), re.compile("a"), re.compile("b")),
        (lambda m, y: y * len(m.value), "a" * 500 + "b" + "a" * 500, "a" * 1002),
        (lambda m, y: 1 / (y * 0 + 1).mul(m.value).sign().copysign(m.value), 1.0, -1.0),
    ],
)
def test_a_guarded_value_is_compared_exactly(saved, finish, then, now):
    file = saved(Model(finish, value=then), lambda model: model(X))
    assert_right(fxsplit.load(Model(finish, value=then), file, {"on_miss": "raise"}))
    with pytest.warns(fxsplit.FxsplitWarning, match="No graph of Model fits"):
        assert_right(fxsplit.load(Model(finish, value=now), file))


def test_values_that_differ_have_different_descriptions():
    def values():
        return [
            *(0, 0.0, -0.0, False, "0", b"0", None, (0,), [0], {0}, frozenset({0}), {0: 0}),
            *(torch.float32, torch.int32, torch.channels_last, torch.contiguous_format),
            *(torch.device("cpu"), torch.device("meta"), torch.strided, torch.sparse_coo),
            *(np.float32, np.dtype("f4"), np.float32(1), np.zeros(2000), np.eye(1, 2000, 1000)),
            *(torch.sin, torch.cos, torch.Tensor.sin, F.relu, F.gelu, np.sin, len, abs),
            *(_times(2), _times(3), slice(1), slice(2), range(1), list[int], list[str], Mode.ADD),
            *([torch.zeros(2)], [torch.ones(2)], nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU, F),
            *(torch.ops.aten, torch.ops.prims, torch.ops.aten.sin, torch.ops.aten.sin.default),
        ]

    first, again = (list(map(Describer({}, (), set()), values())) for _ in range(2))
    assert first == again and len(set(first)) == len(first)


@pytest.mark.parametrize("value", [threading.Lock(), torch.ones(1), (i for i in ())])
def test_an_object_with_no_state_to_compare_has_no_description(value):
    with pytest.raises(Incomparable):
        Describer({}, (), set())(value)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo takes no object there")
def test_a_trace_that_cannot_be_compared_is_not_saved(saved):
    class Source:
        def __init__(self, factor):
            self.factor, self.lock = factor, threading.Lock()

    @torch.compiler.assume_constant_result
    def factor_of(source):
        return source.factor

    def make(factor):
        return Model(lambda m, y: y * factor_of(m.source), source=Source(factor))

    with pytest.warns(fxsplit.FxsplitWarning, match="not saved.*depends on self.source"):
        file = saved(make(2), lambda model: model(X))
    assert_right(fxsplit.load(make(3), file))


_SCRIPT = """
    import sys, torch, torch.nn.functional as F, fxsplit_backend as fxsplit

    class Net(torch.nn.Linear):
        def forward(self, x):
            x = F.relu(super().forward(x))
            if sys.argv[1] == "break":
                torch._dynamo.graph_break()
            return F.softmax(x, -1)

    torch.set_grad_enabled(False)
    net, x = Net(16, 16), torch.randn(4, 16)
    if sys.argv[2] == "save":
        fxsplit.accelerate(net)(x)
        fxsplit.save(net, "net.fxsplit")
        sys.exit()
    wanted = net(x), net(x.view(2, 2, 16))
    fxsplit.load(net, "net.fxsplit")
    torch.testing.assert_close(net(x), wanted[0])
    assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print("a hit", file=sys.stderr, flush=True)
    torch.testing.assert_close(net(x.view(2, 2, 16)), wanted[1])
"""


@pytest.mark.parametrize("form", [pytest.param("whole", marks=pytest.mark.slow), "break"])
def test_a_script_loads_what_it_saved_and_survives_a_miss_after_a_hit(tmp_path, form):
    (tmp_path / "script.py").write_text(textwrap.dedent(_SCRIPT))
    for step in ("save", "load"):
        command = [sys.executable, "script.py", form, step]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    before, after = done.stderr.split("a hit")
    assert "Fxsplit" not in before and "No graph of Net fits" in after


def test_a_loaded_cnn_takes_a_second_size_of_image(saved):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval()

    model = fxsplit.load(make(), saved(make(), lambda model: model(torch.randn(1, 3, 8, 8))))
    assert_right(model, x=torch.randn(1, 3, 8, 8))
    with warnings.catch_warnings(action="ignore"):
        assert_right(model, x=torch.randn(1, 3, 9, 12))


@pytest.fixture
def managers(monkeypatch):
    """The number of guards in each manager that Dynamo builds."""
    counts, build = [], guards.Manager.__init__

    def counting(self, code, whole, chosen, values):
        counts.append(len(chosen))
        build(self, code, whole, chosen, values)

    monkeypatch.setattr(guards.Manager, "__init__", counting)
    return counts


def test_only_a_model_that_keeps_changing_gets_a_manager_of_all_its_guards(saved, managers):
    def model_with_a_box():
        return Model(lambda model, y: y * model.box.scale, box=Box(2))

    file = saved(model_with_a_box(), lambda model: model(X))
    everything, model = max(managers), fxsplit.load(model_with_a_box(), file, {"on_miss": "raise"})
    managers.clear()
    assert_right(model)
    assert len(managers) == 1 and managers[0] < everything / 2
    for _ in range(40):
        model.box = Box(2)
        model(X)
    assert managers[1:] == [everything]
    assert_right(model)
    model.box = Box(3)
    with pytest.raises(fxsplit.FxsplitError, match=r"self\.box\.scale is 3, and was 2"):
        model(X)


class Box:
    def __init__(self, scale):
        self.scale = scale


def test_a_loaded_trace_that_has_served_takes_no_other_class_of_the_same_code(saved):
    def layer():
        return type("Gate", (nn.ReLU,), {})()

    (model := Model()).act = layer()
    file = saved(model, lambda model: model(X))
    (model := Model()).act = first = layer()
    assert_right(fxsplit.load(model, file, {"on_miss": "raise"}))
    model.act = layer()
    with pytest.raises(fxsplit.FxsplitError, match=r"self\.act is another object"):
        model(X)
    model.act = first
    assert_right(model)


def test_a_first_call_unpickles_no_graph_and_generates_no_guard_on_sizes(saved, monkeypatch):
    def finish(model, y):
        return y * 2 if len(y) < 7 else y

    file = saved(Model(finish), lambda model: model(X))
    model = fxsplit.load(Model(finish), file, {"on_miss": "raise"})
    monkeypatch.delattr(pickling, "loads")
    monkeypatch.delattr(torch._dynamo.guards, "PyExprCSEPass")
    assert_right(model, x=torch.randn(5, 8))
    with pytest.raises(fxsplit.FxsplitError, match=r"x has size 7 on axis 0, .* 6 or less"):
        model(torch.randn(7, 8))
