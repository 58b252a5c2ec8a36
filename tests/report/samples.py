"""Small models and a target whose refusals the tests choose."""

import torch
from torch import nn

import fxsplit_backend as fxsplit


class Picky(fxsplit.Target):
    """Refuses the named ATen operators, and runs the rest as PyTorch does."""

    name = "picky"

    def __init__(self, *refused: str, name: str = "picky", reason: str = "it has no {}"):
        self.refused, self.name, self.reason = refused, name, reason
        self.lowered = 0

    def refusal(self, node):
        operator = str(node.target).removeprefix("aten.").partition(".")[0]
        return self.reason.format(operator) if operator in self.refused else None

    def lower(self, region):
        self.lowered += 1
        return region.module.forward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return torch.erf(self.linear(x)) * 2


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


ERF_SOURCE = f"samples.py:{Block.forward.__code__.co_firstlineno + 1}"
ERF_CODE = "return torch.erf(self.linear(x)) * 2"


@torch.no_grad()
def report_of(model, *refused, options=None, **settings):
    options = {"targets": [Picky(*refused)], **(options or {})}
    return fxsplit.preview(model, (torch.randn(4, 8),), options=options, **settings)


def pieces_of(report):
    return [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
