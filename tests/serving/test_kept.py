"""A second run finds the first one's traces. A new instance after a reset stands in for one."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.files import cache as caches
from fxsplit_backend.files.private import private_folder
from fxsplit_backend.storage import graphs, kept
from tests.serving.test_generate import decoder
from tests.spies import Spy, perceptron, pieces, served

ALL = {"trace", "plan", "translate"}
X = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture
def run(work, tmp_path):
    """Accelerates a new model, compares a call with eager's, and gives the work that it took."""

    def run(make=perceptron, x=X, seed=0, **options):
        allowed = 0.1 if "precision" in options else 1e-4
        torch.compiler.reset()
        torch.manual_seed(seed)
        want = (model := make())(x)
        with work() as done:
            got = fxsplit.accelerate(model, {"cache_dir": tmp_path / "cache", **options})(x)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=allowed)
        return done

    return run


@pytest.fixture
def folder(tmp_path):
    return private_folder(tmp_path / "cache")


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_the_second_run_does_no_work_at_any_batch(run, target):
    def wide():  # OpenVINO keeps large weights in an entry of their own.
        return nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 512)).eval()

    assert run(wide, targets=[target]) == ALL
    assert run(wide, targets=[target]) == run(wide, X[:1], targets=[target], nvtx=False) == set()


def test_the_second_run_repeats_none_of_the_first_ones_checks():
    def checks():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = fxsplit.accelerate(perceptron())
        with fxsplit.record() as report:
            for count in (2, 5, 16, 5, 5, 5):
                model(torch.randn(count, 8))
        kept._keep_verdicts()
        assert served(report) == (6, 0)
        return sum(pieces(report)[0]["notes"].get("checks", {}).values())

    assert checks() > 3 and checks() == 0


def test_a_call_with_odd_strides_keeps_its_engine_too(run):
    assert (run(x=X[::2]), run(x=X[::2]), run()) == (ALL, set(), set())


def test_a_chat_is_kept(work):
    def chat(model):
        ids = torch.arange(1, 10)[None]
        return model.generate(ids, max_new_tokens=4, do_sample=False).tolist()

    want = chat(decoder())
    for wanted in (ALL, set()):
        torch.compiler.reset()
        with work() as done:
            assert chat(fxsplit.accelerate(decoder())) == want
        assert done == wanted


def test_other_weights_and_lost_entries_cost_only_the_engines_and_only_once(run, tmp_path):
    run()
    assert (run(seed=1), run(seed=1)) == ({"translate"}, set())
    for path in (tmp_path / "cache").glob("*" + caches.ENTRY):
        path.unlink()
    kept._mapped.clear()
    assert (run(seed=1), run(seed=1)) == ({"translate"}, set())


@pytest.mark.filterwarnings("ignore:.*no VNNI")
def test_a_calibration_is_of_one_runs_data_and_is_not_kept(run):
    run(precision="int8")
    assert run(precision="int8") == {"translate"}


def test_other_options_versions_and_settings_are_a_miss(run, monkeypatch):
    run()
    assert run(exclude_ops=["aten.tanh"], targets=["openvino"]) == ALL
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert run() == ALL
    assert run() == set()
    monkeypatch.setattr(graphs, "_sources", lambda: "later")
    assert run() == ALL


SOURCE = """
import collections, torch
import settings_of_kept as settings
SCALE = 2.0
ORDER = collections.OrderedDict(a=torch.sin, b=torch.cos)

def helper(x, shift=1.0):
    return x.tanh() + shift

@torch.compiler.assume_constant_result
def is_negated():
    return settings.NEGATED

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = torch.nn.Linear(8, 8), 3.0
        self.layer.register_forward_hook(lambda module, args, y: y + 1)
        self.layer.register_forward_hook(lambda module, args, y: y * 2, prepend=False)

    def forward(self, x):
        x = helper(self.layer(x)) * SCALE * self.gain * getattr(settings, "EXTRA", 1.0)
        for function in ORDER.values():
            x = function(x)
        return -x if is_negated() else x
"""
EDITS = {
    "method": ("* self.gain", "/ self.gain"),
    "helper": ("x.tanh()", "x.sigmoid()"),
    "default": ("shift=1.0", "shift=1.5"),
    "global": ("SCALE = 2.0", "SCALE = 2.5"),
    "attribute": (", 3.0", ", 3.5"),
    "assumed constant": ("SCALE = 2.0", "SCALE = 2.0; settings.NEGATED = True"),
    "new attribute of a module": ("SCALE = 2.0", "SCALE = 2.0; settings.EXTRA = 0.5"),
    "order of hooks": ("prepend=False", "prepend=True"),
    "order": ("def helper", "ORDER.move_to_end('a')\ndef helper"),
}


def test_an_edit_to_any_code_or_value_is_a_miss_and_a_comment_is_none(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "settings_of_kept.py").write_text("NEGATED = False")

    def script(text):
        monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)  # As in a new process.
        (tmp_path / "script_of_kept.py").write_text(text)
        importlib.invalidate_caches()
        try:
            return run(importlib.import_module("script_of_kept").Net)
        finally:
            del sys.modules["script_of_kept"], sys.modules["settings_of_kept"]

    script(SOURCE)
    for name, edit in EDITS.items():
        assert script(SOURCE.replace(*edit)) == ALL, name
    assert script("# A comment.\n" + SOURCE) == set()


def test_a_hook_for_all_modules_and_a_hidden_layer_are_a_miss(run):
    def hidden():
        vars(model := Holder())["layer"] = nn.Softplus()
        return model

    run(Holder)
    assert "trace" in run(hidden)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: None):
        assert "trace" in run(Holder)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer = nn.Linear(8, 8), nn.Tanh()

    def forward(self, x):
        return self.layer(self.first(x))


@torch.compiler.allow_in_graph
def unguarded(x):
    return x.cos()


class Unguarded(Holder):
    def forward(self, x):
        return unguarded(self.first(x))


def test_what_no_guard_covers_is_not_kept_and_the_wait_says_so(run, folder, told):
    run(Unguarded)
    assert "not kept for the next run, since nothing would show an edit to" in told()[-1]
    run(targets=[Spy()])
    assert "not kept for the next run, since its options have a target" in told()[-1]
    assert not folder.names()


class Assuming(Holder):
    @torch.compiler.assume_constant_result
    def is_negated(self):
        return self.flag

    def forward(self, x):
        return -self.first(x) if self.is_negated() else self.first(x)


def test_an_assumed_result_of_an_object_is_not_kept(run):
    for flag in (False, True):
        assert run(lambda flag=flag: (m := Assuming(), setattr(m, "flag", flag))[0]) == ALL


def test_a_patched_operator_is_a_miss_and_is_not_kept(run, monkeypatch):
    run(Squaring)
    for factor in (2, 3):
        monkeypatch.setattr(torch.Tensor, "__pow__", lambda x, _, by=factor: x.mul(by))
        assert run(Squaring) == ALL


class Squaring(Holder):
    def forward(self, x):
        return self.first(x) ** 2


def test_a_lazy_layer_is_served():
    model = fxsplit.accelerate(nn.Sequential(nn.LazyLinear(8), nn.GELU()))
    with fxsplit.record() as report:
        torch.testing.assert_close(model(X), model[1](model[0](X)))
    assert served(report) == (1, 0)


def test_engines_in_a_shared_folder_are_checked_again(run, tmp_path):
    run()
    (tmp_path / "cache").chmod(0o777)
    assert run() == {"translate"}


def test_a_file_that_others_may_write_is_traced_again(run, folder):
    run()
    [name] = folder.names()
    (folder.path / name).chmod(0o666)
    with pytest.warns(fxsplit.FxsplitWarning, match="others may write to the file"):
        assert run() == ALL
    assert run() == set()
    folder.path.chmod(0o777)
    assert run() == ALL


def test_traces_are_no_cache_artifacts(run, folder, tmp_path):
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        run()
        _, found = torch.compiler.save_cache_artifacts()
    engines = {path.stem for path in (tmp_path / "cache").glob("*" + caches.ENTRY)}
    assert folder.names() and set(found.artifacts["fxsplit"]) == engines


def test_on_miss_does_not_depend_on_the_cache(run, tmp_path):
    run()
    model = fxsplit.accelerate(perceptron(), {"cache_dir": tmp_path / "cache", "on_miss": "raise"})
    with pytest.raises(fxsplit.FxsplitError, match="No graph"):
        model(X)


def test_a_kept_trace_gives_its_warnings_again(run):
    for wanted in (ALL, set()):
        with pytest.warns(fxsplit.FxsplitWarning, match="nowhere"):
            assert run(exclude_modules=["nowhere"]) == wanted


def test_few_unused_files_of_one_key_stay(run, folder, monkeypatch):
    monkeypatch.setattr(kept, "_MOST_UNUSED", 1)
    for rank in range(4):
        run(x=X[(None,) * rank])
    assert len(folder.names()) == 2


PROGRAM = """
import torch, fxsplit_backend as fxsplit

class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x).relu()
        return y.sum(-1) if y.max() > 0 else y

torch.manual_seed(0)
model, x = Net(8, 8), torch.randn(4, 8)
with torch.no_grad(), fxsplit.record() as report:
    want = model(x)
    torch.testing.assert_close(fxsplit.accelerate(model)(x), want)
pieces = [p for graph in report.to_dict()["graphs"] for p in graph["pieces"]]
print(sum(p["calls"]["engine"] for p in pieces), torch._dynamo.utils.counters["frames"]["total"])
"""


@pytest.mark.slow
def test_a_script_with_a_graph_break_traces_nothing_the_second_time(tmp_path):
    def script(seed):
        variables = os.environ | {"PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", PROGRAM]
        return list(map(int, subprocess.check_output(command, env=variables).split()))

    (served, traced), again = script("1"), script("2")
    assert served and traced and again == [served, 0]
