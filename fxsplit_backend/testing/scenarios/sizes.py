"""Symbolic sizes, sizes that depend on data, Python scalars and tuples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit_backend.testing.run import Run, Scenarios

scenarios = Scenarios()
on_matrix = scenarios.on_randn((4, 6))


def on_any_size(function: Callable[[Tensor], Any]) -> None:
    def scenario(run: Run) -> None:
        compiled = run.compile(function, dynamic=True)
        for shape in ((4, 6), (7, 10), (5, 8), (9, 4)):
            compiled(run.randn(*shape))

    scenarios[function.__name__] = scenario


@on_any_size
def reshape_by_sizes(x: Tensor) -> Any:
    rows, columns = x.shape
    return ((x + 1).reshape(rows * columns).tanh() * 2).view(columns, rows) + 1


@on_any_size
def size_is_a_value(x: Tensor) -> Any:
    return (x * x.shape[0]).sin() / x.numel() + x.shape[1] ** -0.5


@on_any_size
def size_is_divided(x: Tensor) -> Any:
    half = x.shape[1] // 2
    return (x + 1)[:, :half].tanh() * (x.shape[0] % 3) + (-x.shape[0] // 2)


@on_any_size
def sizes_are_returned(x: Tensor) -> Any:
    y = torch.cat([x, x * 2]).tanh()
    return y, y.shape[0], x.shape[1] * 2 + 1


@on_any_size
def tensors_are_made_from_sizes(x: Tensor) -> Any:
    positions = torch.arange(x.shape[1], device=x.device)
    return (x + positions) @ x.new_ones(x.shape[1], x.shape[1]).tril()


@on_any_size
def slice_and_pad_by_sizes(x: Tensor) -> Any:
    return nn.functional.pad((x * 2)[1:, -1:], (0, x.shape[0])) + 1, x.tanh()[-1]


@scenarios.add
def batch_and_length_vary_from_one(run: Run) -> None:
    compiled = run.compile(nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)))
    for batch, length in ((2, 3), (4, 5), (1, 7), (6, 2), (1, 4)):
        compiled(run.randn(batch, length, 6))


@scenarios.add
def integer_argument_varies(run: Run) -> None:
    compiled = run.compile(lambda x, n: (x * n).tanh()[:n] + n)
    for n in (2, 3, 5, 4):
        compiled(run.randn(8, 3), n)


@scenarios.add
def float_argument_varies(run: Run) -> None:
    compiled = run.compile(lambda x, scale: (x * scale).tanh() + scale)
    for scale in (0.5, 1.5, -2.0, 3.25):
        compiled(run.randn(4, 3), scale)


@scenarios.add
def size_depends_on_data(run: Run) -> None:
    def program(x: Tensor) -> Any:
        kept = (x * 2)[x > 0]
        return kept.tanh() + 1, kept.sum() * 2

    compiled = run.compile(program)
    for count in (1, 4, 6):
        compiled(torch.arange(8.0, device=run.device) + count - 7)
    compiled.hostile(-torch.ones(8, device=run.device))


@scenarios.add
def scalar_is_read_from_data(run: Run) -> None:
    def program(x: Tensor, counts: Tensor) -> Any:
        return (x + 1) * (counts + 1).sum().item() + (x * 2).max().item()

    compiled = run.compile(program)
    for _ in range(3):
        compiled(run.randn(4, 6), run.randint(5, 3))


@on_matrix
def tuples_are_unpacked_on_the_far_side(x: Tensor) -> Any:
    largest, where = (x * 2).max(dim=1)
    variance, mean = torch.var_mean(x + 1, dim=1)
    left, right = x.tanh().split(3, dim=1)
    return largest + variance, where + 1, mean * 2, left * right


@on_matrix
def results_are_nested(x: Tensor) -> Any:
    return {"a": [x + 1, (x * 2, None)], "b": 3, "c": "text"}


@scenarios.add
def graph_breaks_on_a_value(run: Run) -> None:
    def program(x: Tensor) -> Tensor:
        y = x * 2 + 1
        return y.tanh() * 2 if y.sum() > 0 else y.sin() - 1

    compiled = run.compile(program, fullgraph=False)
    for shift in (5, -5, 5):
        compiled(run.randn(4, 6) + shift)
