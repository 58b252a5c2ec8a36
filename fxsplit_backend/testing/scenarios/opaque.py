"""Nodes that an engine cannot see into or has no type for."""

import os
import socket
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor, distributed

from fxsplit_backend.testing.run import Run, Scenarios

scenarios = Scenarios()
on_matrix = scenarios.on_randn((4, 6))


@torch.library.custom_op("fxsplit_testing::extremes", mutates_args=())
def _extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.amin(-1), x.amax(-1)


@_extremes.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[:-1]), x.new_empty(x.shape[:-1])


@torch.library.custom_op("fxsplit_testing::accumulate", mutates_args=("total",))
def _accumulate(total: Tensor, x: Tensor) -> None:
    total.add_(x)


@on_matrix
def custom_operator(x: Tensor) -> Any:
    low, high = _extremes(x * 2 + 1)
    return (high - low).tanh()


@scenarios.on_randn((4, 6), (4, 6))
def custom_operator_writes_an_input(total: Tensor, x: Tensor) -> Any:
    before = total * 2
    _accumulate(total, x.tanh())
    return before + total


@on_matrix
def custom_operator_writes_an_intermediate(x: Tensor) -> Any:
    y = x * 2
    _accumulate(y[1:], x[:3].tanh())
    return y + 1


@scenarios.add
def conditional(run: Run) -> None:
    def program(x: Tensor) -> Any:
        y = x * 2
        return torch.cond(y.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (y,)) + 1

    compiled = run.compile(program)
    for shift in (5, -5):
        compiled(run.randn(4, 6) + shift)


@scenarios.add
def loop(run: Run) -> None:
    def program(x: Tensor, turns: Tensor) -> Any:
        _, y = torch.while_loop(lambda n, t: n > 0, lambda n, t: (n - 1, t * 0.5), (turns, x + 1))
        return y.tanh()

    compiled = run.compile(program)
    for turns in (1, 3):
        compiled(run.randn(4, 6), torch.tensor(turns, device=run.device))


@scenarios.add
def collective(run: Run) -> None:
    def program(x: Tensor) -> Any:
        y = x * 2 + 1
        distributed.all_reduce(y)
        return y.tanh()

    if not distributed.is_available() or distributed.is_initialized():
        pytest.skip("it needs a process group of its own")
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)):  # Loopback.
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        compiled = run.compile(program)
        for _ in range(2):
            compiled(run.randn(4, 6))
    finally:
        distributed.destroy_process_group()


@on_matrix
def complex_values(x: Tensor) -> Any:
    spectrum = torch.fft.rfft(x * 2 + 1)
    return (spectrum * spectrum.conj()).real + 1, spectrum * 1j


@scenarios.add
def float64_values(run: Run) -> None:
    compiled = run.compile(lambda x, y: ((x + 1e-10) * 0.1 - x.sin(), y * 2 + 1))
    for _ in range(2):
        compiled(run.randn(4, 6, dtype=torch.float64) * 1e3, run.randn(3))


class _Tagged(Tensor):
    pass


@scenarios.add
def tensor_subclass(run: Run) -> None:
    compiled = run.compile(lambda x: (x * 2 + 1).tanh())
    for _ in range(2):
        compiled(run.randn(4, 6).as_subclass(_Tagged))


@scenarios.add
def subclass_that_wraps_tensors(run: Run) -> None:
    def program(values: Tensor, offsets: Tensor) -> Any:
        nested = torch.nested.nested_tensor_from_jagged(values * 2, offsets)
        return (nested + 1).tanh().values() * 3

    compiled = run.compile(program)
    for _ in range(2):
        compiled(run.randn(5, 6), torch.tensor([0, 2, 5], device=run.device))
