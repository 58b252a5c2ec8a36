"""What a release promised, and what its users stored. Each folder here is one from `record`."""

import json
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fxsplit_backend as fxsplit
from fxsplit_backend.files.cache import Cache
from fxsplit_backend.placement import Placement
from fxsplit_backend.precision import calibration
from fxsplit_backend.serving.modules import accelerator_of
from fxsplit_backend.storage import migration
from tests.released import record
from tests.released.record import X
from tests.spies import pieces, served

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/interface.json")]
assert RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    with torch.no_grad():
        yield request.param


def read(path):
    return json.loads(path.read_text())


def accepts_the_same_calls(now, then):
    def by_position(parameters):
        return [p for p in parameters if not p.startswith("KEYWORD_ONLY")]

    added = [p for p in now if p not in then]
    same_order = by_position(now)[: len(by_position(then))] == by_position(then)
    return same_order and set(then) <= set(now) and all("=" in p for p in added)


def test_every_public_name_takes_the_arguments_that_it_took(release):
    now = record.interface()["names"]
    for name, then in read(release / "interface.json")["names"].items():
        assert name in now
        assert then is None or accepts_the_same_calls(now[name], then), name


def test_every_option_keeps_its_default_and_every_flag_stays(release):
    now, then = record.interface(), read(release / "interface.json")
    assert then["options"].items() <= now["options"].items()
    for command, flags in then["flags"].items():
        assert set(flags) <= set(now["flags"][command]), command


def test_a_report_opens_whole_and_can_be_drawn(release):
    report = fxsplit.Report.load(release / "report.json")
    assert report.to_dict() == read(release / "report.json")
    for drawn in (report.to_text(full=True), report.to_html(), report.to_dot()):
        assert "_run_on_cpu_1" in drawn


def test_a_placement_opens_whole(release):
    placement = Placement.load(release / "placement.json", record.model(), (X,))
    assert placement.to_dict() == read(release / "placement.json")


def test_a_tuning_result_is_found_and_followed(release, tmp_path):
    [entry] = release.glob("*.fxsplit")
    shutil.copy(entry, tmp_path)
    result, report = record.tuned(tmp_path)
    torch.testing.assert_close(result, record.model()(X))
    [piece] = pieces(report)
    assert (piece["target"], piece["calls"]["engine"]) == ("onnxruntime", 1)
    assert piece["notes"]["autotune"]["stored"] is True


def test_a_compiled_model_from_torch_save_runs_on_its_engine(release):
    saved_by = read(release / "interface.json")["torch"]
    if torch.__version__.split(".")[:2] != saved_by.split(".")[:2]:
        pytest.skip(f"the file holds Dynamo's own objects, as torch {saved_by} had them")
    fast = torch.load(release / "compiled.pt", weights_only=False)
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(X), fast._orig_mod(X))
    assert served(report) == (1, 0)


def test_a_script_from_repro_dir_still_drives_the_engine(release, capsys):
    [script] = release.glob("repro_*.py")
    with record.wrong_tanh(), pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(script), run_name="__main__")
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "cannot be loaded" not in capsys.readouterr().out


def stored(name):
    """The files of that name, in the releases that had them."""
    paths = sorted(Path(__file__).parent.glob(f"*/{name}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


@stored("float32.model")
@pytest.mark.usefixtures("waiting")
def test_a_saved_model_opens_and_each_of_its_graphs_compiles_once(path, no_grad, tmp_path):
    with pytest.warns(fxsplit.FxsplitWarning, match="fxsplit.* changed.* Up to 1 of its graphs"):
        fxsplit.save(fxsplit.load(record.model(), path), tmp_path / "again")
    fast = fxsplit.load(record.model(), tmp_path / "again")
    with fxsplit.record() as report:
        for x in (X, X.repeat(3, 1)):
            torch.testing.assert_close(fast(x), record.model()(x))
    assert [(p["target"], p["calls"]["engine"]) for p in pieces(report)] == [("onnxruntime", 2)]
    with pytest.raises(fxsplit.FxsplitError, match="on_miss='raise'"):
        fast(X[None, None])


@stored("format2.model")
def test_a_saved_model_that_describes_its_calls_is_compiled_inside_load(path, no_grad):
    with pytest.warns(fxsplit.FxsplitWarning, match="fxsplit.* changed.* 1 call"):
        fast = fxsplit.load(record.model(), path)
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(x := X.repeat(3, 1)), record.model()(x))
    assert [(p["target"], p["calls"]["engine"]) for p in pieces(report)] == [("onnxruntime", 1)]
    with pytest.raises(fxsplit.FxsplitError, match="on_miss='raise'"):
        fast(X[None, None])


@stored("int8.model")
@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
@pytest.mark.usefixtures("waiting")
def test_a_saved_model_keeps_its_calibration_and_its_mix(path, no_grad, tmp_path):
    def mix_of(model):
        with fxsplit.record() as report:
            result = model(x := record.inputs(9))
        assert served(report) == (2, 0)
        assert 0 < (result - record.Encoder()(x)).norm() / result.norm() < 0.1
        return record.mix_in(report)

    with pytest.warns(fxsplit.FxsplitWarning, match="options and calibration.* Up to 3 of"):
        fast = fxsplit.load(record.Encoder(), path)
    fxsplit.save(fast, tmp_path / "uncalled")
    mix = read(path.with_name("mix.json"))
    assert mix_of(fxsplit.load(record.Encoder(), tmp_path / "uncalled")) == mix
    assert mix_of(fast) == mix
    fxsplit.save(fast, tmp_path / "called")
    assert mix_of(fxsplit.load(record.Encoder(), tmp_path / "called")) == mix


@stored("int8.model")
@pytest.mark.filterwarnings("ignore:This CPU has no VNNI", "ignore:Since")
@pytest.mark.usefixtures("waiting")
def test_a_saved_mix_that_has_to_change_says_so(path, no_grad):
    fast = fxsplit.load(record.Encoder(), path)
    with pytest.warns(fxsplit.FxsplitWarning, match="saved int8 mix .* has another one now"):
        result = fast(x := record.inputs(9) * 30)
    assert (result - record.Encoder()(x)).norm() / result.norm() < 0.3


@stored("int8.model")
def test_the_migration_finds_the_ranges_that_the_cache_has(path, tmp_path):
    shutil.copy(path.with_name("calibration.entry"), tmp_path / "key.fxsplit")
    cached = calibration.load(Cache(tmp_path), "key")
    with pytest.warns(fxsplit.FxsplitWarning):
        history = accelerator_of(fxsplit.load(record.Encoder(), path)).history
    layers = list(history.unclaimed[0].layers.values())
    assert [layer.chosen for layer in layers] == [cached.chosen[name] for name in cached.options]
    for layer, name in zip(layers, cached.options, strict=True):
        torch.testing.assert_close(vars(layer.ranges), vars(cached.ranges[name]), rtol=0, atol=0)


def test_the_migration_runs_nothing_that_a_pickle_names():
    traces = [(("forward", ""), b"cno_such_module\nStoredTrace\n)R}Vgraph\nNsb.")]
    assert list(migration.traces_in(pickle.dumps((traces, {})))) == [("forward", None)]


@stored("precompiled.pt")
def test_a_function_from_aot_compile_runs_on_its_engine(path, no_grad):
    then = read(path.with_name("interface.json"))
    if (then["torch"], then["python"]) != (torch.__version__, "{}.{}".format(*sys.version_info)):
        pytest.skip("torch opens such a file only under the torch and the Python that wrote it")
    with pytest.warns(fxsplit.FxsplitWarning, match="fxsplit.* changed"), path.open("rb") as file:
        function = torch.compiler.load_compiled_function(file)
    with fxsplit.record() as report:
        torch.testing.assert_close(function(X, weight := torch.rand(8, 8)), record.layer(X, weight))
    assert [(p["target"], p["calls"]["engine"]) for p in pieces(report)] == [("onnxruntime", 1)]


def test_the_logger_in_the_docs_says_when_a_weight_becomes_an_input(caplog):
    model = record.model()
    fast = torch.compile(model, backend="fxsplit")
    with caplog.at_level("INFO", "fxsplit_backend.runtime.weights"), torch.no_grad():
        for _ in range(3):
            fast(X)
            model[0].bias.add_(1)
    [entry] = [entry for entry in caplog.records if entry.name.startswith("fxsplit")]
    assert entry.name == "fxsplit_backend.runtime.weights"
    assert entry.getMessage() == "_run_on_acc_0 on openvino takes 1 changing weight(s) as inputs"
