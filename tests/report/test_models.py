"""Each warning and each cause belongs to its own model, by name."""

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from tests.report.samples import Picky, Stack
from tests.report.test_headline import Looping, Recurrent, X, recorded

pytestmark = pytest.mark.usefixtures("no_grad")


class Encoder(Stack):
    pass


class Decoder(Stack):
    pass


class Shy(Picky):
    def lower(self, region):
        def run(*args):
            raise fxsplit.Declined("it is shy")

        return run


class Wrong(Picky):
    def lower(self, region):
        return lambda *args: [y + 1 for y in region.module(*args)]


def plain(model, options=None):
    return torch.compile(model, backend="fxsplit", options=options or {"targets": ["eager"]})


@pytest.mark.parametrize(("entry", "target"), [(plain, Shy), (fxsplit.accelerate, Wrong)])
def test_a_warning_about_a_piece_names_its_model(entry, target):
    with pytest.warns(fxsplit.FxsplitWarning) as warned:
        for kind in (Encoder, Decoder):
            entry(kind(1), {"targets": [target()]})(X)
    names = [str(each.message).partition(" on picky")[0] for each in warned]
    assert names == ["Encoder's _run_on_acc_0", "Decoder's _run_on_acc_0"]


def test_a_warning_about_an_option_names_its_model():
    with pytest.warns(fxsplit.FxsplitWarning, match="matches no module.* about Encoder"):
        plain(Encoder(1), {"targets": ["eager"], "exclude_modules": ["head"]})(X)


def test_a_report_of_two_models_says_whose_each_graph_and_each_break_is():
    def pooled(x):
        x = x.sin()
        print(end="")
        return x.mean()

    first, second, third = plain(Encoder(1)), plain(Looping()), plain(pooled)
    report = recorded(lambda x: (first(x), second(x), third(x)), (X,))
    data = report.to_dict()
    names = [graph["model"]["name"] for graph in data["graphs"]]
    assert list(dict.fromkeys(names)) == ["Encoder", "Looping", "pooled"]
    owners = {each["code"]: [m["name"] for m in each["models"]] for each in data["graph_breaks"]}
    assert owners == {"if x.sum() > 0:": ["Looping"], 'print(end="")': ["pooled"]}
    assert "0 inference (Encoder)" in str(report) and "in Looping: Python branches" in str(report)


def test_gradients_are_named_and_an_earlier_model_is_not_blamed():
    (lstm := plain(Recurrent()))(X)
    model = fxsplit.accelerate(nn.Sequential(nn.Linear(8, 8)).eval())
    with torch.enable_grad(), pytest.warns(fxsplit.FxsplitWarning, match="gradients on"):
        report = recorded(model, (X,), (X,))
    assert "2 calls of Sequential ran in eager, as gradients were on." in str(report)
    assert "torch.no_grad()" in str(report) and not report.to_dict()["graph_breaks"]
    assert not recorded(model).to_dict()["graph_breaks"]
    assert "in Recurrent: it calls a recurrent layer" in str(recorded(lstm, (X,)))


def test_a_function_that_the_model_calls_is_blamed_for_that_model_alone():
    def stepping(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    class Caller(nn.Module):
        def forward(self, x):
            return stepping(x)

    caller, other = plain(Caller()), plain(Looping())
    caller(X), other(X)
    for model, line in ((caller, 'print(end="")'), (other, "if x.sum() > 0:")):
        assert [each["code"] for each in recorded(model, (X,)).to_dict()["graph_breaks"]] == [line]
