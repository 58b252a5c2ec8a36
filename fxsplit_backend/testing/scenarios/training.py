"""Losses and gradients, over a few optimizer steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fxsplit_backend.testing.run import Run, Scenarios

scenarios = Scenarios()


def _train(run: Run, model: nn.Module, loss: Callable[[Tensor], Tensor], *shape: int) -> None:
    optimizer = torch.optim.SGD(model.to(run.device).parameters(), lr=0.1)
    compiled = run.compile(loss)
    with torch.enable_grad():
        for _ in range(2):
            optimizer.zero_grad()
            x = run.randn(*shape).requires_grad_()
            compiled(x).backward()
            gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
            run.observe("gradient", [g if g is None else g.contiguous() for g in gradients])
            optimizer.step()
    run.observe("state", model.state_dict())


def _perceptron(*middle: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(6, 5), *middle, nn.Linear(5, 3))


@scenarios.add
def classifier(run: Run) -> None:
    model, labels = _perceptron(nn.LayerNorm(5), nn.GELU()), run.randint(3, 4)
    _train(run, model, lambda x: functional.cross_entropy(model(x), labels), 4, 6)


@scenarios.add
def convolution_and_batch_norm(run: Run) -> None:
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU())
    _train(run, model, lambda x: model(x).square().mean(), 2, 2, 5, 5)


@scenarios.add
def dropout_masks_reach_the_backward(run: Run) -> None:
    model = _perceptron(nn.Dropout(0.5))
    _train(run, model, lambda x: model(x).sum(), 4, 6)


@scenarios.add
def autocast(run: Run) -> None:
    model = _perceptron(nn.Tanh())

    def loss(x: Tensor) -> Any:
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x).float().square().mean()

    run.tolerance = 2e-2
    _train(run, model, loss, 4, 6)


@scenarios.add
def activation_checkpointing(run: Run) -> None:
    model = _perceptron(nn.Tanh())
    _train(run, model, lambda x: checkpoint(model, x, use_reentrant=False).sin().sum(), 4, 6)


@scenarios.add
def no_grad_inside(run: Run) -> None:
    student, teacher = nn.Linear(6, 3), nn.Linear(6, 3)

    def loss(x: Tensor) -> Tensor:
        with torch.no_grad():
            goal = teacher(x).tanh()
        return functional.mse_loss(student(x), goal) + x.detach().mean()

    _train(run, nn.ModuleList([student, teacher]), loss, 4, 6)


@scenarios.add
def two_forwards_before_their_backwards(run: Run) -> None:
    compiled = run.compile(lambda x: (x * 2).tanh().sin() * x)
    with torch.enable_grad():
        inputs = [run.randn(4, 6).requires_grad_() for _ in range(2)]
        for result in [compiled(x) for x in inputs]:
            result.sum().backward()
    run.observe("gradient", [x.grad for x in inputs])
