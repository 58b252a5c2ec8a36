"""A small encoder, and a way to count the rows that its linear layers compute."""

import math

import torch
from torch import nn
from torch.nn import functional

from fxsplit_backend.ir.evaluate import evaluate
from fxsplit_backend.ir.rows.layouts import weights_in

WIDTH, HEADS, VOCABULARY = 16, 2, 30


class Layer(nn.Module):
    def __init__(self, low, is_written_out):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.low, self.is_written_out = low, is_written_out

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        added = torch.where(mask[:, None, None, :] != 0, 0.0, self.low)
        if self.is_written_out:
            y = (q @ k.mT / 3 + added).softmax(-1) @ v
        else:
            y = functional.scaled_dot_product_attention(q, k, v, added)
        x = self.first(x + self.out(y.transpose(1, 2).flatten(2)))
        return self.second(x + self.down(functional.gelu(self.up(x))))


def mean_of_real(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


class Encoder(nn.Module):
    def __init__(self, pool=mean_of_real, low=-math.inf, is_written_out=False):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer(low, is_written_out) for _ in range(2))
        self.pool = pool
        self.eval()

    def forward(self, ids, mask):
        x = self.norm(self.table(ids))
        for layer in self.layers:
            x = layer(x, mask)
        return self.pool(x, mask)


def batch(*rows):
    """Each is a text's mask, such as "1100". Padding has the id 0."""
    mask = torch.tensor([list(map(int, row)) for row in rows])
    return torch.randint(1, VOCABULARY, mask.shape) * mask, mask


def rows_computed(program, inputs):
    """By each linear layer, in running order."""
    counts = []

    def watch(value, tensor):
        if weights_in(value) >= WIDTH * WIDTH:
            counts.append(tensor[..., 0].numel())
        return tensor

    evaluate(program, inputs, watch)
    return counts


def notes_of(report, key="padding"):
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    assert not any(piece["calls"]["host"] for piece in pieces if piece["target"])
    return [piece["notes"][key] for piece in pieces if key in piece["notes"]]
