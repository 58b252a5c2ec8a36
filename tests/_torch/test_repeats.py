import traceback

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend import backend

pytestmark = pytest.mark.usefixtures("no_grad")


class Folded(nn.Linear):
    def forward(self, x):
        rows, width = x.shape
        doubled = torch.cat([x, x])
        return super().forward(doubled).view(2, *x.size()).sum(0) / doubled.shape[0] * rows + width


def traced(depth, monkeypatch):
    """Dynamo's nodes for so many layers."""
    nodes, usual = [], backend.unseen_code
    monkeypatch.setattr(backend, "unseen_code", lambda g: nodes.extend(g.graph.nodes) or usual(g))
    model = nn.Sequential(*(Folded(4, 4) for _ in range(depth))).eval()
    inputs = [torch.randn(rows, 4) for rows in (3, 1, 5)]
    want = list(map(model, inputs))
    torch.testing.assert_close(list(map(fxsplit.accelerate(model), inputs)), want)
    return nodes


def test_each_symbolic_size_is_read_once(monkeypatch):
    shallow, deep = (sum(n.target == "size" for n in traced(d, monkeypatch)) for d in (1, 4))
    assert 0 < shallow == deep


def test_a_line_of_a_stack_is_formatted_once_and_reads_as_usual(monkeypatch):
    lines, usual = [], traceback.StackSummary.format_frame_summary

    def noting(stack, frame, **kwargs):
        lines.append(frame.line)
        return usual(stack, frame, **kwargs)

    monkeypatch.setattr("traceback.StackSummary.format_frame_summary", noting)
    cats = [node for node in traced(4, monkeypatch) if node.target is torch.cat]
    assert len(cats) == 4 and all("doubled = torch.cat([x, x])" in n.stack_trace for n in cats)
    assert lines.count("doubled = torch.cat([x, x])") == 1
