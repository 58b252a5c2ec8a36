"""Saving exports the engine that serves, wherever that came from."""

import contextlib
import gc
import pickle
import tempfile
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxsplit_backend as fxsplit
from fxsplit_backend.files.cache import Cache
from fxsplit_backend.target import Spec
from fxsplit_backend.targets import OnnxRuntime, OpenVINO, ir_target
from fxsplit_backend.targets.build import Example, build
from fxsplit_backend.targets.onnxruntime.engine import ort
from fxsplit_backend.targets.openvino.engine import ov
from fxsplit_backend.targets.stored import StoredEngine
from tests.spies import assert_equals_eager, perceptron, pieces

pytestmark = pytest.mark.usefixtures("no_grad")
on_both_engines = pytest.mark.parametrize("target", [OpenVINO, OnnxRuntime])


@contextlib.contextmanager
def compiling_nothing():
    steps = [(ir_target, "translate"), (ir_target, "run_passes"), (ort, "InferenceSession")]
    steps += [(ov.Core, "compile_model"), (ov.Core, "import_model")]
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(*step)) for step in steps]
        yield
    assert not [spy for spy in spies if spy.called]


def example():
    """OpenVINO reads the table in place, shares the large layer, and copies the small one."""

    def network(ids, table, large, small):
        return (nn.functional.embedding(ids, table).mm(large).tanh().mm(small),)

    torch.manual_seed(0)
    weights = [torch.randn(shape) / 16 for shape in [(256, 256), (256, 256), (256, 4)]]
    args = [torch.arange(3), *weights]
    return Example(make_fx(network)(*args), args, dict(enumerate(weights, 1)))


def exported(engine):
    with compiling_nothing():
        return pickle.loads(pickle.dumps(StoredEngine.of(engine)))


def assert_serves(engine, call):
    torch.testing.assert_close(engine.run(call.inputs), call.on_host(), rtol=1e-4, atol=1e-5)


def assert_can_be_restored(stored):
    call = example()  # Equal weights, in other memory.
    with mock.patch.object(ir_target, "translate", side_effect=AssertionError):
        assert_serves(stored.engine(call, is_due=True), call)


@on_both_engines
@pytest.mark.parametrize("cache", [None, "miss", "hit"])
def test_an_engine_is_exported_without_compiling_even_if_its_cache_is_gone(target, cache, tmp_path):
    call, spec = example(), Spec(target(), cache and Cache(tmp_path))
    for _ in range(2 if cache == "hit" else 1):
        engine = build(call.region(), spec)
    assert engine.notes.get("cache") == cache
    assert_serves(engine, call)
    Cache(tmp_path).clear()
    assert_can_be_restored(exported(engine))
    assert_serves(engine, call)


@on_both_engines
@pytest.mark.parametrize("is_due", [True, False])
def test_a_restored_engine_is_exported_again_before_and_after_its_first_call(target, is_due):
    call = example()
    engine = exported(build(call.region(), Spec(target()))).engine(call, is_due=is_due)
    assert_can_be_restored(exported(engine))
    assert_serves(engine, call)
    assert_can_be_restored(exported(engine))


@on_both_engines
def test_save_compiles_nothing_and_keeps_no_weight_alive(target, tmp_path):
    def model():
        torch.manual_seed(0)
        return perceptron()

    x, options = torch.randn(2, 8), {"targets": [target.name], "cache_dir": None}
    with fxsplit.warm_up():
        (fast := fxsplit.accelerate(model(), options))(x)
    for name in ("compiled", "loaded"):
        with compiling_nothing():
            fxsplit.save(fast, tmp_path / name)
        weight, fast = weakref.ref(fast[0].weight.untyped_storage()), model()
        with fxsplit.record() as report:
            assert_equals_eager(fxsplit.load(fast, tmp_path / name), model(), x)
        found = [(p["calls"]["engine"], p["notes"]["cache"]) for p in pieces(report)]
        assert found == [(1, "loaded")]
        gc.collect()
        assert weight() is None


def test_onnx_runtime_leaves_no_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    call = example()
    engine = build(call.region(), Spec(OnnxRuntime()))
    assert not list(tmp_path.iterdir())
    assert_can_be_restored(exported(engine))


def test_onnx_runtime_serves_with_no_folder_to_write_to_and_saving_warns(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    call = example()
    assert_serves(engine := build(call.region(), Spec(OnnxRuntime())), call)
    with pytest.warns(fxsplit.FxsplitWarning, match="temporary file could not be written"):
        stored = exported(engine)
    assert_serves(stored.engine(call, is_due=True), call)
