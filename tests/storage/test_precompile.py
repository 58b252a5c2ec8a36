"""Plain `torch.compile`, with torch's own ways to take compiled work to another process."""

import subprocess
import sys
import textwrap

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.storage import graphs
from tests.spies import perceptron, pieces, served

pytestmark = pytest.mark.usefixtures("no_grad")

WEIGHT = torch.linspace(-1, 1, 64).view(8, 8)


@pytest.fixture(autouse=True)
def _with_aot_compile():
    with torch._dynamo.config.patch(enable_aot_compile=True):  # Off by default in torch 2.11.
        yield


def layer(x, weight):
    return (x @ weight).tanh().double().sort().values


def precompiled(**options):
    fast = torch.compile(layer, backend="fxsplit", fullgraph=True, dynamic=True, options=options)
    return fast.aot_compile(((torch.randn(3, 8), WEIGHT), {}))


@pytest.mark.parametrize("was_called", [False, True])
def test_aot_compile_is_saved_and_loaded(tmp_path, was_called):
    function = precompiled(targets=["onnxruntime"])
    if was_called:
        function(torch.randn(3, 8), WEIGHT)
    function.save_compiled_function(tmp_path / "layer.pt")
    torch.compiler.reset()
    with torch.compiler.set_stance("fail_on_recompile"), fxsplit.record() as report:
        with (tmp_path / "layer.pt").open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        torch.testing.assert_close(
            loaded(x := torch.randn(5, 8), WEIGHT), layer(x, WEIGHT), rtol=1e-5, atol=1e-5
        )
    assert served(report) == (1, 0) and pieces(report)[0]["target"] == "onnxruntime"


def test_aot_compile_outlasts_an_upgrade_of_fxsplit_but_not_of_torch(tmp_path, monkeypatch):
    def load_after(changed):
        monkeypatch.setattr(graphs, "surroundings", lambda e: usual(e) | {changed: "another"})
        with (tmp_path / "layer.pt").open("rb") as file:
            return torch.compiler.load_compiled_function(file)

    usual = graphs.surroundings
    precompiled().save_compiled_function(tmp_path / "layer.pt")
    with pytest.raises(fxsplit.FxsplitError, match="before torch changed"):
        load_after("torch")
    with pytest.warns(fxsplit.FxsplitWarning, match="fxsplit changed"), fxsplit.record() as report:
        got = load_after("fxsplit")(WEIGHT[:5] * 1, WEIGHT)
    torch.testing.assert_close(got, layer(WEIGHT[:5], WEIGHT), rtol=1e-5, atol=1e-5)  # As float32.
    assert served(report) == (1, 0)


def test_aot_compile_with_gradients_says_what_to_do(tmp_path):
    with torch.enable_grad(), pytest.raises(fxsplit.FxsplitError, match="no_grad"):
        fast = torch.compile(layer, backend="fxsplit", fullgraph=True, options={"targets": "eager"})
        function = fast.aot_compile(((torch.randn(3, 8, requires_grad=True), WEIGHT), {}))
        function.save_compiled_function(tmp_path / "layer.pt")


def test_cache_artifacts_carry_the_engines_to_an_empty_cache(tmp_path):
    torch.manual_seed(0)
    options = {"cache_dir": tmp_path / "first"}
    torch.compile(perceptron(), backend="fxsplit", options=options)(torch.ones(2, 8))
    (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    script = f"""
        import torch, fxsplit_backend as fxsplit
        from tests.spies import perceptron, pieces, served
        torch.compiler.load_cache_artifacts(open({str(tmp_path / "artifacts")!r}, "rb").read())
        torch.manual_seed(0)
        model, options = perceptron(), dict(cache_dir={str(tmp_path / "second")!r})
        with torch.no_grad(), fxsplit.record() as report:
            result = torch.compile(model, backend="fxsplit", options=options)(torch.ones(2, 8))
        torch.testing.assert_close(result, model(torch.ones(2, 8)))
        assert served(report) == (1, 0) and pieces(report)[0]["notes"]["cache"] == "hit"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
