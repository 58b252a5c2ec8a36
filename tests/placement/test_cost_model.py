import itertools
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental import partitioner_utils as theirs
from torch.fx.passes.graph_manipulation import get_size_of_all_nodes

from benchmarks.placement_graphs import random_dag
from fxsplit_backend.placement import Device, NodeLatency, PlacementError, place, without_weights
from fxsplit_backend.placement.devices import parse_size

TWO = [Device("a", "1GB"), Device("b", "1GB")]
X = torch.zeros(4, 8)
ROW = X.nbytes
LAYER = (8 * 8 + 8) * 4


class Diamond(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.left, self.right = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = self.top(x)
        return self.left(x) + self.right(x)


def by_hand(model, partitions, devices=None, args=(X,), **settings):
    return place(
        model,
        args,
        TWO,
        strategy="aot_based",
        node_to_partition=partitions,
        partition_to_devices=devices or {0: [0], 1: [1]},
        **settings,
    )


def diamond(partitions, devices=None):
    latencies = {"top": NodeLatency(1, 2), "left": NodeLatency(5, 3), "right": 4.0, "add": 1}
    partitions = dict(zip(latencies, partitions, strict=True))
    graph = torch.fx.symbolic_trace(Diamond())
    return by_hand(graph, partitions, devices, latencies=latencies, link_bytes_per_sec=ROW / 10)


def test_a_partition_takes_its_critical_path_and_a_stage_the_sum_of_its_nodes():
    placement = diamond([0, 0, 0, 0])
    assert placement.latency_sec == 2 + 5 + 1
    assert placement.prediction.seconds() == 2 + 5 + 4 + 1


def test_a_tensor_with_two_readers_is_sent_once():
    placement = diamond([0, 1, 1, 1])
    assert placement.latency_sec == pytest.approx(2 + 10 + 5 + 1)
    prediction = placement.prediction
    assert [stage.seconds for stage in prediction.stages] == pytest.approx([2, 10 + 5 + 4 + 1])
    assert prediction.slowest_stage == 1
    assert prediction.throughput_per_sec == pytest.approx(1 / 20)
    assert prediction.seconds(microbatches=3) == pytest.approx(2 + 3 * 20)


def test_nothing_is_sent_within_a_device():
    assert diamond([0, 1, 1, 1], {0: [1], 1: [1]}).latency_sec == 2 + 5 + 1


def test_partitions_know_their_neighbours_and_levels():
    placement = diamond([0, 1, 2, 3], {0: 0, 1: 0, 2: 1, 3: 0})
    found = [(p.parents, p.children, p.bfs_level) for p in placement.partitions]
    assert found == [((), (1, 2), 0), ((0,), (3,), 1), ((0,), (3,), 1), ((1, 2), (), 2)]
    assert placement.latency_sec == pytest.approx(2 + 10 + 4 + 10 + 1)


def test_memory_counts_a_shared_weight_once_with_inputs_and_outputs():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight, second.bias = first.weight, first.bias
    model = nn.Sequential(first, second)
    (whole,) = by_hand(model, {"0": 0, "1": 0}).partitions
    assert (whole.weight_bytes, whole.used_mem_bytes) == (LAYER, LAYER + 3 * ROW)
    apart = by_hand(model, {"0": 0, "1": 1}).partitions
    assert [part.used_mem_bytes for part in apart] == [LAYER + 2 * ROW] * 2


@pytest.mark.parametrize(("reuse", "rows"), [(True, 3), (False, 11)])
def test_an_output_that_is_no_longer_needed_makes_room_for_another(reuse, rows):
    model = nn.Sequential(*(nn.Tanh() for _ in range(10)), nn.Flatten(0))
    placement = place(model, (X,), TWO[:1], reuse_buffers=reuse)
    assert placement.used_mem_bytes == {0: rows * ROW}


@pytest.mark.parametrize("seed", range(4))
def test_latency_equals_that_of_torchs_cost_model(seed):
    rng = random.Random(seed)
    model, args = random_dag(rng, 12)
    get_size_of_all_nodes(model, list(args))
    nodes = [node for node in model.graph.nodes if node.op.startswith("call")]
    latencies = {node: theirs.NodeLatency(rng.random(), rng.random()) for node in nodes}
    number = {node: index // 4 for index, node in enumerate(nodes)}
    parts = [theirs.Partition(index) for index in range(3)]
    for node, index in number.items():
        parts[index].nodes.add(node)
        parts[index].logical_device_ids = [index % 2]
    for parent, child in itertools.permutations(parts, 2):
        if any(user in child.nodes for node in parent.nodes for user in node.users):
            parent.children.add(child)
            child.parents.add(parent)
    spans = theirs.get_partition_to_latency_mapping(parts, latencies)
    expected = theirs.get_latency_of_partitioned_graph(parts, spans, 100.0)

    devices = {index: index % 2 for index in range(3)}
    placement = by_hand(model, number, devices, args, latencies=latencies, link_bytes_per_sec=100)
    assert placement.latency_sec == pytest.approx(expected)


def test_a_chain_of_diamonds_with_more_paths_than_could_be_walked_is_costed():
    model = torch.fx.symbolic_trace(nn.Sequential(*(Diamond() for _ in range(50))))
    latencies = dict.fromkeys(model.graph.nodes, 1.0)
    assert place(model, (X,), TWO[:1], latencies=latencies).latency_sec == 150


@pytest.mark.parametrize(
    ("rates", "seconds"),
    [
        ({"flops_per_sec": 1, "mem_bytes_per_sec": 1e9}, 2 * 4 * 8 * 8),
        ({"flops_per_sec": 1e9, "mem_bytes_per_sec": 1}, LAYER + 2 * ROW),
    ],
)
def test_rates_give_the_larger_of_compute_time_and_memory_time(rates, seconds):
    assert place(nn.Linear(8, 8), (X,), [Device("a", 1e6, **rates)]).latency_sec == seconds


def test_a_lookup_reads_only_the_rows_it_is_asked_for():
    ids = torch.zeros(4, dtype=torch.long)
    device = Device("a", "1GB", mem_bytes_per_sec=1)
    assert place(nn.Embedding(10_000, 8), (ids,), [device]).latency_sec == 2 * ROW + ids.nbytes


def test_latencies_may_be_given_by_module():
    model = nn.Sequential(Diamond(), Diamond())
    placement = place(model, (X,), TWO[:1], latencies={"0": 3.0, "1": 4.0})
    assert placement.prediction.seconds() == pytest.approx(7)


def test_measuring_needs_no_weights_and_draws_no_random_numbers():
    with without_weights():
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).eval()
    state = torch.get_rng_state()
    placement = place(model, (X,), TWO, latencies="measure", options={"targets": ["eager"]})
    latencies = placement.to_dict()["node_latencies"]
    assert len(latencies) == 3
    assert all(max(latency) > 0 for latency in latencies.values())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("80GB", 80 * 10**9),
        (" 80 gib ", 80 * 2**30),
        ("1.5T", 15 * 10**11),
        ("512\u00a0MiB", 2**29),
        ("4096", 4096),
        ("8e10", 8 * 10**10),
        ("0.1 kB", 100),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("memory", ["", "GB", "-1GB", "1,5GB", "80 Gbit", 0, float("nan"), None])
def test_a_bad_memory_is_refused(memory):
    with pytest.raises(PlacementError, match=r"not a size|memory of a"):
        Device("a", memory)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": []}, "one or more Device"),
        ({"devices": [Device("a", 9, 1), Device("b", 9)]}, "a, b have the same logical id, 1"),
        ({"strategy": "balance"}, "Did you mean 'balanced'"),
        ({"strategy": "aot_based"}, "go together"),
        ({"latencies": "timed"}, "'rates', 'measure' or a dict"),
        ({"latencies": {"top": 1}}, r"leaves out node linear_1 \(aten.linear.default in left\)"),
        ({"latencies": {"topp": 1}}, "Did you mean 'top'"),
        ({"latencies": {"top": 1, "left": -1, "right": 1}}, "latency of left"),
        ({"link_bytes_per_sec": 0}, "above zero"),
        ({"model": torch.relu}, "must be a torch.nn.Module"),
        ({"model": nn.Identity()}, "computes nothing"),
        ({"args": (torch.zeros(4, 9),)}, r"cannot trace Diamond as one graph on \(float32\[4, 9"),
    ],
)
def test_a_bad_argument_is_named(settings, message):
    with pytest.raises(PlacementError, match=message):
        place(**{"model": Diamond(), "args": (X,), "devices": TWO, **settings})


def test_a_model_that_cannot_be_traced_leaves_no_hook_in_torch():
    class Branches(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(PlacementError):
        place(Branches(), (torch.ones(2),), [Device("cpu", "1MB")])
    assert not nn.modules.module._global_buffer_registration_hooks
