"""Trains on two local processes, and compares each step with eager's. Usage: STORE TARGET."""

import copy
import multiprocessing
import sys

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import fxsplit_backend as fxsplit


class Network(nn.Sequential):
    def forward(self, x):  # Under DDP, Dynamo skips a bare Sequential.
        for layer in self:
            x = layer(x)
        return x


def train(rank, store, target):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Network(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 600), nn.Linear(600, 2))
    # Buckets this small make Dynamo hand the backend one graph for each.
    eager, fast = (DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2))
    options = {"targets": [target], "exclude_ops": ["aten.gelu"], "on_error": "raise"}
    fast = torch.compile(fast, backend="fxsplit", options=options)
    optimizer = torch.optim.SGD([*eager.parameters(), *fast.parameters()], lr=0.01)
    torch.manual_seed(1 + rank)
    with fxsplit.record() as report:
        for _ in range(3):
            optimizer.zero_grad()
            x, steps = torch.randn(4, 8), []
            for network in (fast, eager):
                (loss := network(x).square().mean()).backward()
                steps.append([loss, *(parameter.grad for parameter in network.parameters())])
            torch.testing.assert_close(*steps)
            optimizer.step()
    graphs = report.to_dict()["graphs"]
    assert sorted(graph["kind"] for graph in graphs) == ["backward"] * 2 + ["forward"] * 2, report
    acc = [piece for graph in graphs for piece in graph["pieces"] if piece["target"]]
    assert acc and all(piece["calls"]["engine"] == 3 for piece in acc), report
    distributed.destroy_process_group()


if __name__ == "__main__":
    other = multiprocessing.get_context("fork").Process(target=train, args=(1, *sys.argv[1:]))
    other.daemon = True
    other.start()
    train(0, *sys.argv[1:])
    other.join()
    sys.exit(other.exitcode)
