import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.placement_graphs import Recommender, brute_force
from benchmarks.placement_planning import latency_ratio
from fxsplit_backend.placement import Device, PlacementError, place
from fxsplit_backend.placement.cost import CostModel
from fxsplit_backend.placement.devices import by_logical_id
from fxsplit_backend.placement.partitions import partitions_of
from fxsplit_backend.placement.prediction import predict
from fxsplit_backend.placement.strategies import NAMES, SEARCHES
from fxsplit_backend.placement.strategies.saturate import saturated
from fxsplit_backend.placement.workload import OUTSIDE, Op, Value, Workload

X = torch.zeros(2, 32)
LAYER = (32 * 32 + 32) * 4
CHAINS = ("balanced", "size_based", "cost_aware", "kl_based")


def chain(layers):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers)))


def devices(*layers):
    return [Device(f"d{index}", count * LAYER + 1000) for index, count in enumerate(layers)]


def random_costs(seed):
    """Shared weights, skip connections, lookups, several outputs and devices that differ."""
    rng = random.Random(seed)
    sizes = [rng.randint(1, 60) for _ in range(6)]
    values, ops = [Value(OUTSIDE, rng.randint(1, 9))], []
    count = rng.randint(1, 8)
    for index in range(count):
        reads = tuple(rng.sample(range(len(values)), min(len(values), rng.randint(1, 2))))
        weights = {f"w{w}": sizes[w] for w in rng.sample(range(6), rng.randint(0, 1))}
        size, lookup = rng.randint(0, 20), bool(weights) and rng.random() < 0.6
        flops, traffic = rng.randint(0, 30), rng.randint(0, 30)
        ops.append(
            Op((f"n{index}",), "op", "", reads, weights, {index: size}, flops, traffic, lookup)
        )
        values.append(Value(index, size, index == count - 1 or rng.random() < 0.2))
    machines = [
        Device(
            f"d{i}",
            rng.choice((70, 120, 200)),
            flops_per_sec=rng.choice((1, 3)),
            mem_bytes_per_sec=2,
        )
        for i in range(rng.randint(1, 4))
    ]
    return CostModel(
        Workload(tuple(ops), tuple(values)), by_logical_id(machines), rng.choice((1, 9))
    )


def attempt(strategy, cost):
    try:
        return SEARCHES[strategy](cost)
    except PlacementError:
        return None


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_balanced_finds_the_optimum_of_brute_force(seed):
    cost = random_costs(seed)
    layout = attempt("balanced", cost)
    found = max(stage.seconds for stage in predict(cost, layout).stages) if layout else math.inf
    assert found == pytest.approx(brute_force(cost), rel=1e-8)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_every_plan_fits_has_no_cycle_and_is_no_slower_than_the_simpler_strategys(seed):
    cost = random_costs(seed)
    latency = {}
    for strategy in SEARCHES:
        layout = attempt(strategy, cost)
        latency[strategy] = cost.timing(layout).latency if layout else math.inf
        if layout:
            partitions = partitions_of(cost, saturated(cost, layout))
            names = sorted(name for partition in partitions for name in partition.nodes)
            assert names == [op.name for op in cost.workload.ops]
    assert latency["size_based"] < math.inf or latency["balanced"] == math.inf
    assert latency["kl_based"] <= latency["cost_aware"] + 1e-9 <= latency["size_based"] + 2e-9


@pytest.mark.parametrize("strategy", NAMES[1:])
def test_predicted_latency_is_no_worse_than_that_of_torchs_partitioner(strategy):
    ratios = [ratio for seed in range(3) if (ratio := latency_ratio(strategy, seed))]
    assert max(ratios) <= 1 + 1e-9


def layers_on(placement):
    return [(p.logical_device_ids, p.weight_bytes // LAYER) for p in placement.partitions]


def test_balanced_gives_a_faster_device_more():
    slow, fast = (Device(f"x{n}", "1GB", mem_bytes_per_sec=n * 1e6) for n in (1, 3))
    assert layers_on(place(chain(8), (X,), [slow, fast])) == [((0,), 2), ((1,), 6)]


def test_balanced_orders_the_devices_so_that_the_model_fits():
    model = nn.Sequential(nn.Linear(32, 320), nn.Linear(320, 1))
    machines = [Device("small", 4000, 5), Device("large", 45_100, 7)]
    assert [p.logical_device_ids for p in place(model, (X,), machines).partitions] == [(7,), (5,)]


def test_balanced_keeps_the_given_order_of_very_many_different_devices():
    machines = [Device(f"d{index}", LAYER + 1000 + index) for index in range(12)]
    assert layers_on(place(chain(12), (X,), machines)) == [((index,), 1) for index in range(12)]


def test_size_based_fills_one_device_after_another():
    placement = place(chain(6), (X,), devices(3, 2, 2, 2), strategy="size_based")
    assert layers_on(placement) == [((0,), 3), ((1,), 2), ((2,), 1)]


@pytest.mark.parametrize("strategy", CHAINS[1:])
def test_a_cut_moves_to_where_the_least_is_sent(strategy):
    model = nn.Sequential(nn.Linear(32, 2), nn.Linear(2, 64), nn.Linear(64, 32))
    placement = place(model, (X,), [Device("a", 10_000), Device("b", 10_000)], strategy=strategy)
    assert placement.prediction.stages[1].received_bytes == 2 * 2 * 4


def test_sparse_nn_spreads_the_tables_and_keeps_the_dense_part_together():
    args = (torch.zeros(2, 8), torch.zeros(2, 3).long())
    machines = [Device(f"d{index}", 75_000) for index in range(3)]
    placement = place(Recommender([(1000, 8)] * 6), args, machines, strategy="sparse_nn")
    held = {index: [] for index in range(3)}
    for partition in placement.to_dict()["partitions"]:
        held[partition["logical_device_ids"][0]] += [m.split(".")[0] for m in partition["modules"]]
    assert [modules.count("tables") for modules in held.values()] == [2, 2, 2]
    assert [set(modules) for modules in held.values()].count({"tables"}) == 2
    assert placement.prediction.stages[-1].logical_device_ids == (0,)


def test_saturate_host_makes_whole_copies_on_devices_that_hold_them():
    machines = devices(2, 2, 1, 2, 2, 2)
    alone, copied = (
        place(chain(4), (X,), machines, strategy="size_based", saturate_host=saturate)
        for saturate in (False, True)
    )
    assert layers_on(copied) == [((0, 3), 2), ((1, 4), 2)]
    assert copied.latency_sec == alone.latency_sec
    assert copied.prediction.throughput_per_sec == 2 * alone.prediction.throughput_per_sec


@pytest.mark.parametrize("strategy", SEARCHES)
def test_a_node_that_fits_nowhere_is_named(strategy):
    needed = LAYER + 2 * X.nbytes
    with pytest.raises(PlacementError, match=rf"linear \(.* in 0\).* {needed - 100} bytes short"):
        place(chain(2), (X,), [Device("a", 100)], strategy=strategy)


@pytest.mark.parametrize("strategy", CHAINS)
def test_too_little_memory_in_all_is_given_in_bytes(strategy):
    with pytest.raises(PlacementError, match=f"{LAYER - 2000} bytes short"):
        place(chain(3), (X,), devices(1, 1), strategy=strategy)
    with pytest.raises(PlacementError, match=f"linear_2 .* {LAYER + 2 * X.nbytes} bytes"):
        place(chain(3), (X,), devices(1.5, 1.5), strategy=strategy)


@pytest.mark.parametrize(
    ("partitions", "homes", "message"),
    [
        ([0, 1, 0], {0: 0, 1: 1}, "cycle: 0 -> 1 -> 0"),
        ([0, 0, 0], {0: 0}, r"d0 has \d+ bytes .* bytes short"),
        ([0, 0, 1], {0: 0}, "partition 1 no device"),
        ([0, 0, 1], {0: 0, 1: [5]}, "logical ids are 0, 1"),
        ([0, 0], {0: 0}, "leaves out node linear_2"),
    ],
)
def test_the_users_own_maps_are_checked(partitions, homes, message):
    by_module = {str(index): partition for index, partition in enumerate(partitions)}
    maps = {"node_to_partition": by_module, "partition_to_devices": homes}
    with pytest.raises(PlacementError, match=message):
        place(chain(3), (X,), devices(2, 2), strategy="aot_based", **maps)


def test_no_cut_parts_what_is_not_a_tensor_of_fixed_shape():
    class Sparse(nn.Module):
        def forward(self, x):
            values, _ = x.exp().sort()
            return x * values[values > 1].exp().sum()

    placement = place(Sparse(), (X,), devices(*[1] * 8))
    groups = [set(partition.nodes) for partition in placement.partitions]
    assert any({"sort", "getitem"} <= group for group in groups)
    assert any({"index", "exp_1", "sum_1"} <= group for group in groups)


@pytest.mark.parametrize("layers", [4, pytest.param(80, marks=pytest.mark.slow)])
def test_a_llama_on_the_meta_device_is_spread_evenly_over_eight_devices(layers):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=layers, num_attention_heads=64
    )
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config).eval(), torch.zeros(1, 512).long()
    placement = place(model, (ids,), [Device(f"gpu{index}", "80GB") for index in range(8)])
    weights = [partition.weight_bytes for partition in placement.partitions]
    assert sum(weights) == pytest.approx(sum(p.nbytes for p in model.parameters()), abs=1000)
    assert len(weights) == 8
    assert max(weights) < sum(weights) / 5
