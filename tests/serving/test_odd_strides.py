"""An argument's odd strides cost a copy, and a trace only where a copy could change a result."""

import copy

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.frontend import copyable
from tests.spies import served

LAYOUTS = {
    "sliced": lambda: torch.randn(9, 16)[3:7, ::2],
    "dense": lambda: torch.randn(4, 8),
    "transposed": lambda: torch.randn(8, 4).T,
    "expanded": lambda: torch.randn(8).expand(4, 8),
    "offset": lambda: torch.randn(9, 8)[3:7],
    "reshaped": lambda: torch.randn(32).view(4, 8),
    "one row": lambda: torch.randn(8).as_strided((1, 8), (3, 1)),
}


class Model(nn.Module):
    def __init__(self, body=lambda m, x: m.layer(x).relu()):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.body = nn.Linear(8, 8), body
        self.eval()

    def forward(self, x, *rest):
        return self.body(self, x, *rest)


def traces_of(model):
    return sum(map(len, model.forward.accelerator.traces.values()))


def observed(model, layout):
    """All that a caller can see: values, strides, and what shares the argument's memory."""
    torch.manual_seed(1)
    x = LAYOUTS[layout]()
    results = torch.utils._pytree.tree_leaves([model(x), vars(model).get("kept", ())])
    memory = x.untyped_storage().data_ptr()
    facts = [(y is x, y.untyped_storage().data_ptr() == memory, *y.stride()) for y in results]
    return x, results, facts


@pytest.mark.parametrize("first", ["dense", "sliced", "transposed", "reshaped"])
def test_one_trace_serves_every_layout_whichever_comes_first(first):
    fast, plain = fxsplit.accelerate(Model()), Model()
    with fxsplit.record() as report:
        for layout in (first, *LAYOUTS):
            torch.testing.assert_close(observed(fast, layout), observed(plain, layout))
    assert traces_of(fast) == 1 and served(report) == (1 + len(LAYOUTS), 0)


def test_a_loaded_trace_serves_every_layout(saved):
    file = saved(Model(), lambda model: model(x=LAYOUTS["transposed"]()))
    fast, plain = fxsplit.load(Model(), file, {"on_miss": "raise"}), Model()
    with fxsplit.record() as report:
        for make in LAYOUTS.values():
            torch.testing.assert_close(fast(x=(x := make())), plain(x))
    assert served(report) == (len(LAYOUTS), 0)


def test_a_result_that_follows_its_argument_costs_a_trace_only_for_another_order():
    fast, plain = (Model(lambda m, x: (x + m.layer(x)).relu_()) for _ in range(2))
    fxsplit.accelerate(fast)
    for layout, traces in (("dense", 1), ("sliced", 1), ("transposed", 2)):
        torch.testing.assert_close(observed(fast, layout), observed(plain, layout))
        assert traces_of(fast) == traces


def _keeps(model, x):
    model.kept = x
    return model.layer(x)


def _writes_what_may_be_a_view(model, x):
    x.T.contiguous().mul_(2)
    return model.layer(x)


def _breaks(model, x):
    y = model.layer(x)
    torch._dynamo.graph_break()
    return y + x.mul_(2)


BODIES = {
    "writes": lambda m, x: m.layer(x.mul_(2)),
    "returns it": lambda m, x: (m.layer(x), x),
    "returns a view": lambda m, x: (m.layer(x), x[1:]),
    "returns an attribute": lambda m, x: (m.layer(x), x.T),
    "keeps it": _keeps,
    "asks": lambda m, x: m.layer(x) * (2 + x[:2].is_contiguous()),
    "reads strides": lambda m, x: m.layer(x) * x.stride(1),
    "draws": lambda m, x: m.layer(torch.rand_like(x)),
    "writes what may be a view": _writes_what_may_be_a_view,
    "breaks": _breaks,
}


@pytest.mark.parametrize("body", BODIES)
def test_code_that_could_tell_a_copy_gets_the_argument_itself(body):
    fast, plain = fxsplit.accelerate(Model(BODIES[body])), Model(BODIES[body])
    with fxsplit.record() as report:
        for layout in ("transposed", "sliced", "transposed"):
            torch.testing.assert_close(observed(fast, layout), observed(plain, layout))
    assert served(report)[0] >= 3


def test_a_write_to_another_argument_shows_in_one_that_shares_its_memory():
    def call(model):
        torch.manual_seed(1)
        return model((whole := torch.randn(4, 16))[:, ::2], whole), whole

    plain = Model(lambda m, x, whole: whole.mul_(2).sum() + m.layer(x))
    torch.testing.assert_close(call(fxsplit.accelerate(copy.deepcopy(plain))), call(plain))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]])
def test_a_tensor_that_is_given_twice_stays_one(wrap):
    plain = Model(lambda m, x, y: m.layer(x) * (2 + (x is (y[0] if type(y) is list else y))))
    fast, x = fxsplit.accelerate(copy.deepcopy(plain)), LAYOUTS["sliced"]()
    torch.testing.assert_close(fast(x, wrap(x)), plain(x, wrap(x)))


def test_an_argument_that_the_model_holds_stays_that_tensor():
    plain = Model(lambda m, x: m.layer(x) * (2 if x is m.held else 3))
    fast = fxsplit.accelerate(copy.deepcopy(plain))
    fast.held = plain.held = LAYOUTS["sliced"]()
    for x in (LAYOUTS["dense"](), plain.held):
        torch.testing.assert_close(fast(x), plain(x))


def test_a_miss_that_runs_in_eager_gets_the_argument_itself():
    fast, plain = fxsplit.accelerate(Model(BODIES["writes"]), {"on_miss": "eager"}), Model()
    plain.body = fast.body
    with pytest.warns(fxsplit.FxsplitWarning, match="runs in eager"):
        torch.testing.assert_close(observed(fast, "sliced"), observed(plain, "sliced"))


def test_a_crop_of_a_channels_last_image_stays_channels_last():
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True)).eval()
    fast = fxsplit.accelerate(copy.deepcopy(plain))
    whole, large = (torch.randn(2, n, n, 3).permute(0, 3, 1, 2) for n in (8, 12))
    for image in (whole, large[:, :, 2:10, 1:9]):
        torch.testing.assert_close(fast(image), plain(image), check_stride=True)
    assert traces_of(fast) == 1


def test_the_operators_that_count_as_dense_are():
    x, functional = torch.randn(4, 4, 4).permute(2, 0, 1), nn.functional
    index, rows = x.argsort(1).permute(1, 2, 0), x[0].T
    given = {"linear": (x, rows), "embedding": (index, rows), "conv1d": (x, x)}
    given |= {"layer_norm": (x, [4]), "gather": (x, 1, index), "index_select": (x, 1, index[0, 0])}
    given |= {"matmul": (rows, x), "mm": (rows, rows), "bmm": (x, x), "addmm": (rows,) * 3}
    given |= {"baddbmm": (x,) * 3, "repeat": (x, 1, 1, 1), "new_full": (x, x.shape, 1)}
    for name in copyable._DENSE:
        function = getattr(torch.Tensor, name, None) or getattr(functional, name)
        for y in (x, x.mT, x.transpose(0, 2)):
            args = given.get(name, (x, x.shape if name.startswith("new_") else 1))
            assert function(*(y if arg is x else arg for arg in args)).is_contiguous(), name
