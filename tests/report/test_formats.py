import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.report import words
from fxsplit_backend.report.page import Table
from tests.report.samples import ERF_SOURCE, Block, Picky, Stack, report_of

ODD_NAMES = ['<b>"bold"</b>', 'say "hi" \\N \\', '"a" &amp; b', "[red]x[/red] {y|z}", '"naïve" 層']

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


@pytest.fixture(scope="module")
def report():
    return report_of(Stack(3), "erf")


@pytest.fixture(scope="module")
def odd_report():
    model = nn.Sequential()
    for name in ODD_NAMES:
        model.add_module(name, Block())
    return report_of(model, options={"targets": [Picky("erf", reason="<i>no</i> \x1b[2J{}")]})


def test_a_transformer_fits_one_screen_with_its_layers_folded():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        hidden_size=8, num_attention_heads=2, intermediate_size=8, num_hidden_layers=6
    )
    with torch.no_grad():
        ids = torch.ones(1, 4, dtype=torch.int64)
        options = {"targets": [Picky("gelu")]}
        report = fxsplit.preview(transformers.BertModel(config).eval(), (ids,), options=options)
    text = str(report)
    assert len(text.splitlines()) <= 24
    assert "6 x aten.gelu.default" in text
    assert "encoder.layer.*.intermediate.intermediate_act_fn" in text
    assert "_run_on_cpu_1 +5 alike" in text
    assert "_run_on_cpu_11" in report.to_text(full=True)


def test_what_the_screen_leaves_out_is_counted():
    names = ["sin", "cos", "tan", "erf", "exp", "tanh", "sinh", "cosh", "atan", "neg", "abs"]

    def many(x):
        for name in names:
            x = getattr(torch, name)(x) + 1
        return x

    report = report_of(many, *names)
    assert len(str(report).splitlines()) <= 40
    assert "... and 6 more" in str(report)
    assert all(f"it has no {name}" in report.to_text(full=True) for name in names)


def test_the_text_names_operator_line_and_reason(report):
    assert f"3 x aten.erf.default at {ERF_SOURCE}, in layers.*" in str(report)
    assert "picky: it has no erf" in str(report)


def test_names_stay_text_in_the_terminal(odd_report):
    text = odd_report.to_text(full=True)
    assert all(name in text for name in ODD_NAMES)
    assert "\x1b" not in text


def drawn(source):
    svg = subprocess.run(["dot", "-Tsvg"], input=source.encode(), capture_output=True, check=True)
    assert svg.stderr == b""
    return ElementTree.fromstring(svg.stdout)


@needs_dot
def test_names_stay_text_in_dot(odd_report):
    lines = [text.text for text in drawn(odd_report.to_dot()).iterfind(".//{*}text")]
    assert set(ODD_NAMES) <= set(lines)


@needs_dot
def test_dot_colours_nodes_by_support_and_boxes_each_piece():
    svg = drawn(report_of(Stack(1), "erf", options={"min_acc_module_size": 2}).to_dot())
    nodes = svg.findall(".//{*}g[@class='node']")
    fill = {node.find("{*}text").text: node.find("{*}path").get("fill") for node in nodes}
    assert fill["aten.t.default"] == fill["aten.addmm.default"]
    assert len({fill[f"aten.{op}"] for op in ("t.default", "erf.default", "mul.Tensor")}) == 3
    boxes = [box.find("{*}text").text for box in svg.findall(".//{*}g[@class='cluster']")]
    assert {"_run_on_acc_0 on picky", "_run_on_cpu_1 on the host"} <= set(boxes)


def test_dot_draws_one_piece_with_its_inputs(report):
    source = report.to_dot(piece="_run_on_cpu_1")
    assert source.count("aten.erf.default") == source.count("->") == 1
    assert "aten.addmm" not in source
    with pytest.raises(ValueError, match="no piece '_run_on_cpu_2'"):
        report.to_dot(piece="_run_on_cpu_2")


def test_a_saved_report_loads_again_whole(tmp_path):
    report = report_of(Stack(2), "erf", trial=True)
    table = Table("Slowest modules", ["module", "ms"], [["layers.0", 1.5]], "Fused.", ["layers.0"])
    report.attach(table, {0: {"addmm": {"engine time": "41 us"}}})
    report.save(tmp_path / "plan.json")
    loaded = fxsplit.Report.load(tmp_path / "plan.json")
    assert loaded.to_dict() == report.to_dict()
    for form in (str, fxsplit.Report.to_html, fxsplit.Report.to_dot):
        assert form(loaded) == form(report)
    assert "layers.0  1.5" in str(loaded)
    assert "41 us" in loaded.to_html()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_loads_as_windows_saves_it(odd_report, tmp_path, encoding):
    text = json.dumps(odd_report.to_dict(), indent=1, ensure_ascii=False)
    (tmp_path / "plan.json").write_text(text, encoding=encoding, newline="\r\n")
    assert fxsplit.Report.load(tmp_path / "plan.json").to_dict() == odd_report.to_dict()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "is not JSON"),
        (lambda text: "[]", "not an fxsplit report"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "has schema 2"),
        (lambda text: text.replace('"bytes_in"', '"x"'), r"pieces\[0\].bytes_in is missing"),
        (lambda text: text.replace('"engine": 0', '"engine": "0"'), "engine is '0', where int"),
    ],
)
def test_a_spoilt_file_is_refused_with_the_cause(report, tmp_path, spoil, message):
    (tmp_path / "plan.json").write_text(spoil(json.dumps(report.to_dict())))
    with pytest.raises(ValueError, match=message):
        fxsplit.Report.load(tmp_path / "plan.json")


def test_save_goes_by_the_suffix_and_leaves_nothing_else(report, tmp_path):
    starts = {"a.txt": "fxsplit preview", "a.JSON": "{", "a.html": "<!doctype", "a.dot": "digraph"}
    for name, start in starts.items():
        report.save(str(tmp_path / "new" / name))
        assert (tmp_path / "new" / name).read_text().startswith(start)
    with pytest.raises(ValueError, match=r"\.txt, \.json, \.html, \.dot"):
        report.save(tmp_path / "new" / "a.pdf")
    assert {path.name for path in (tmp_path / "new").iterdir()} == set(starts)


def test_an_empty_report_has_every_format(tmp_path):
    with fxsplit.record() as report:
        pass
    assert report.to_dict()["graphs"] == []
    assert "No graph ran" in report.to_html()
    assert report.to_dot().startswith("digraph")


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0%"), (1e-9, "<0.1%"), (0.5, "50%"), (0.99999, ">99.9%"), (1, "100%")]
)
def test_a_share_is_never_rounded_to_none_or_all(share, text):
    assert words.percent(share) == text
