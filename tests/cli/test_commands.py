import json
import re
import subprocess
import sys

import pytest
import torch

from fxsplit_backend.cli import main
from fxsplit_backend.cli.inputs import InputSpec
from fxsplit_backend.targets import registry
from tests.report.samples import Stack

FACTORIES = """
import torch
from tests.report.samples import Stack

def bare(): return Stack(2)
def with_args(): return Stack(2), (torch.ones(3, 8),)
def with_kwargs(): return Stack(2), (), {"x": torch.ones(3, 8)}
def number(): return 3
def failing(): raise OSError("no checkpoint\\nat all")
"""

SCRIPT = """
import sys, torch
fast = torch.compile(lambda x: x.sin(), backend="fxsplit", options={"targets": ["eager"]})
if __name__ == "__main__":
    fast(torch.ones(2)), fast(torch.ones(2))
    print("arguments:", sys.argv[1:])
"""


@pytest.fixture
def fxsplit(tmp_path, monkeypatch, capfd):
    """Runs a command line in a folder with `zoo.py`, and gives its status, stdout and stderr."""
    (tmp_path / "zoo.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(line):
        capfd.readouterr()
        try:
            status = main(line.split())
        except SystemExit as exiting:
            status = exiting.code
        return status, *capfd.readouterr()

    yield run
    sys.modules.pop("zoo", None)


@pytest.fixture
def graph_of(fxsplit, tmp_path):
    def graph_of(line):
        status, out, err = fxsplit(f"preview {line} --targets eager -o plan.json")
        assert (status, err) == (0, "")
        assert "_run_on_" in out
        (graph,) = json.loads((tmp_path / "plan.json").read_text())["graphs"]
        return graph

    return graph_of


@pytest.mark.parametrize(
    "line",
    [
        "zoo:bare --input 3x8",
        "zoo.py:bare --input x=3,8:float32",
        "zoo:with_args",
        "zoo:with_kwargs",
        "zoo:with_args --device meta",
    ],
)
def test_a_factory_gives_a_model_and_perhaps_its_inputs(graph_of, line):
    graph = graph_of(line)
    assert graph["kind"] == "inference"
    assert graph["nodes"][-1]["value"] == "float32[3, 8]"


def test_an_exported_program_brings_its_inputs_and_dtypes(graph_of, fxsplit):
    shapes = ({0: torch.export.Dim("batch")},)
    example = (torch.ones(3, 8, dtype=torch.float64),)
    program = torch.export.export(Stack(1).double(), example, dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    assert graph_of("model.pt2")["nodes"][-1]["value"] == "float64[3, 8]"
    graph = graph_of("model.pt2 --input 5x8 --exclude-ops aten.erf")
    assert graph["nodes"][-1]["value"] == "float64[5, 8]"
    assert graph["refusals"][0]["source"].startswith("samples.py:")
    assert graph["refusals"][0]["module"] == "layers.0"
    status, _, err = fxsplit("preview model.pt2 --input 5x9")
    assert (status, err.count("\n")) == (1, 1)


def test_a_hugging_face_model_gets_the_inputs_that_it_needs(graph_of):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        hidden_size=8, num_attention_heads=2, intermediate_size=8, num_hidden_layers=1, vocab_size=9
    )
    transformers.BertForMaskedLM(config).save_pretrained("tiny")
    assert graph_of("tiny --input 2x5")["nodes"][-1]["value"] == "float32[2, 5, 9]"
    assert graph_of("tiny --device meta")["nodes"][-1]["value"] == "float32[1, 32, 9]"


@pytest.mark.parametrize("mark", ["-", "_"])
def test_the_splitters_flags_take_dashes_or_underscores(graph_of, mark):
    def flag(name):
        return "--" + name.replace("_", mark)

    def rules(flags):
        graph = graph_of(f"zoo:with_args {flag('exclude_ops')} aten.erf {flags}")
        return {refusal["rule"] for refusal in graph["refusals"]}

    switches = ("skip_fusion", "allow_non_tensor", "move_non_tensor_nodes_on_boundary")
    assert rules(" ".join(map(flag, switches))) == {"exclude_ops"}
    assert "min_acc_module_size" in rules(f"{flag('min_acc_module_size')}=2")
    assert "max_acc_splits" in rules(f"{flag('max_acc_splits')} 1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("preview absent.pt2", "there is no file absent.pt2"),
        ("preview junk.pt2", "not written by torch.export.save"),
        ("preview pickled.pt2", "cannot load pickled.pt2"),
        ("preview zoo.py", "package.module:factory"),
        ("preview absent.module:build", "No module named 'absent'"),
        ("preview zoo:barre", "Did you mean 'bare'"),
        ("preview zoo:number", "returned a int"),
        ("preview zoo:failing", "no checkpoint at all"),
        ("preview zoo:bare", "give them with --input"),
        ("preview zoo:bare --input 3xeight", "bad input shape '3xeight'"),
        ("preview zoo:bare --input 3x-8", "bad input shape"),
        ("preview zoo:bare --input 3x8:flaot32", "Did you mean 'float32'"),
        ("preview zoo:bare --input 99999999x99999999", "elements"),
        ("preview zoo:bare --input 3x7", "fails on 3x7:float32"),
        ("preview zoo:with_args --device tpu9", "cannot use device"),
        ("preview zoo:with_args --targets openvin", "Did you mean 'openvino'"),
        ("preview zoo:with_args --option verfy=false", "Did you mean 'verify'"),
        ("preview zoo:with_args --max-acc-splits many", "--max-acc-splits"),
        ("preview zoo:with_args --bandwidth 0", "GiB/s"),
        ("preview zoo:with_args -o plan.pdf", "must end in"),
        ("bench zoo:bare --input 3x7", "fails on 3x7:float32"),
        ("run absent.py", "there is no file absent.py"),
        ("run junk.pt2", "not a Python script"),
    ],
)
def test_a_mistake_gets_one_line_with_the_cause(fxsplit, tmp_path, line, cause):
    (tmp_path / "junk.pt2").write_bytes(b"\x00\xff not an archive")
    torch.save({}, tmp_path / "pickled.pt2")
    status, out, err = fxsplit(line)
    assert status in (1, 2)
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


@pytest.mark.parametrize("command", ["preview", "bench"])
def test_require_full_fails_with_the_refusals(fxsplit, command):
    flags = "--targets eager --exclude-ops aten.erf --require-full"
    status, _, err = fxsplit(f"{command} zoo:with_args {flags}")
    assert status == 1
    assert err.count("aten.erf.default at samples.py") == 2


@pytest.mark.parametrize("text", ["2x3", "2X3", "2,3", "(2, 3)", "[2,3]", " 2 x 3 "])
def test_a_shape_may_be_typed_in_any_usual_way(text):
    assert InputSpec.parse(text) == InputSpec(None, (2, 3))


def test_bench_runs_the_engine_and_compares_with_eager(fxsplit):
    status, out, _ = fxsplit("bench zoo:with_args --targets openvino --seconds 0.05")
    assert status == 0
    assert re.search(r"_run_on_acc_0 +openvino .* 1/0", out)
    assert float(re.search(r"relative error +(\S+)", out)[1]) < 1e-5
    assert float(re.search(r"speed-up +(\S+)x", out)[1]) > 0


@pytest.mark.parametrize(
    ("ending", "expected"), [("", 0), ("sys.exit(3)", 3), ("raise KeyError('mine')", 1)]
)
def test_run_reports_however_the_script_ends(fxsplit, tmp_path, ending, expected):
    (tmp_path / "serve.py").write_text(SCRIPT + ending, encoding="utf-8-sig", newline="\r\n")
    argv = sys.argv
    status, out, err = fxsplit("run -o plan.json serve.py --batch_size 4 -o theirs")
    assert status == expected
    assert "arguments: ['--batch_size', '4', '-o', 'theirs']" in out
    assert json.loads((tmp_path / "plan.json").read_text())["graphs"][0]["calls"] == 2
    assert ("KeyError: 'mine'" in err) == ("raise" in ending)
    assert sys.argv is argv


def test_targets_lists_versions_and_how_to_get_what_is_missing(fxsplit, monkeypatch):
    def absent():
        raise ImportError("pip install acme-npu")

    monkeypatch.setitem(registry._BUILT_IN, "acme", absent)
    status, out, _ = fxsplit("targets")
    assert status == 0
    assert re.search(r"^openvino +available +OpenVINO \d+.*CPU", out, re.MULTILINE)
    assert re.search(r"^acme +missing +pip install acme-npu$", out, re.MULTILINE)


def test_the_program_exits_with_one_line_and_a_status(tmp_path):
    command = [sys.executable, "-m", "fxsplit_backend.cli", "preview", str(tmp_path / "a.pt2")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"fxsplit: error: there is no file {tmp_path / 'a.pt2'}\n"
