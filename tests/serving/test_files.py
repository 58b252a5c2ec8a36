import copy
import json
import struct
import subprocess
import sys
import textwrap
import warnings
from collections.abc import Mapping

import pytest
import torch
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.passes.operator_support import create_op_support

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import pickling
from fxsplit_backend.storage import archive, graphs
from fxsplit_backend.targets import OpenVINO
from tests.spies import perceptron, pieces

SETTINGS = {"offset": 1.0}


class Model(nn.Module):
    power = 1

    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.layers, self.scale = nn.Embedding(20, 8), perceptron(width), 2
        self.eval()

    def forward(self, ids, negate=False):
        result = self.layers(self.table(ids)) * self.scale**self.power + SETTINGS["offset"]
        return -result if negate else result


class Branching(Model):
    def forward(self, ids):
        hidden = self.layers(self.table(ids))
        if hidden.sum() > -1e6:
            hidden = hidden.exp() * self.scale
        return {"sorted": hidden.double().sort().values.float().tanh() + 1, "count": len(ids)}


class Nested(Model):
    def forward(self, ids):
        def finish(hidden):
            torch._dynamo.graph_break()
            return hidden.sin() + bias

        bias = self.table(ids).mean()
        return [finish(self.layers(self.table(part))) for part in (ids, ids[:, :1])]


class Stateful(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.seen = []

    def forward(self, ids):
        result = super().forward(ids)
        self.total += result.sum((0, 1))
        self.last = result
        return result[:, 0], self.total * 1


def ids(*shape):
    return torch.randint(20, shape)


def call(model):
    return model(ids(2, 5))


def assert_same(fast, plain, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), plain(*args, **kwargs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [Model, Branching, Nested, Stateful])
@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_a_loaded_model_traces_plans_and_translates_nothing(saved, work, kind, target):
    file = saved(kind(), call, targets=[target], cache_dir=None)
    fast, plain = fxsplit.load(kind(), file), kind()
    with work() as done:
        for shape in [(2, 5), (1, 9), (7, 3)]:
            assert_same(fast, plain, ids(*shape))
    assert not done


def test_another_process_loads_what_a_script_saved(tmp_path):
    """The script's classes are in `__main__` when it saves, and in its module when loaded.

    A worker that is forked after `load` has the engine.
    """
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
            import dataclasses, torch, fxsplit_backend as fxsplit

            @dataclasses.dataclass
            class Result:
                value: torch.Tensor

            class Net(torch.nn.Linear):
                def forward(self, x):
                    x = super().forward(x).relu()
                    return Result(x.tanh() if x.sum() >= 0 else x)

            torch.manual_seed(0)
            net = Net(8, 8).requires_grad_(False)
            if __name__ == "__main__":
                with fxsplit.warm_up():
                    fxsplit.accelerate(net, {"on_miss": "raise"})(torch.randn(2, 8))
                fxsplit.save(net, "net.fxsplit")
        """)
    )
    worker = """
        import app, os, sys, torch, fxsplit_backend as fxsplit
        expected = app.net(x := torch.randn(5, 8))
        fxsplit.load(app.net, "net.fxsplit")
        if hasattr(os, "fork") and os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        with fxsplit.record() as report:
            result = app.net(x)
        torch.testing.assert_close(result.value, expected.value)
        assert not sys.modules.keys() & {"networkx", "functorch.compile", "rich", "jinja2"}
        pieces = [p for g in report.to_dict()["graphs"] for p in g["pieces"] if p["target"]]
        assert type(result) is app.Result and pieces
        assert all(p["calls"]["engine"] and p["notes"]["cache"] == "loaded" for p in pieces)
    """
    for arguments in (["app.py"], ["-c", textwrap.dedent(worker)]):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0 and b"Fxsplit" not in done.stderr, done.stderr.decode()


def test_a_loaded_model_can_be_saved_again(saved, work):
    model = fxsplit.load(Model(), file := saved(Model(), call))
    with fxsplit.warm_up():
        model(ids(2, 5), negate=True)
    fxsplit.save(model, file)
    call(model)  # It still maps the file that was replaced.
    fast, plain = fxsplit.load(Model(), file), Model()
    with work() as done:
        assert_same(fast, plain, ids(3, 3))
        assert_same(fast, plain, ids(3, 3), negate=True)
    assert not done


@pytest.mark.parametrize("shapes", [[(2, 5), (3, 4)], [(3, 4), (2, 5)]])
def test_a_hot_shapes_engine_is_saved_beside_the_general_one(saved, work, monkeypatch, shapes):
    monkeypatch.setattr("fxsplit_backend.tuning.timer.MARGIN", 0)
    fast = fxsplit.load(Model(), saved(Model(), lambda model: [call(model), call(model)]))
    with work() as done, fxsplit.record() as report:
        for shape in shapes:
            assert_same(fast, Model(), ids(*shape))
    assert not done and pieces(report)[0]["notes"]["fixed shapes"] == [[2, 5]]


class TestWeights:
    @pytest.mark.parametrize("name", ["table.weight", "layers.0.weight", "layers.2.bias"])
    @pytest.mark.parametrize("when", ["before loading", "before the first call", "later"])
    @pytest.mark.usefixtures("waiting")
    def test_other_values_are_never_stale(self, saved, work, name, when):
        fast, plain, file = Model(), Model(), saved(Model(), call)
        steps = [lambda: fxsplit.load(fast, file), lambda: call(fast)]
        place = ["before loading", "before the first call", "later"].index(when)
        steps.insert(place, lambda: [m.get_parameter(name).add_(1) for m in (fast, plain)])
        with work() as done:
            for step in steps:
                step()
            assert_same(fast, plain, ids(3, 4))
        assert done <= {"translate"}

    @pytest.mark.usefixtures("waiting")
    def test_a_replaced_parameter_is_seen(self, saved, work):
        fast, plain = fxsplit.load(Model(), saved(Model(), call)), Model()
        call(fast)
        state = {key: value * 2 for key, value in plain.state_dict().items()}
        for model in (fast, plain):
            model.load_state_dict(state, assign=True)
        with work():
            assert_same(fast, plain, ids(3, 4))


CHANGES = {
    "an attribute": lambda model, patch: setattr(model, "scale", 3),
    "a global": lambda model, patch: patch.setitem(SETTINGS, "offset", 2.0),
    "a class's attribute": lambda model, patch: patch.setattr(Model, "power", 2),
    "a layer": lambda model, patch: model.layers.__setitem__(1, nn.Sigmoid()),
    "a further layer": lambda model, patch: model.layers.append(nn.Sigmoid()),
    "a layer's setting": lambda model, patch: setattr(model.table, "max_norm", 0.5),
    "a bias": lambda model, patch: setattr(model.layers[0], "bias", None),
    "the dtype": lambda model, patch: model.double(),
    "a hook": lambda model, patch: model.layers[1].register_forward_hook(lambda m, a, y: y * 2),
    "a forward": lambda model, patch: setattr(model.layers[1], "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("state", ["traced", "loaded", "loaded and called"])
def test_a_change_to_the_model_is_noticed(saved, monkeypatch, change, state):
    file, plain = saved(fast := Model(), call, on_miss="eager"), Model()
    fast = fast if state == "traced" else fxsplit.load(Model(), file)
    if state != "loaded":
        call(fast)
    for model in (fast, plain):
        CHANGES[change](model, monkeypatch)
    with pytest.warns(fxsplit.FxsplitWarning, match="No graph of Model fits"):
        assert_same(fast, plain, ids(2, 5))


def test_a_miss_says_what_differs_and_is_compiled(saved, work):
    fast = fxsplit.load(Model(), saved(Model(), call))
    with pytest.warns(fxsplit.FxsplitWarning, match="is int32, and was int64"), work():
        assert_same(fast, Model(), ids(2, 5).int())


@pytest.mark.filterwarnings("ignore:No graph of")
def test_any_call_gets_eagers_result(saved):
    fast, plain = fxsplit.load(Model(), saved(Model(), call), {"on_miss": "eager"}), Model()

    @settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    @given(st.lists(st.integers(0, 4), max_size=3), st.booleans(), st.booleans(), st.booleans())
    def check(shape, transposed, negate, autocast):
        given = ids(*shape).t() if transposed and len(shape) == 2 else ids(*shape)
        with torch.autocast("cpu", enabled=autocast):
            assert_same(fast, plain, given, **({"negate": True} if negate else {}))

    check()


class TestBadFiles:
    def assert_refused(self, model, file, message):
        with pytest.raises(fxsplit.FxsplitError, match=message):
            fxsplit.load(model, file)
        assert "forward" not in vars(model)

    def test_a_truncated_or_damaged_one(self, saved):
        whole = (file := saved(Model(), call)).read_bytes()
        for length in (4, 20, 5000, len(whole) - 1):
            file.write_bytes(whole[:length])
            self.assert_refused(Model(), file, "truncated")
        for place in (13, 30, 5000, len(whole) - 2):
            file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            self.assert_refused(Model(), file, "damaged")

    def test_a_foreign_one(self, file):
        torch.save(Model().state_dict(), file)
        for _ in range(2):
            self.assert_refused(Model(), file, "not written by fxsplit_backend.save")
            file.write_bytes(b"")

    def test_one_of_a_later_format(self, saved, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(archive, "FORMAT", 4)
            file = saved(Model(), call)
        self.assert_refused(Model(), file, "format 4, from a later fxsplit")

    def test_one_for_another_architecture(self, saved):
        file = saved(Model(), call)
        self.assert_refused(Model(9), file, r"layers.0.weight of shape \[8, 8\] where .* \[9, 8\]")
        self.assert_refused(Branching(), file, "has a Model where this model has a Branching")


class TestSaving:
    def test_it_needs_an_accelerated_model_that_has_been_called(self, file):
        with pytest.raises(fxsplit.FxsplitError, match="not been through accelerate"):
            fxsplit.save(Model(), file)
        with pytest.raises(fxsplit.FxsplitError, match="nothing has been compiled"):
            fxsplit.save(fxsplit.accelerate(Model()), file)
        assert not file.exists()

    def test_a_failure_leaves_the_earlier_file(self, saved, monkeypatch):
        def full_disk(self):
            raise OSError("No space left on device")

        before = (file := saved(Model(), call)).read_bytes()
        monkeypatch.setattr(archive.Writer, "finish", full_disk)
        with pytest.raises(OSError, match="No space"):
            saved(Model(9), call)
        assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]

    def test_options_travel_in_the_file(self, saved):
        options = {"exclude_ops": [torch.ops.aten.tanh], "exclude_modules": [nn.Embedding]}
        file = saved(Model(), call, targets=[OpenVINO(share_weights=False)], **options)
        with fxsplit.record() as report:
            call(fxsplit.load(Model(), file))
        assert [piece["target"] for piece in pieces(report)] == [None, "openvino"] * 2

    def test_other_options_make_a_new_plan_from_the_saved_trace(self, saved, work):
        fast = fxsplit.load(Model(), saved(Model(), call), {"targets": ["onnxruntime"]})
        with work() as done, fxsplit.record() as report:
            assert_same(fast, Model(), ids(3, 3))
        assert done == {"plan", "translate"}
        assert [piece["target"] for piece in pieces(report)] == ["onnxruntime"]


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ("the CPU", {"translate"}),
        ("openvino", {"plan", "translate"}),
        ("torch", {"trace", "plan", "translate"}),
        ("fxsplit", {"trace", "plan", "translate"}),
    ],
)
@pytest.mark.usefixtures("waiting")
def test_a_change_of_surroundings_is_one_warning_and_keeps_the_rest(
    saved, work, monkeypatch, changed, expected
):
    file = saved(Model(), call, exclude_ops=["aten.tanh"], on_miss="eager", cache_dir=None)
    surroundings = graphs.surroundings
    monkeypatch.setattr(graphs, "surroundings", lambda e: surroundings(e) | {changed: "another"})
    with warnings.catch_warnings(record=True) as caught, work() as done:
        warnings.simplefilter("always", fxsplit.FxsplitWarning)
        with fxsplit.record() as report:
            assert_same(fxsplit.load(Model(), file), Model(), ids(3, 3))
    [warning] = [str(w.message) for w in caught if w.category is fxsplit.FxsplitWarning]
    assert f"{changed} changed" in warning and done == expected and len(pieces(report)) == 3


def test_an_edit_of_the_models_code_is_traced_again(saved, monkeypatch):
    def forward(self, ids):
        return self.layers(self.table(ids)) - 5

    file = saved(Model(), call)
    forward.__code__ = forward.__code__.replace(co_qualname="Model.forward")
    monkeypatch.setattr(Model, "forward", forward)
    with pytest.warns(fxsplit.FxsplitWarning, match="Model.forward changed"):
        assert_same(fxsplit.load(Model(), file), Model(), ids(2, 2))


@pytest.mark.parametrize("name", ["Child", "Base"])
@pytest.mark.parametrize(("then", "now"), [(None, 3), (3, None), (3, 4)])
def test_an_override_that_comes_goes_or_changes_is_traced_again(saved, name, then, now):
    methods = {"forward": lambda self, x: self.post(Model.forward(self, x)), "post": lambda _, y: y}
    overrides = {None: {}, 3: {"post": lambda _, y: y * 3}, 4: {"post": lambda _, y: y * 4}}
    base = type("Base", (Model,), methods)
    file = saved(type(name, (base,), overrides[then])(), call)
    edited = type(name, (base,), overrides[now])
    with pytest.warns(fxsplit.FxsplitWarning, match=f"{name}.post changed"):
        assert_same(fxsplit.load(edited(), file), edited(), ids(2, 2))


def test_an_option_that_the_file_cannot_hold_is_not_ignored(saved):
    file, support = saved(Model(), call), create_op_support(lambda modules, node: False)
    with fxsplit.record() as report, warnings.catch_warnings(action="ignore"):
        call(fxsplit.load(Model(), file, {"operator_support": support}))
    assert [piece["target"] for piece in pieces(report)] == [None]


def test_a_copy_of_a_loaded_model_is_right(saved, work):
    fast = fxsplit.load(Model(), saved(Model(), call, on_miss="raise"))
    with work():
        assert_same(copy.deepcopy(fast), Model(), ids(2, 2))


@pytest.mark.usefixtures("waiting")
def test_a_file_of_format_1_from_an_earlier_release_opens_with_its_options(file):
    """Written out here, so that no change of the code changes it too. Its pickles stay closed."""
    model = {
        "architecture": [["", "Linear"], ["weight", [4, 8]], ["bias", [4]]],
        "options": {"kept": {"targets": ["onnxruntime"], "on_miss": "eager"}, "missing": []},
        "homes": {"Linear": "torch.nn.modules.linear"},
        "code": {},
        "traces": [36, "|u1", [9]],
    }
    header = {"models": [model], "surroundings": {"fxsplit": "an earlier one"}}
    body = b"no pickle" + json.dumps(header).encode()
    numbers = 1, 36 + 9, 36 + len(body), xxhash.xxh3_64_intdigest(body)
    file.write_bytes(struct.pack("<8sIQQQ", b"\x89fxsplit", *numbers) + body)
    with pytest.warns(fxsplit.FxsplitWarning, match="with the saved options"):
        fast = fxsplit.load(copy.deepcopy(plain := nn.Linear(8, 4)), file)
    with fxsplit.record() as report:
        assert_same(fast, plain, torch.randn(2, 8))
    assert [(p["target"], p["calls"]["engine"]) for p in pieces(report)] == [("onnxruntime", 1)]


@pytest.mark.slow
def test_a_target_that_cannot_be_stored_is_lowered_again(saved, work):
    fast = fxsplit.load(Model(), saved(Model(), call, targets=["inductor"]))
    with work() as done:
        for shape in [(2, 5), (1, 9), (7, 3)]:
            assert_same(fast, Model(), ids(*shape))
    assert not done


def test_the_globals_of_a_module_that_goes_by_anothers_name_are_stored_by_reference():
    scope = Mapping.get.__globals__
    assert scope is not vars(sys.modules[scope["__name__"]]) or sys.version_info >= (3, 13)
    stored = pickling.dumps(pickling.Namespace.of(scope))
    assert pickling.Namespace.resolve(pickling.loads(stored)) is scope


def test_an_operator_without_a_rule_is_lowered_again_with_no_trace(saved, work, monkeypatch):
    class Normalized(nn.Linear):
        def forward(self, x):
            return nn.functional.normalize(super().forward(x))

    file = saved(
        Normalized(8, 4).eval(), lambda model: model(torch.randn(3, 8)), targets="openvino"
    )
    model = fxsplit.load(Normalized(8, 4).eval(), file, {"on_miss": "raise"})
    monkeypatch.delattr("fxsplit_backend._torch.decompose")
    with work() as done, fxsplit.warm_up():
        for x in (torch.randn(3, 8), torch.randn(1, 8)):
            torch.testing.assert_close(model(x), Normalized.forward(model, x))
    assert done == {"translate"}
