"""What docs/targets-guide.md tells a vendor is what happens."""

import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsplit_backend as fxsplit
from tests.report.samples import Picky
from tests.spies import pieces, served

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/targets-guide.md").read_text()
NumPy = runpy.run_path(str(ROOT / "examples/numpy_target.py"))["NumPy"]
pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("error::fxsplit_backend.FxsplitWarning"),
]


def block(start):
    return re.search(rf"```\w*\n({re.escape(start)}.*?)```", GUIDE, re.DOTALL)[1]


def fixed_target():
    imports, _, method = block("from torch.utils._pytree").partition("\n\n")
    scope = {"torch": torch, "NumPy": NumPy}
    exec(f"{imports}\nclass Fixed(NumPy):\n" + re.sub("(?m)^", "    ", method), scope)
    return scope["Fixed"]()


def perceptron():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()


def test_each_layer_arrives_as_the_table_says():
    rows = re.findall(r"(?m)^\| `((?:F\.|x ).*?)` \| (.*?) \|(.*)\|$", GUIDE)
    shapes = {"x": (2, 4, 8), "w": (8, 8), "b": (8,), "kernel": (4, 4, 3), "q": (1, 2, 4, 8)}
    inputs = {name: torch.rand(shape) for name, shape in (shapes | {"mean": 4, "var": 4}).items()}
    assert len(rows) == 10
    for call, operators, results in rows:
        function = eval(f"lambda {', '.join(inputs)}: {call}", {"F": F})
        (piece,) = pieces(fxsplit.preview(function, (), inputs, {"targets": [Picky()]}))
        unpacking = ["operator.getitem"] * bool(results.strip())
        assert set(piece["ops"]) == {*re.findall("`(.*?)`", operators), *unpacking}, call


def test_the_listing_is_the_guides_and_the_example_runs_a_tuples_operator(capsys):
    norm, x = nn.LayerNorm(8), torch.randn(4, 8)

    def model(x):
        return F.gelu(norm(x) * 0.5)

    exec(block("with torch.no_grad():"), {**globals(), "model": model, "x": x})
    assert block("  target  operator") in capsys.readouterr().out
    with fxsplit.record() as report:
        fast = torch.compile(model, backend="fxsplit", options={"targets": [NumPy()]})
        torch.testing.assert_close(fast(x), model(x))
    assert "aten.native_layer_norm.default" in pieces(report)[0]["ops"] and served(report) == (1, 0)


def test_a_target_of_fixed_sizes_gets_a_warning_and_advice_that_work():
    model, x = fxsplit.accelerate(perceptron(), {"targets": [fixed_target()]}), torch.randn(4, 8)
    message = "No node of Sequential reaches numpy: aten.addmm.*dynamic=False to fxsplit.accelerate"
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning, match=message):
        model(x)
    (item,) = report.to_dict()["advice"]
    assert item["text"].startswith("Pass dynamic=False to fxsplit.accelerate")
    with fxsplit.record() as report:
        fxsplit.accelerate(model, dynamic=False)(x)
    assert [(piece["target"], piece["calls"]["engine"]) for piece in pieces(report)] == [
        ("numpy", 1)
    ]


def test_the_guides_lines_serve_an_engine_of_fixed_shapes():
    model, plain = perceptron(), perceptron()
    plain.load_state_dict(model.state_dict())
    exec(block("fxsplit.accelerate("), {**globals(), "model": model, "target": fixed_target()})
    with fxsplit.record() as report, pytest.warns(fxsplit.FxsplitWarning, match="runs in eager"):
        for rows in (1, 4, 16, 5):
            torch.testing.assert_close(model(x := torch.randn(rows, 8)), plain(x))
    assert served(report) == (3, 0)


def test_a_second_shape_that_leaves_the_target_is_told_of():
    fast = torch.compile(perceptron(), backend="fxsplit", options={"targets": [fixed_target()]})
    message = "reaches numpy at its new shapes.*dynamic=False to torch.compile"
    with fxsplit.record() as report:
        fast(torch.randn(4, 8))
        with pytest.warns(fxsplit.FxsplitWarning, match=message):
            fast(torch.randn(5, 8))
    assert "dynamic=False" in str(report) and "dynamic=True" not in str(report)


class Broken(nn.Linear):
    def forward(self, x):
        x = F.linear(x, self.weight)
        torch._dynamo.graph_break()
        return x.median()


def broken(x):
    x = x.erf()
    print(end="")
    return x.sin()


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"targets": [Picky("erf", "sin")]}, 1),
        ({"targets": [Picky("erf", "sin"), "eager"]}, 1),
        ({"targets": [Picky()], "min_acc_module_size": 9}, 1),
        ({"targets": [Picky("erf")]}, 0),
        ({"targets": ["eager", Picky()]}, 0),
        ({"targets": [Picky()], "exclude_ops": ["aten.erf", "aten.sin"]}, 0),
    ],
)
def test_a_model_gets_one_warning_if_none_of_its_graphs_reaches_the_first_target(options, count):
    fast = torch.compile(broken, backend="fxsplit", options=options)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        fast(torch.ones(2)), fast(torch.ones(2))
    ours = [str(each.message) for each in warned if each.category is fxsplit.FxsplitWarning]
    assert [message.partition(":")[0] for message in ours] == [
        "No node of broken reaches picky"
    ] * count


def test_a_loaded_model_gets_no_warning_for_a_graph_after_its_break(tmp_path):
    def accelerated():
        return fxsplit.accelerate(Broken(8, 8).eval(), {"targets": ["openvino"]})

    (model := accelerated())(x := torch.randn(4, 8))
    fxsplit.save(model, tmp_path / "model")
    with fxsplit.record() as report:
        fxsplit.load(accelerated(), tmp_path / "model")(x)
    assert [piece["target"] for piece in pieces(report)] == ["openvino", None]
