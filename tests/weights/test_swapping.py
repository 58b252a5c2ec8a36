"""`torch.utils.swap_tensors` refuses a tensor to which there is a weak reference."""

import copy

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from tests.spies import served


class Network(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
        self.breaks = breaks
        self.eval()

    def forward(self, x):
        x = self.norm(self.first(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.last(x).squeeze() if self.breaks else self.last(x)


@pytest.fixture(autouse=True)
def _swapping(no_grad):
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


def _loaded(model, path):
    (first := fxsplit.accelerate(copy.deepcopy(model)))(torch.randn(4, 8))
    fxsplit.save(first, path)
    return fxsplit.load(model, path)


WAYS = {
    "compile": lambda model, path: torch.compile(model, backend="fxsplit"),
    "accelerate": lambda model, path: fxsplit.accelerate(model),
    "load": _loaded,
}


def _swap_each(model, other):
    for name, parameter in model.named_parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(2 * other[name]))


CHANGES = [
    lambda model, other: model.load_state_dict(other),
    lambda model, other: model.half().float(),
    _swap_each,
    lambda model, other: model.load_state_dict(copy.deepcopy(other), assign=True),
]


@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "with a break and a restart"])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_weights_may_be_swapped_and_the_next_call_sees_it(way, breaks, tmp_path):
    model, other, x = Network(breaks), Network().state_dict(), torch.randn(4, 8)
    eager, fast = copy.deepcopy(model), way(model, tmp_path / "model")
    with fxsplit.record() as report:
        for change in CHANGES:
            for _ in range(2):
                torch.testing.assert_close(fast(x), eager(x))
            change(model, other)
            change(eager, other)
        torch.testing.assert_close(fast(x), eager(x))
    assert served(report) == (9 * (1 + breaks), 0)


def test_weights_may_be_swapped_after_a_preview():
    model, other = Network(), Network().state_dict()
    _preview = fxsplit.preview(model, (torch.randn(4, 8),))
    model.load_state_dict(other)
    torch.testing.assert_close(model.state_dict(), other)
