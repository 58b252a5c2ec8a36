"""A miss is explained in terms of the call's arguments and the model's attributes."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend._torch import guards
from fxsplit_backend._torch.sources import Values
from fxsplit_backend.frontend.guards.conditions import why_it_fails
from fxsplit_backend.frontend.guards.paths import Paths
from fxsplit_backend.frontend.guards.words import complaint_in_words

X, MASK = torch.ones(3, 6, 8), torch.ones(3, 6)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = nn.Sequential(nn.Linear(8, 8)), 2
        self.eval()

    def forward(self, x, mask, *, negate=False, bias=None):
        y = self.layers(x) * mask[..., None] * (self.scale if mask.shape[1] > 1 else 0)
        return -y if negate or bias is not None else y, mask


def why(model, *args, **kwargs):
    with pytest.raises(fxsplit.FxsplitError) as raised:
        model(*args, **kwargs)
    return re.search(r"a call of forward: (.*)\. on_miss", str(raised.value))[1]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_miss_names_the_argument_or_the_attribute(saved, is_loaded):
    usual = {"negate": False, "bias": None}
    file = saved(model := Model(), lambda model: model(X, MASK, **usual), on_miss="raise")
    model = fxsplit.load(Model(), file) if is_loaded else model
    model(X, MASK, **usual)
    said = functools.partial(why, model, **usual)
    square = torch.ones(6, 6, 8), torch.ones(6, 6).T
    for found, expected in [
        (said(X, MASK, negate=True), "negate is True, and was False"),
        (said(X, MASK, bias=MASK), "bias is a tensor, and was None"),
        (said(X, MASK, other=1), "other is given, and was not"),
        (why(model, X, MASK, negate=False), "bias is no longer given"),
        (said(X, mask=MASK), "mask is given by keyword, and was by position"),
        (said(X, MASK.int()), "mask is int32, and was float32"),
        (said(X.to("meta"), MASK), "x is on meta, and was on cpu"),
        (said(X[0], MASK), "x has 2 axes, and the graph is for 3"),
        (said(torch.ones(3, 6, 9), MASK), "x has size 9 on axis 2, and the graph is for 8"),
        (said(*square), "mask lies in memory in another way than the graph is for"),
        (
            said(torch.ones(3, 1, 8), torch.ones(3, 1)),
            "x has size 1 on axis 1, and the graph is for 2 or more",
        ),
        (
            said(X, torch.ones(2, 6)),
            "mask has size 2 on axis 0 and x has size 3 on axis 0, and the graph is for equal ones",
        ),
    ]:
        assert found == expected
    assert re.search("mask is (None|no longer a tensor)", said(X, None))
    model.layers[0].weight.data = torch.ones(8, 8, dtype=torch.float64)
    assert said(X, MASK) == "self.layers.0.weight is float64, and was float32"
    model.float().scale = 3
    assert said(X, MASK) == "self.scale is 3, and was 2"


def _frame(self, args, kwargs):
    pass


LOCALS = {"self": Model(), "args": (X, MASK, 5), "kwargs": {"box": SimpleNamespace(count=7)}}
PATHS = Paths(_frame.__code__, LOCALS)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("L['args'][2]", "argument 3"),
        ("L['kwargs']['cache'].layers[0].keys", "cache.layers[0].keys"),
        ("___from_numpy(L['args'][0])", "x"),
        ("L['self']._modules['a'].__dict__['b']", "self.a.b"),
        ("type(L['self']).__mro__[1].__dict__['scale']", "self.scale"),
        ("dict.__getitem__(L['table'], 'key')", "table['key']"),
        ("list(dict.keys(L['table']))[0]", "a part of table"),
        ("___tuple_iterator_getitem(L['rows'], 1).size", "a part of rows"),
        ("L['self'].act.__closure__[0].cell_contents", "a variable of self.act"),
        ("G['__import_torch_dot_nn'].relu.__defaults__[0]", "a default of torch.nn.relu"),
        ("G['__builtins_dict___3']['len']", "len"),
        ("L['___stack0'][1]", "an intermediate value"),
        ("<ephemeral: L['rows']>", "rows"),
        ("", "something that it reads"),
    ],
)
def test_any_path_has_a_plain_name(path, name):
    assert PATHS.name(path) == name


@pytest.mark.parametrize(
    ("condition", "ending"),
    [
        ("1 <= {n} and {n} <= 4", "x has size 6 on axis 1, and the graph is for 4 or less"),
        ("({n} % 4) == 0", "x has size 6 on axis 1, and the graph is for a multiple of 4"),
        ("{n} != 6", "x has size 6 on axis 1, and the graph is for any other"),
        ("max(1, {n} // 4) > 1", "x has size 6 on axis 1, which the graph is not for"),
        ("{n} + L['kwargs']['box'].count < 9", "and box.count is 7, which the graph is not for"),
        (
            "2 <= L['args'][1].stride()[1]",
            "mask lies in memory in another way than the graph is for",
        ),
        ("2 <= L['kwargs']['box'].keys.size()[0]", "box.keys is missing, or of another kind"),
    ],
)
def test_any_condition_on_sizes_has_plain_words(condition, ending):
    evaluate = functools.partial(guards.evaluate, values=Values(LOCALS, {}))
    assert why_it_fails(condition.format(n="L['args'][0].size()[1]"), PATHS, evaluate).endswith(
        ending
    )


def test_what_only_dynamo_can_tell_has_plain_words_too():
    model = fxsplit.accelerate(nn.Bilinear(8, 8, 4).eval(), {"on_miss": "raise"})
    with fxsplit.warm_up():
        model(X, X.clone())
    assert why(model, X, X) == "two of its inputs are now one tensor"
    assert complaint_in_words("___check_obj_id(L['args'][1].f, 1)", PATHS) == "mask.f has changed"
