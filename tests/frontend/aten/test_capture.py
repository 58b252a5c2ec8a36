import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from tests.spies import compiled, perceptron

X = torch.linspace(-1, 1, 16).view(2, 8)


def refusals(fast, backward=False):
    with fxsplit.record() as report, torch.set_grad_enabled(backward):
        result = fast(X)
        if backward:
            result.sum().backward()
    return [refusal for graph in report.to_dict()["graphs"] for refusal in graph["refusals"]]


@pytest.mark.parametrize("name", ["1", "gate", "my-gate", "gate 1", "class", "<b>f(1)</b>"])
def test_a_bare_sequential_has_paths_and_source_lines(name):
    inner = nn.Sequential(OrderedDict([(name, nn.GELU())]))
    model = nn.Sequential(nn.Linear(8, 8), inner)
    (refusal,) = refusals(compiled(model, "eager", exclude_modules=[f"1.{name}"]))
    assert (refusal["op"], refusal["module"]) == ("aten.gelu.default", f"1.{name}")
    assert re.fullmatch(r"activation\.py:\d+", refusal["source"])


def test_a_bare_torch_function_goes_by_the_line_that_called_it():
    (refusal,) = refusals(compiled(torch.tanh, "eager", exclude_ops="aten.tanh"))
    assert refusal["source"].startswith("test_capture.py:")


def test_every_node_of_a_training_graph_has_a_source_line():
    class Nothing(fxsplit.targets.Eager):
        def refusal(self, node):
            return "no"

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    found = refusals(compiled(model, Nothing()), backward=True)
    assert any("backward" in refusal["op"] for refusal in found)
    assert all(refusal["source"] for refusal in found)


def test_eval_without_no_grad_warns_once_and_keeps_its_gradients():
    fast = compiled(model := perceptron())
    with pytest.warns(fxsplit.FxsplitWarning, match=r"eval\(\).*no_grad") as warned:
        fast(torch.randn(3, 8))
        result = fast(X)
    assert len(warned) == 1
    got, want = (torch.autograd.grad(y.sum(), model[0].weight) for y in (result, model(X)))
    torch.testing.assert_close(got, want)


def test_eval_without_no_grad_warns_for_a_model_inside_a_function():
    model = perceptron()
    with pytest.warns(fxsplit.FxsplitWarning, match="Sequential is in eval"):
        compiled(lambda x: model(x) + 1, "eager")(X)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (perceptron().train(), X),
        (perceptron().requires_grad_(False), X),
        (perceptron(), X.clone().requires_grad_()),
        (nn.Sequential(perceptron(), nn.Linear(4, 2)), X),
    ],
    ids=["training", "no parameter learns", "the input's gradient is wanted", "a part is in eval"],
)
def test_gradients_that_are_meant_get_no_warning(model, x, recwarn):
    compiled(model, "eager")(x)
    assert not [warning for warning in recwarn if warning.category is fxsplit.FxsplitWarning]


@pytest.mark.parametrize("exclude_ops", [[], ["aten.native_group_norm"]])
def test_a_group_norm_takes_a_single_channels_last_image(exclude_ops):
    """A diffusion UNet's attention block leaves its result like that."""

    def block(tokens, image):
        return torch.group_norm((tokens.mT.reshape(image.shape) + image) / 1.0, 4)

    args = torch.randn(1, 16, 32), torch.randn(1, 32, 4, 4)
    fast = torch.compile(block, backend="fxsplit", options={"exclude_ops": exclude_ops})
    with fxsplit.record() as report:
        torch.testing.assert_close(fast(*args), block(*args), atol=1e-4, rtol=1e-4)
    assert report.to_dict()["graphs"][0]["pieces"][0]["calls"]["engine"] == 1
