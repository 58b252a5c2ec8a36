"""One program for each kind of cuDNN graph, with the graphs that it must become."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


def rand(*shape):
    return torch.randn(shape, dtype=torch.float16)


def image(*shape):
    return rand(*shape).movedim(1, -1).contiguous().movedim(-1, 1)


def heads(batch, count, length, size):
    """As a transformer makes them: a transposed view."""
    return rand(batch, length, count, size).transpose(1, 2)


def batch_norm(channels, kind=nn.BatchNorm2d, **settings):
    norm = kind(channels, **settings)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def ready(*layers):
    return nn.Sequential(*layers).half().eval()


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Conv2d(8, 16, 3, 2, 1, bias=False), batch_norm(16), nn.ReLU()
        self.main = ready(*first, nn.Conv2d(16, 16, 1, bias=False), batch_norm(16))
        self.shortcut = ready(nn.Conv2d(8, 16, 1, 2, bias=False), batch_norm(16))

    def forward(self, x):
        return F.relu(self.main(x) + self.shortcut(x))


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-2)).to(x.dtype)


def attend(**settings):
    return lambda *operands: F.scaled_dot_product_attention(*operands, **settings)


@dataclass(frozen=True)
class Case:
    make: Callable[[], tuple]  # The program, and then its arguments.
    graphs: str


CASES = {
    "conv": Case(
        lambda: (ready(nn.Conv2d(3, 8, 3), nn.ReLU()), image(2, 3, 9, 7)), "conv_fprop+add+relu"
    ),
    "conv with every setting": Case(
        lambda: (
            ready(nn.Conv2d(8, 12, (3, 2), (2, 1), (1, 2), (1, 2), groups=4), nn.ReLU6()),
            image(1, 8, 9, 7) * 10,
        ),
        "conv_fprop+add+relu",
    ),
    "conv3d": Case(
        lambda: (ready(nn.Conv3d(4, 8, 2), nn.LeakyReLU(0.3)), image(2, 4, 3, 5, 4)),
        "conv_fprop+add+leaky_relu",
    ),
    "bottleneck": Case(
        lambda: (Bottleneck().to(memory_format=torch.channels_last), image(2, 8, 8, 8)),
        "conv_fprop+mul+add+relu conv_fprop+mul+add conv_fprop+mul+add+add+relu",
    ),
    "conv plus a row-major residual": Case(
        lambda: (
            lambda x, w, r: r + F.conv2d(x, w),
            *(image(2, 8, 5, 4), image(8, 8, 1, 1), rand(2, 8, 5, 4)),
        ),
        "conv_fprop+add",
    ),
    "conv times a gate for each sample": Case(
        lambda: (
            lambda x, w, gate, row: F.conv2d(x, w) * gate - row,
            *(image(2, 8, 5, 8), image(8, 8, 1, 1), rand(2, 8, 1, 1), rand(8)),
        ),
        "conv_fprop+mul+sub",
    ),
    "batch norm alone": Case(
        lambda: (ready(batch_norm(8, affine=False), nn.SiLU()), image(2, 8, 3, 4)), "mul+add+swish"
    ),
    "mlp": Case(
        lambda: (
            ready(nn.Linear(8, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 8, False), nn.Tanh()),
            rand(2, 5, 8),
        ),
        "matmul+add+gelu matmul+tanh",
    ),
    "linear and batch norm": Case(
        lambda: (ready(nn.Linear(8, 16), batch_norm(16, nn.BatchNorm1d), nn.Sigmoid()), rand(1, 8)),
        "matmul+add+mul+add+sigmoid",
    ),
    "linear plus positions": Case(
        lambda: (
            lambda x, w, positions, r: F.gelu(F.linear(x, w) + positions, approximate="tanh") + r,
            *(rand(2, 5, 8), rand(16, 8), rand(5, 16), rand(2, 5, 16)),
        ),
        "matmul+add+gelu_approx_tanh+add",
    ),
    "gated": Case(
        lambda: (lambda x, a, b: F.silu(x @ a) * (x @ b), rand(2, 3, 8), rand(8, 16), rand(8, 16)),
        "matmul+swish matmul+mul",
    ),
    "batched product": Case(
        lambda: (
            lambda mask, a, b: torch.baddbmm(mask, a, b.mT, alpha=0.25) / 3,
            *(rand(3, 1, 6), rand(3, 4, 8), rand(3, 6, 8)),
        ),
        "matmul+mul+add+div",
    ),
    "sliced, expanded and misaligned operands": Case(
        lambda: (
            lambda a, b, c: a @ b + c,
            *(rand(4, 16)[:, ::2], rand(65)[1:].view(8, 8), rand(4, 1).expand(4, 8)),
        ),
        "matmul+add",
    ),
    "layer norm": Case(
        lambda: (
            lambda x, w, b: F.layer_norm(x, (4, 8), w, b, 0.1).relu(),
            *(rand(2, 3, 4, 8), rand(4, 8), rand(4, 8)),
        ),
        "layernorm+relu",
    ),
    "layer norm with no bias, modulated": Case(
        lambda: (
            lambda x, w, gain, shift: F.layer_norm(x, (8,), w) * gain + shift,
            *(rand(3, 2, 8).transpose(0, 1), rand(8), rand(2, 1, 8), rand(8)),
        ),
        "layernorm+mul+add",
    ),
    "rms norm": Case(
        lambda: (lambda x, w: F.rms_norm(x, (8,), w, 0.1), rand(2, 3, 8), rand(8)), "rmsnorm"
    ),
    "rms norm as Llama writes it": Case(lambda: (llama_norm, rand(2, 3, 8), rand(8)), "rmsnorm"),
    "attention": Case(
        lambda: (attend(scale=0.2), heads(2, 3, 5, 8), heads(2, 3, 7, 8), heads(2, 3, 7, 16)),
        "sdpa",
    ),
    "causal attention in groups": Case(
        lambda: (
            attend(is_causal=True, enable_gqa=True),
            *(heads(2, 4, 6, 8), heads(2, 2, 6, 8), heads(2, 2, 6, 8)),
        ),
        "sdpa",
    ),
    "attention with a padding mask": Case(
        lambda: (attend(), *(heads(2, 3, 8, 8) for _ in "qkv"), rand(2, 1, 1, 8)), "sdpa"
    ),
    "gated attention": Case(
        lambda: (
            lambda q, k, v, gate: attend()(q, k, v) * gate,
            *(rand(1, 2, 4, 8) for _ in "qkvg"),
        ),
        "sdpa+mul",
    ),
}

#: Each is valid as it is, and not after a small change to a rounded value.
ASSERTING = {
    "probability": lambda x: F.binary_cross_entropy((x * 16).sigmoid(), (x > 0).float()),
    "index": lambda x: x[(x.sigmoid() * 0 + 0.999999).mul(len(x)).long()],
    "class": lambda x: F.embedding((x * 9).tanh().add(1).floor().long(), x[:, None]),
    "assertion": lambda x: (torch._assert_async(((x * 9).tanh() <= 1).all()), x * 2)[1],
}
