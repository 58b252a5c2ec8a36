"""Strides, ranks and dtypes, going into a piece and coming out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit_backend.testing.run import Run, Scenario, Scenarios

scenarios = Scenarios()
on_matrix = scenarios.on_randn((4, 6))

_INPUTS: dict[str, Callable[[Run], Tensor]] = {
    "sliced": lambda run: run.randn(8, 12)[1::2, 2:8],
    "offset": lambda run: run.randn(25)[1:].view(4, 6),
    "transposed": lambda run: run.randn(6, 4).t(),
    "large_transposed": lambda run: run.randn(512, 256).t(),
    "expanded": lambda run: run.randn(1, 6).expand(4, 6),
    "overlapping": lambda run: run.randn(9).unfold(0, 6, 1),
    "permuted": lambda run: run.randn(2, 3, 4).permute(2, 0, 1),
    "zero_dimensional": lambda run: run.randn(),
}


def _takes(make: Callable[[Run], Tensor]) -> Scenario:
    def scenario(run: Run) -> None:
        compiled = run.compile(lambda x: ((x * 2).tanh() + x, x.sum()))
        for _ in range(2):
            compiled(make(run))

    return scenario


scenarios.update({f"{name}_input": _takes(make) for name, make in _INPUTS.items()})


@scenarios.add
def zero_size_input(run: Run) -> None:
    compiled = run.compile(lambda x, y: (x @ y + 1, x.sum(0) + 1, torch.cat([x, y]) * 2))
    compiled(run.randn(2, 6), run.randn(6, 6))
    compiled.hostile(run.randn(0, 6), run.randn(6, 6))


@scenarios.add
def strides_change_between_calls(run: Run) -> None:
    compiled = run.compile(lambda x: (x * 2).tanh() + 1, dynamic=True)
    for x in (run.randn(4, 6), run.randn(6, 4).t(), run.randn(4, 9)[:, :6], run.randn(5, 7)[:, :3]):
        compiled(x)


@scenarios.add
def channels_last_is_kept(run: Run) -> None:
    compiled = run.compile(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2)))
    for _ in range(2):
        compiled(run.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last))


@on_matrix
def results_are_transposed_sliced_and_expanded(x: Tensor) -> Any:
    return x.t() + 1, (x + 2).t(), (x + 3)[:, ::2], (x[:1] * 2).expand(3, 6)


@on_matrix
def view_depends_on_the_strides_of_a_result(x: Tensor) -> Any:
    return (x.t() * 2).tanh().t().view(-1) + 1


@on_matrix
def as_strided_reads_a_result(x: Tensor) -> Any:
    return (x.t() * 2).as_strided((3, 3), (5, 2), 1) + 1


def _scatters(dynamic: bool) -> Scenario:
    def program(x: Tensor) -> Any:
        return torch.select_scatter(x, x[0] * 2, 0, 1), x.slice_scatter(x[:, :2] + 1, 1, 0, 2)

    def scenario(run: Run) -> None:
        compiled = run.compile(program, dynamic=dynamic)
        for rows in (5, 7 if dynamic else 5):
            compiled(run.randn(rows, 2 * rows + 2)[1:, 1::2])

    return scenario


scenarios["scatter_keeps_the_gaps_of_a_slice"] = _scatters(dynamic=False)
scenarios["scatter_keeps_the_gaps_of_a_slice_of_any_size"] = _scatters(dynamic=True)


@on_matrix
def types_are_promoted(x: Tensor) -> Any:
    whole, mask = (x * 4).to(torch.int32), x > 0
    return whole + 1, whole * 0.5, whole / 2, mask + whole, mask.sum(), mask * x, whole.long() + x


@on_matrix
def booleans_are_combined(x: Tensor) -> Any:
    a, b = x > 0, x < 0.5
    return a + b, a * b, a ^ b, ~a, torch.where(a, b, ~b), a.any(1), (x * 2).bool()


@on_matrix
def half_precision_types_are_kept(x: Tensor) -> Any:
    return x.half() * 2, x.bfloat16() + 1, (x.half() + x.half()).float() > 100, x * 2
