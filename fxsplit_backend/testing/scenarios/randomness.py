"""Random numbers are eager's for the same seed: fresh on each call, and drawn once, in order."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxsplit_backend.testing.run import Run, Scenarios

scenarios = Scenarios()
on_matrix = scenarios.on_randn((4, 6))


@on_matrix
def noise_that_depends_on_no_input(x: Tensor) -> Any:
    return x * 2 + torch.rand(6, device=x.device).tanh()


@on_matrix
def equal_draws_are_not_merged(x: Tensor) -> Any:
    return torch.randn_like(x) * 2 - torch.randn_like(x) * 2 + x


@on_matrix
def independent_draws_keep_their_order(x: Tensor) -> Any:
    late = torch.bernoulli((x * 2).tanh().sigmoid())
    early = torch.randint(10, (3,), device=x.device)
    return late + 1, early + 1, torch.randperm(5, device=x.device)


@on_matrix
def dropout(x: Tensor) -> Any:
    return functional.dropout(x * 2, 0.5, training=True).tanh()


@scenarios.add
def seed_is_set_between_calls(run: Run) -> None:
    compiled, x = run.compile(lambda x: (x + torch.rand_like(x)).tanh()), run.randn(4, 6)
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        compiled(x)
