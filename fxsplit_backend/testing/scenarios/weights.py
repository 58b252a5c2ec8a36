"""However a weight changes through torch, or as a whole behind its back, the next call sees it."""

import copy
import io
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fxsplit_backend._torch import memory
from fxsplit_backend.testing.run import Run, Scenario, Scenarios

scenarios = Scenarios()


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.gain = nn.Parameter(torch.randn(6))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x)).tanh() * self.gain.exp()


def _after(change: Callable[[_Network, Run], object]) -> Scenario:
    def scenario(run: Run) -> None:
        model, x = _Network(), run.randn(4, 6)
        compiled = run.compile(model)
        compiled(x)
        for _ in range(3):
            change(model, run)
            compiled(x)

    return scenario


def _other(run: Run) -> dict[str, Tensor]:
    return _Network().to(run.device).state_dict()


def _fused_adam_step(model: _Network, run: Run) -> None:
    for parameter in model.parameters():
        parameter.grad = run.randn(*parameter.shape)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


def _move_statistics(model: _Network, run: Run) -> None:
    model.train()(run.randn(8, 6))
    model.eval()


def _save_then_write(model: _Network, run: Run) -> None:
    torch.save(model.state_dict(), io.BytesIO())
    model.gain.data.add_(0.5)


def _load_then_write(model: _Network, run: Run) -> None:
    model.gain.data.add_(0.5)
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)


_CHANGES: dict[str, Callable[[_Network, Run], object]] = {
    "in_place_write": lambda model, run: model.linear.weight.mul_(1.5),
    "write_through_data": lambda model, run: model.linear.weight.data[0].add_(1),
    "data_is_replaced": lambda model, run: setattr(model.gain, "data", run.randn(6)),
    "parameter_is_replaced": lambda model, run: setattr(model, "gain", nn.Parameter(run.randn(6))),
    "load_state_dict": lambda model, run: model.load_state_dict(_other(run)),
    "load_state_dict_assigns": lambda model, run: model.load_state_dict(_other(run), assign=True),
    "fused_optimizer_step": _fused_adam_step,
    "batch_norm_statistics_move": _move_statistics,
    "write_after_saving": _save_then_write,
    "write_after_loading": _load_then_write,
}
scenarios.update({name: _after(change) for name, change in _CHANGES.items()})


@scenarios.add
def instances_keep_their_own_weights(run: Run) -> None:
    first = _Network()
    models = [first, _Network(), copy.deepcopy(first)]
    compiled, x = [run.compile(model) for model in models], run.randn(4, 6)
    for _ in range(2):
        for function in compiled:
            function(x)
        first.gain.add_(1)


@scenarios.add
def weight_is_overwritten_through_a_kept_pointer(run: Run) -> None:
    model, x = _Network(), run.randn(4, 6)
    compiled = run.compile(model)
    kept = memory.borrow(model.linear.weight)  # Nothing ties it to the weight's storage.
    for _ in range(2):
        compiled(x)
        compiled(x)
        kept.copy_(run.randn(6, 6))


@scenarios.add
def tied_weight_is_written(run: Run) -> None:
    model = nn.Sequential(embedding := nn.Embedding(7, 6), nn.Tanh(), head := nn.Linear(6, 7))
    head.weight = embedding.weight
    compiled = run.compile(model)
    for _ in range(2):
        compiled(run.randint(7, 2, 3))
        embedding.weight.data.mul_(0.5)


@scenarios.add
def weight_is_returned_and_written_by_the_caller(run: Run) -> None:
    model = nn.Linear(6, 6).to(run.device).requires_grad_(False)
    compiled = run.compile(lambda x: (model(x), model.weight[0], model.bias * 2))
    for _ in range(3):
        _, row, doubled = compiled(run.randn(4, 6))
        row.add_(1)
        doubled.zero_()


@scenarios.add
def captured_tensor_is_written(run: Run) -> None:
    table = run.randn(6, 6)
    compiled = run.compile(lambda x: (x @ table).tanh() + table[0])
    for _ in range(3):
        compiled(run.randn(4, 6))
        table.mul_(0.5)
