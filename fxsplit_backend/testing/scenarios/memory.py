"""Who owns a result, what shares memory, and what is written in place."""

from typing import Any

import torch
from torch import Tensor, nn

from fxsplit_backend.testing.run import Run, Scenarios

scenarios = Scenarios()
on_matrix = scenarios.on_randn((4, 6))


@scenarios.on_randn((256, 512))
def large_result_survives_later_calls(x: Tensor) -> Any:
    return (x * 2 + 1).tanh()


@scenarios.add
def result_is_fed_back(run: Run) -> None:
    step = run.compile(lambda x: (x * 0.5 + 1).tanh())
    x = run.randn(256, 512)
    for _ in range(3):
        x = step(x)


@scenarios.add
def caller_writes_to_a_result(run: Run) -> None:
    compiled = run.compile(lambda x: (x + 1, torch.ones(3, device=x.device) * 2, x.new_zeros(2)))
    for _ in range(3):
        for result in compiled(run.randn(3)):
            result.add_(5)


@scenarios.add
def caller_writes_to_an_input(run: Run) -> None:
    compiled, x = run.compile(lambda x: (x * 2).sin() + x), run.randn(256, 512)
    for _ in range(3):
        compiled(x)
        x.mul_(2)


@scenarios.add
def small_and_large_inputs_alternate(run: Run) -> None:
    compiled = run.compile(lambda x: (x * 2).sin() + x, dynamic=True)
    for rows in (600, 2, 600, 3):
        compiled(run.randn(rows, 512))


@on_matrix
def equal_results_have_memory_of_their_own(x: Tensor) -> Any:
    y = x + 1
    return y, x + 1, y.clone(), y * 1


@on_matrix
def copies_of_the_input_are_not_the_input(x: Tensor) -> Any:
    return x.clone(), x * 1, x + 0, torch.cat([x]), x.repeat(1, 1), x.tanh()


@on_matrix
def one_result_is_returned_twice(x: Tensor) -> Any:
    y = (x + 1).tanh()
    return y, y


@on_matrix
def results_are_views_of_each_other(x: Tensor) -> Any:
    y = (x + 1) * 2
    return y, y.t(), y[1:], y.view(-1)


@on_matrix
def chunks_share_their_base(x: Tensor) -> Any:
    return (x * 2 + 1).chunk(3, dim=1)


@on_matrix
def input_and_its_views_are_returned(x: Tensor) -> Any:
    return x, x[1], x.t(), x * 2 + 1


@on_matrix
def input_is_written_once(x: Tensor) -> Any:
    before = x * 2
    x.add_(1)
    return before + x


@on_matrix
def input_is_written_through_a_view(x: Tensor) -> Any:
    row = x[1]
    row.mul_(2)
    x[:, ::2] += 1
    return x.tanh() + row


@scenarios.on_randn((4, 6), (4, 6))
def inputs_are_swapped(x: Tensor, y: Tensor) -> Any:
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return x - y


@scenarios.on_randn((4, 6), (4, 6))
def result_goes_to_an_out_argument(x: Tensor, out: Tensor) -> Any:
    return torch.add(x.tanh(), 1, out=out)


@on_matrix
def intermediate_is_written_after_a_view_is_taken(x: Tensor) -> Any:
    y = x + 1
    column = y[:, 0]
    y.mul_(3)
    return column * 2, y


@scenarios.add
def written_input_overlaps_another(run: Run) -> None:
    def program(a: Tensor, b: Tensor) -> Tensor:
        a.mul_(2)
        return a + b

    compiled = run.compile(program)
    for _ in range(2):
        base = run.randn(5, 6)
        compiled(base[:4], base[1:])


class _Cache(nn.Module):
    rows: Tensor
    filled: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(5, 6))
        self.register_buffer("filled", torch.zeros(1, dtype=torch.int64))

    def forward(self, row: Tensor) -> Tensor:
        self.rows.index_copy_(0, self.filled, row * 2)
        self.filled.add_(1)
        return self.rows.sum(0) + self.filled


@scenarios.add
def buffers_are_written_once(run: Run) -> None:
    model = _Cache()
    compiled = run.compile(model)
    for _ in range(4):
        compiled(run.randn(1, 6))
        run.observe("buffers", list(model.buffers()))
