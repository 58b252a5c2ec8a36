"""Node latencies from running the model on this machine, one part at a time.

An engine fuses nodes, so it cannot time them singly. Each part is timed as fxsplit compiles it,
and that time is shared among its nodes as their times in PyTorch are.
"""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from fxsplit_backend._torch.random import RandomState
from fxsplit_backend.placement.cost import CostModel, NodeLatency
from fxsplit_backend.placement.packing import Shape
from fxsplit_backend.placement.ranks import device_for
from fxsplit_backend.placement.stage import StageGraph, compiled
from fxsplit_backend.placement.strategies.balanced import balanced_runs
from fxsplit_backend.placement.subject import Subject
from fxsplit_backend.placement.survey import runs_of
from fxsplit_backend.plan.cut import ORIGINAL

_EAGER_RUNS = 3
_LEAST_RUNS = 7
_LEAST_SECONDS = 0.2


def measured_latencies(
    subject: Subject, cost: CostModel, inputs: Sequence[Tensor], options: Mapping[str, Any] | None
) -> list[NodeLatency]:
    traced, runs = subject.traced, runs_of(subject.traced)
    parts = _parts(cost)
    part_of = {node: n for n, part in enumerate(parts) for op in part for node in runs[op]}
    device = device_for(next(iter(cost.devices.values())))
    seconds: dict[str, float] = {}

    def data(tensor: Tensor | None, shape: Shape) -> Tensor:
        return (_stand_in(shape) if tensor is None or tensor.is_meta else tensor).to(device)

    with torch.no_grad(), RandomState({torch.device("cpu"), device}):
        values = {n: data(x, Shape.of(x)) for n, x in zip(traced.inputs, inputs, strict=True)}
        for index in range(len(parts)):
            graph = StageGraph(traced, part_of, index, len(parts))
            weights = {
                name: data(subject.skeleton.weight(name), subject.skeleton.shapes[name])
                for name in graph.weights - traced.constants.keys()
            }
            weights |= {name: value.to(device) for name, value in traced.constants.items()}
            module, takes = graph.module(weights, device)
            arguments = [values[node].contiguous() for node in takes]
            timer = _Timer(module, device)
            for _ in range(_EAGER_RUNS):
                values.update(zip(graph.gives, timer.run(*arguments), strict=True))
            total = _median_seconds(compiled(module, options), arguments, device)
            scale = total / sum(timer.seconds.values())
            seconds.update((name, own * scale) for name, own in timer.seconds.items())
            values = {node: values[node] for node in graph.leaving}
            del weights, module, timer
    return [NodeLatency(0.0, sum(seconds[node.name] for node in run)) for run in runs]


def _parts(cost: CostModel) -> list[range]:
    """About the stages to come, so that caches are as warm as they will be."""
    roomy = {
        id_: dataclasses.replace(device, available_mem_bytes=sys.maxsize // 2)
        for id_, device in cost.devices.items()
    }
    runs = balanced_runs(cost) or balanced_runs(dataclasses.replace(cost, devices=roomy))
    assert runs is not None
    return [range(run.start, run.end) for run in runs]


def _stand_in(shape: Shape) -> Tensor:
    """Values that keep activations in the normal range: denormals would run slower."""
    if not shape.dtype.is_floating_point:
        return torch.zeros(shape.sizes, dtype=shape.dtype)
    tensor = torch.ones(shape.sizes, dtype=shape.dtype)
    if tensor.dim() > 1 and tensor.numel():
        bound = tensor[0].numel() ** -0.5
        tensor.uniform_(-bound, bound)
    return tensor


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _median_seconds(run: Callable[..., Any], args: list[Tensor], device: torch.device) -> float:
    for _ in range(2):
        run(*args)
    samples: list[float] = []
    deadline = _clock(device) + _LEAST_SECONDS
    while (start := _clock(device)) < deadline or len(samples) < _LEAST_RUNS:
        run(*args)
        samples.append(_clock(device) - start)
    return statistics.median(samples)


class _Timer(Interpreter):
    """Keeps the least time of each node, by its name in the traced graph."""

    def __init__(self, module: GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self._device = device
        self.seconds: dict[str, float] = {}

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        start = _clock(self._device)
        result = self.call_function(node.target, args, kwargs)
        elapsed, original = _clock(self._device) - start, node.meta[ORIGINAL]
        self.seconds[original] = min(elapsed, self.seconds.get(original, elapsed))
        return result
