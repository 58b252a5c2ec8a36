"""Each kind of advice is followed, and has the effect that it promised."""

import importlib.util
import json
import re
import sys

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.report.file import report_file
from tests.report.samples import Picky, Stack, pieces_of, report_of
from tests.report.test_headline import Looping, Recurrent, X, recorded

pytestmark = pytest.mark.usefixtures("no_grad")


def advice(report, kind):
    return next((a for a in report.to_dict()["advice"] if a["obstacles"][0]["kind"] == kind), None)


def graphs(report):
    return len(report.to_dict()["graphs"])


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_ops": ["aten.erf", "aten.tan"]},
        {"exclude_modules": ["layers.1"]},
        {"min_acc_module_size": 99},
        {"max_acc_splits": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_can_be_pasted(options):
    item = advice(report_of(Stack(3), options=options), next(iter(options)))
    pasted = json.JSONDecoder().raw_decode(item["text"], item["text"].index("{"))[0]
    pieces = pieces_of(report_of(Stack(3), options={**options, **pasted}))
    assert len(pieces) == item["pieces_after"] == 1 and pieces[0]["target"]
    assert pasted.get("exclude_ops", ["aten.tan"]) == ["aten.tan"]


@pytest.mark.filterwarnings("ignore:.*GRU")
def test_advice_on_one_excluded_module_keeps_the_others():
    def texts(*patterns):
        report = report_of(Stack(5), options={"exclude_modules": patterns})
        return " ".join(item["text"] for item in report.to_dict()["advice"])

    assert '{"exclude_modules": ["layers.3"]}' in texts("layers.1", "layers.3")
    assert "Take 'layers.1' out of exclude_modules" in texts("layers.1", torch.nn.GRU)


def test_the_report_file_tells_of_the_recompile_limit(tmp_path):
    options = {"targets": ["eager"], "report": (path := tmp_path / "report.txt")}
    fast = torch.compile(lambda x: x + 1, backend="fxsplit", options=options, dynamic=False)
    for size in (*range(2, 12), 2):
        fast(torch.ones(size))
    report_file(path)._flush()  # As at exit.
    assert "new kinds of call run in eager" in " ".join(path.read_text().split())


def test_an_operator_inside_torch_is_named_by_its_layer():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    item = advice(report_of(model, "tanh"), "operator")
    assert "in the layer 1," in item["text"] and ".py" not in item["text"]
    model[1] = nn.Sigmoid()
    assert len(pieces_of(report_of(model, "tanh"))) == item["pieces_after"]


def printed(y):
    print(end="")
    return y


def asked(y):
    torch._dynamo.graph_break()
    return y


@pytest.mark.parametrize(
    ("before", "after", "remedy"),
    [
        (lambda y: y if y.sum() > 0 else -y, lambda y: torch.where(y.sum() > 0, y, -y), "where"),
        (lambda y: y * y.max().item(), lambda y: y * y.max(), "keep it a tensor"),
        (lambda y: y[y > 0].sum(), lambda y: (y * (y > 0)).sum(), "use a mask"),
        (printed, lambda y: y, "move that out"),
        (asked, lambda y: y, "delete that call"),
        (torch.compiler.disable(lambda y: -y), lambda y: -y, "take the decorator off"),
    ],
)
def test_a_break_has_a_remedy(before, after, remedy):
    def around(step):
        def program(x):
            return step(x.sin()).cos()

        return report_of(program)

    assert remedy in advice(around(before), "graph_break")["text"]
    assert graphs(around(after)) == 1 and not around(after).to_dict()["graph_breaks"]


def test_accelerate_compiles_the_parts_of_eager_code():
    class Repeating(nn.Sequential):
        def forward(self, x):
            for _ in range(2):
                if x.sum() > 0:
                    x = -x
                x = self[0](x)
            return x

    model = Repeating(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    report = recorded(torch.compile(model, backend="fxsplit"), (X,))
    assert not graphs(report) and "fxsplit.accelerate" in advice(report, "eager_code")["text"]
    assert pieces_of(recorded(fxsplit.accelerate(model), (X,)))[0]["calls"]["engine"] == 2


def test_a_recurrent_layer_reaches_an_engine_through_accelerate():
    report = recorded(torch.compile(model := Recurrent(), backend="fxsplit"), (X,))
    (item,) = report.to_dict()["advice"]
    assert "fxsplit.accelerate" in item["text"] and "allow_rnn" not in str(report)
    report = recorded(fxsplit.accelerate(model), (X,))
    (piece,) = pieces_of(report)
    assert "aten.lstm.input" in piece["ops"] and piece["calls"]["engine"] == 1
    assert not report.to_dict()["advice"] and not report.to_dict()["graph_breaks"]


def test_a_higher_limit_compiles_further_kinds_of_call():
    def scaled(x, name):
        return x * len(name)

    def run():
        torch.compiler.reset()
        fast = torch.compile(scaled, backend="fxsplit", options={"targets": ["eager"]})
        return recorded(fast, *((X, "a" * n) for n in range(9)))

    report = run()
    assert "new kinds of call run in eager" in str(report) and "unknown line" not in str(report)
    assert "of the FLOPs)" not in str(report) and graphs(report) == 8
    assert "recompile_limit = 64" in advice(report, "recompile_limit")["text"]
    with torch._dynamo.config.patch(recompile_limit=64):
        assert graphs(report := run()) == 9 and not advice(report, "recompile_limit")


def test_accelerate_spares_a_recompile_and_a_warm_up_the_tracing():
    model, calls = Stack(1), [(X,), (X[:3],)]
    report = recorded(torch.compile(model, backend="fxsplit"), *calls)
    assert graphs(report) == 2 and "fxsplit.accelerate" in advice(report, "recompile")["text"]
    assert "fxsplit.warm_up()" in str(report)
    with fxsplit.record() as report:
        with fxsplit.warm_up():
            fxsplit.accelerate(model)(X)
        for args in calls:
            model(*args)
    assert graphs(report) == 1 and not advice(report, "recompile") and "warm_up" not in str(report)


@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
def test_a_large_float_model_is_told_of_int8():
    model, x = nn.Sequential(nn.Linear(2048, 2048)), torch.randn(8, 2048)
    options = advice(recorded(fxsplit.accelerate(model), (x,)), "precision")["options"]
    with fxsplit.warm_up():
        fxsplit.accelerate(model, options)(x)
    report = recorded(model, (x,))
    assert pieces_of(report)[0]["notes"]["precision"]["used"] == "int8"
    assert not advice(report, "precision")


def texts_of(report):
    return [item["text"] for item in report.to_dict()["advice"]]


def test_accelerate_is_advised_only_to_those_who_do_not_use_it():
    first, second = texts_of(recorded(torch.compile(Looping(), backend="fxsplit"), (X,)))
    assert first.startswith("Use fxsplit.accelerate(model)") and "for Looping" in first
    assert re.match(r"At test_headline.py:\d+, compute both sides", second)
    assert texts_of(recorded(fxsplit.accelerate(Looping()), (X,))) == [second]


LIBRARY = """
import torch

class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.eye(8) + 1)

    def forward(self, x):
        x = x.median(0, keepdim=True).values + x
        return torch.linalg.solve(self.weight, (x * 2).repeat(8, 1), left=False) + 1

def printing(x):
    x = x.sin()
    print(end="")
    return x.cos()

class Looping(Experts):
    def forward(self, x):
        for _ in range(2):
            x = x @ self.weight if x.sum() > 0 else -x
        return x
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (path := tmp_path / "site-packages" / "acme" / "layers.py").parent.mkdir(parents=True)
    path.write_text(LIBRARY)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("acme", path))
    monkeypatch.setitem(sys.modules, "acme", module)
    module.__spec__.loader.exec_module(module)
    return module


def test_a_librarys_lines_get_a_statement_and_the_users_own_get_advice(library):
    model = nn.Sequential(library.Experts())

    def program(x):
        return model(x).kthvalue(2, 0).values.exp()

    report = fxsplit.preview(program, (X,), options={"targets": ["openvino"]})
    statement, rewrite = texts_of(report)
    assert statement.startswith("No option and no line of yours changes what acme calls: ")
    assert statement.index("solve") < statement.index("median") and ".py" not in statement
    assert re.match(r"Write aten.kthvalue.default at test_advice.py:\d+ with other", rewrite)
    assert "aten.median.dim at layers.py:10" in report.to_text(full=True)


def test_the_author_of_a_target_is_told_what_to_add_for_a_library(library):
    (text,) = texts_of(report_of(nn.Sequential(library.Experts()), "repeat"))
    assert text.startswith("Have picky accept aten.repeat.default in the layer 0: that would join")


def test_nobody_is_told_to_remove_a_librarys_graph_break(library):
    report = report_of(library.printing)
    assert graphs(report) == 2 and "(a line of acme)" in str(report) and not texts_of(report)
    (text,) = texts_of(report_of(library.Looping()))
    assert text.startswith("Use fxsplit.accelerate(model)")


def test_each_operator_stands_with_its_own_line_and_the_weightiest_is_first():
    def program(x):
        a = (x + 1).erf()
        b = a.tan()
        c = b.sinh()
        d = c @ x.T.repeat(1, 64)
        return d + 1

    first = program.__code__.co_firstlineno
    report = report_of(program, "erf", "tan", "sinh", "mm")
    named = re.findall(r"aten\.(\w+)\.default at test_advice.py:(\d+)", texts_of(report)[0])
    lines = {"mm": first + 4, "erf": first + 1, "tan": first + 2}
    assert [(op, int(line)) for op, line in named] == list(lines.items())
    assert re.search(r"On the host: 4 nodes\n  aten.mm.default", str(report))


def test_work_outranks_cuts():
    def program(x):
        for _ in range(3):
            x = x.erf() + 1
        return x.repeat(1, 8) @ torch.ones(64, 64)

    assert "aten.mm.default" in texts_of(report_of(program, "erf", "mm"))[0]


def test_advice_that_gains_nothing_is_dropped():
    def ends_in_a_break(x):
        x = x.sin()
        print(end="")
        return x

    report = report_of(lambda x: ((x + 1).erf().tan() + 1) @ torch.ones(8, 4096), "erf", "tan")
    assert [len(item["obstacles"]) for item in report.to_dict()["advice"]] == [2]
    assert not texts_of(report_of(ends_in_a_break))


def test_float64_is_blamed_and_not_the_operators_that_have_it():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).double()
    (text,) = texts_of(fxsplit.preview(model, (X.double(),)))
    assert text.startswith("If float32 will do, use that for aten.addmm.default in the layer 0")
    assert [piece["target"] for piece in pieces_of(fxsplit.preview(model.float(), X))] == [
        "openvino"
    ]


def test_an_operator_on_two_lines_is_named_once():
    def program(x):
        small = x[:1].erf()
        return (x + small).erf()

    line = program.__code__.co_firstlineno
    places = f"at test_advice.py:{line + 2} (and at test_advice.py:{line + 1}), or write it"
    assert f"aten.erf.default {places}" in texts_of(report_of(program, "erf"))[0]


def test_a_jagged_tensors_graph_gets_advice():
    x = torch.nested.nested_tensor([X[:1], X[1:]], layout=torch.jagged)
    options = {"targets": [Picky("erf")]}
    report = fxsplit.preview(lambda x: x.sin().erf(), (x,), options=options, dynamic=True)
    assert "accept aten.erf.default" in texts_of(report)[0]
