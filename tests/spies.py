"""Real targets that note what they are asked to lower, and what tests ask of a report."""

import dataclasses

import torch
from torch import nn

from fxsplit_backend import _torch
from fxsplit_backend.targets import OpenVINO


class Borrowing(OpenVINO):
    """A base for a target that gets the model's own weights, though it has a `lower` of its own."""

    @property
    def abilities(self):
        return dataclasses.replace(super().abilities, borrows_weights=True)


class Spy(Borrowing):
    """`lowered` has, for each lowering, the addresses of its frozen weights."""

    def __init__(self):
        super().__init__()
        self.lowered = []

    def lower(self, region):
        self.lowered.append([_torch.address(weight) for weight in region.module.buffers()])
        return super().lower(region)

    @property
    def frozen(self):
        return list(map(len, self.lowered))


def compiled(model, target="openvino", **options):
    return torch.compile(model, backend="fxsplit", options={"targets": [target], **options})


def perceptron(width=8):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 4)).eval()


def assert_equals_eager(fast, model, *args):
    torch.testing.assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4)


def pieces(report):
    return [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]


def served(report):
    """The calls of acc pieces that engines served, and those that the host did."""
    calls = [piece["calls"] for piece in pieces(report) if piece["target"]]
    return sum(c["engine"] for c in calls), sum(c["host"] for c in calls)
