"""Seeded random models for the planning benchmarks, and the optimum by brute force."""

import itertools
import math
import random

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from fxsplit_backend.placement.cost import CostModel, Layout
from fxsplit_backend.placement.errors import PlacementError
from fxsplit_backend.placement.prediction import predict

BATCH = 4


def random_dag(rng: random.Random, nodes: int) -> tuple[GraphModule, tuple[torch.Tensor, ...]]:
    """Linear layers of mixed widths, with branches, skip connections and shared layers."""
    root, graph = nn.Module(), Graph()
    width = {graph.placeholder("x"): 16}
    layers: dict[str, nn.Linear] = {}
    for index in range(nodes - 1):
        recent = list(width)[-4:]
        source = rng.choice(recent)
        alike = [node for node in recent if node is not source and width[node] == width[source]]
        fitting = [name for name, layer in layers.items() if layer.in_features == width[source]]
        kind = rng.random()
        if kind < 0.25 and alike:
            node, size = graph.call_function(torch.add, (source, rng.choice(alike))), width[source]
        elif kind < 0.4:
            node, size = graph.call_function(torch.tanh, (source,)), width[source]
        else:
            name = rng.choice(fitting) if kind > 0.95 and fitting else f"layer{index}"
            if name not in layers:
                layers[name] = nn.Linear(width[source], rng.choice((8, 16, 32, 64)))
                root.add_module(name, layers[name])
            node, size = graph.call_module(name, (source,)), layers[name].out_features
        width[node] = size
    graph.output(graph.call_function(torch.cat, ([node for node in width if not node.users], 1)))
    return GraphModule(root, graph).eval(), (torch.randn(BATCH, 16),)


class Recommender(nn.Module):
    """A bottom network and embedding tables, whose results meet in a top network."""

    def __init__(self, tables: list[tuple[int, int]]) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
        self.tables = nn.ModuleList(nn.EmbeddingBag(*table, mode="sum") for table in tables)
        self.top = nn.Sequential(nn.Linear(8 + sum(w for _, w in tables), 8), nn.Linear(8, 1))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self.top(torch.cat([self.bottom(dense), *(table(ids) for table in self.tables)], 1))


def random_recommender(rng: random.Random) -> tuple[GraphModule, tuple[torch.Tensor, ...]]:
    tables = [(rng.randint(300, 900), rng.choice((4, 8, 16))) for _ in range(rng.randint(4, 8))]
    args = (torch.randn(BATCH, 8), torch.randint(300, (BATCH, 3)))
    return torch.fx.symbolic_trace(Recommender(tables).eval()), args


def brute_force(cost: CostModel) -> float:
    """The fastest slowest stage over every order of devices and every set of cuts."""
    count, best = len(cost.workload.ops), math.inf
    for stages in range(1, len(cost.devices) + 1):
        for cuts in itertools.combinations(range(1, count), stages - 1):
            stage_of = [sum(op >= cut for cut in cuts) for op in range(count)]
            for order in itertools.permutations(cost.devices, stages):
                layout = Layout(stage_of, {stage: (id_,) for stage, id_ in enumerate(order)})
                try:
                    best = min(best, max(stage.seconds for stage in predict(cost, layout).stages))
                except PlacementError:
                    continue
    return best
