"""The quality and the cost of planning: `python -m benchmarks.placement_planning [PART ...]`."""

import argparse
import contextlib
import io
import math
import random
import resource
import statistics
import time
from functools import partial

import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.fx.experimental import partitioner_utils as theirs
from torch.fx.experimental.accelerator_partitioner import Partitioner
from torch.fx.passes.graph_manipulation import get_size_of_all_nodes

from benchmarks.placement_graphs import brute_force, random_dag, random_recommender
from benchmarks.timing import interleave, seconds_of
from fxsplit_backend.placement import Device, PlacementError, place
from fxsplit_backend.placement.cost import CostModel
from fxsplit_backend.placement.devices import by_logical_id
from fxsplit_backend.placement.packing import call_of
from fxsplit_backend.placement.strategies import NAMES, SEARCHES
from fxsplit_backend.placement.subject import Subject
from fxsplit_backend.placement.survey import survey

LINK = 1e5


def _workload(model, args):
    return survey(Subject.of(model, call_of(args, None)[0]).traced)


def optimum(graphs: int) -> Table:
    same = placed = 0
    for seed in range(graphs):
        rng = random.Random(seed)
        model, args = random_dag(rng, rng.randint(5, 12))
        workload = _workload(model, args)
        whole = workload.memory(range(len(workload.ops)))
        devices = [
            Device(f"d{i}", whole * rng.uniform(0.3, 1), flops_per_sec=rng.choice((1e9, 3e9)))
            for i in range(rng.randint(2, 4))
        ]
        link = rng.choice((1e8, 1e10))
        best = brute_force(CostModel(workload, by_logical_id(devices), link))
        try:
            prediction = place(model, args, devices, link_bytes_per_sec=link).prediction
            found = prediction.stages[prediction.slowest_stage].seconds
            placed += 1
        except PlacementError:
            found = math.inf
        same += math.isclose(found, best, rel_tol=1e-9)
    table = Table("graphs", "that fit", "same answer", title="balanced against brute force")
    table.add_row(str(graphs), str(placed), str(same))
    return table


def against_torch(graphs: int) -> Table:
    """Both plans are judged by one cost model, with torch's rule for memory."""
    columns = ("strategy", "torch placed", "better", "equal", "worse", "no plan", "ours / torch's")
    table = Table(*columns, title="predicted latency against torch's partitioner")
    for strategy in NAMES[1:]:
        ratios = [r for seed in range(graphs) if (r := latency_ratio(strategy, seed)) is not None]
        placed = [ratio for ratio in ratios if ratio < math.inf]
        better, worse = sum(r < 1 - 1e-9 for r in placed), sum(r > 1 + 1e-9 for r in placed)
        counts = (len(ratios), better, len(placed) - better - worse, worse, ratios.count(math.inf))
        summary = f"{statistics.geometric_mean(placed):.2f}, at most {max(placed):.2f}"
        table.add_row(strategy, *map(str, counts), summary)
    return table


def latency_ratio(strategy: str, seed: int) -> float | None:
    """None where torch fails, or gives a plan that has a cycle or exceeds a device's memory."""
    rng = random.Random(seed)
    sparse = strategy == "sparse_nn"
    model, args = random_recommender(rng) if sparse else random_dag(rng, rng.randint(6, 14))
    get_size_of_all_nodes(model, list(args))
    nodes = [node for node in model.graph.nodes if node.op.startswith("call")]
    count = rng.randint(2, 4)
    total = sum(node.size_bytes.total_size for node in nodes)
    memory = int(total / count * rng.uniform(1.3, 1.9))
    latencies = {n: theirs.NodeLatency(rng.random() / 100, rng.random() / 100) for n in nodes}
    maps = {}
    if strategy == "aot_based":
        memory = 2 * total
        by_node = {node: index * count // len(nodes) for index, node in enumerate(nodes)}
        inputs = dict.fromkeys(model.graph.find_nodes(op="placeholder"), 0)
        maps = {
            "node_to_partition": inputs | by_node,
            "partition_to_devices": {index: [index] for index in range(count)},
        }
    devices = [theirs.Device(f"d{index}", memory, index) for index in range(count)]
    config = theirs.PartitionerConfig(
        devices, theirs.PartitionMode[strategy], LINK, latencies, *maps.values()
    )
    ours = partial(
        place,
        model,
        args,
        [Device(*device) for device in devices],
        latencies=latencies,
        link_bytes_per_sec=LINK,
        reuse_buffers=False,
    )
    partitioner = Partitioner()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            partitioner.partition_graph(model, model, config)
        parts = partitioner.partitions
        reference = ours(
            strategy="aot_based",
            node_to_partition={
                n: i for i, p in enumerate(parts) for n in p.nodes if n in latencies
            },
            partition_to_devices={i: part.logical_device_ids for i, part in enumerate(parts)},
        )
    except (RuntimeError, KeyError, IndexError, TypeError):
        return None
    try:
        return ours(strategy=strategy, **maps).latency_sec / reference.latency_sec
    except PlacementError:
        return math.inf


class _Diamond(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.left(x) + self.right(x))


def scaling(_graphs: int) -> Table:
    """Chains of diamonds on four devices, of which three are needed."""
    runs = {}
    for diamonds in (50, 500):
        model, args = nn.Sequential(*(_Diamond() for _ in range(diamonds))), (torch.randn(4, 64),)
        workload = _workload(model, args)
        memory = workload.memory(range(len(workload.ops))) / 2.5
        devices = [Device(f"d{index}", memory) for index in range(4)]
        runs[f"place, with tracing/{diamonds}"] = partial(place, model, args, devices)
        for name in SEARCHES.keys() - {"sparse_nn"}:
            cost = partial(CostModel, workload, by_logical_id(devices), 1e10)
            runs[f"{name}/{diamonds}"] = lambda name=name, cost=cost: SEARCHES[name](cost())
    timings = interleave({name: partial(seconds_of, run) for name, run in runs.items()}, rounds=3)
    table = Table("", "200 nodes", "2,000 nodes", "ratio", title="planning time")
    for name in sorted({key.partition("/")[0] for key in runs}):
        small, large = (timings[f"{name}/{diamonds}"].median for diamonds in (50, 500))
        table.add_row(
            name, f"{small * 1e3:.0f} ms", f"{large * 1e3:.0f} ms", f"{large / small:.1f}"
        )
    return table


def llama(_graphs: int) -> Table:
    from transformers import LlamaConfig, LlamaForCausalLM

    start = time.perf_counter()
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model, ids = LlamaForCausalLM(config).bfloat16().eval(), torch.zeros(1, 2048).long()
    placement = place(model, (ids,), [Device(f"gpu{index}", "80GB") for index in range(8)])
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    table = Table("stages", "time", "peak memory of the process", title="Llama 70B on 8 x 80 GB")
    table.add_row(str(len(placement.partitions)), f"{seconds:.1f} s", f"{peak / 1e9:.2f} GB")
    return table


PARTS = {"optimum": optimum, "torch": against_torch, "scaling": scaling, "llama": llama}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--graphs", type=int, default=40, help="random graphs for each figure")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    for part in arguments.parts or PARTS:
        Console(width=110).print(PARTS[part](arguments.graphs))


if __name__ == "__main__":
    main()
