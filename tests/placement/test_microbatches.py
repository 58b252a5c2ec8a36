"""Pipelines of one rank, in this process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fxsplit_backend.placement import Device, PlacementError, place

ONE = [Device("cpu0", "1GB")]
TWO = [*ONE, Device("cpu1", "1GB")]
EAGER = {"targets": ["eager"]}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture(scope="module", autouse=True)
def _no_process_group_is_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: {"time first": x.transpose(0, 1) * 2, "rest": (torch.ones(6), None, 3)},
        lambda x: x[:, :1, 0].softmax(-1).squeeze() + x.new_ones(()),
        lambda x: x[torch.arange(len(x)), x[:, :, 0].argmax(1)],
        lambda x: F.scaled_dot_product_attention(x, x, x)[:].flatten(0, 1).exp().view(x.shape),
    ],
)
@pytest.mark.parametrize("microbatches", [4, 6])
def test_results_are_joined_along_their_own_batch_dimension(function, microbatches):
    x = torch.randn(6, 6, 3)
    pipeline = place(Function(function), (x,), ONE).pipeline(microbatches, options=EAGER)
    torch.testing.assert_close(pipeline(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x.softmax(0),
        lambda x: x.sum(),
        lambda x: x.flip(0),
        lambda x: x.roll(1),
        lambda x: x / len(x),
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: (x @ x.T).sum(1),
        lambda x: x.T.flatten(),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_a_model_that_mixes_the_rows_of_a_batch_is_refused_microbatches(function):
    x = torch.randn(4, 3)
    with pytest.raises(PlacementError, match="use microbatches=1"):
        place(Function(function), (x,), ONE).pipeline(2, options=EAGER)(x)


def test_a_convolutional_network_with_in_place_operators_takes_microbatches():
    layers = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    model = nn.Sequential(*layers, nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(place(model, (x,), ONE).pipeline(2, options=EAGER)(x), model(x))


def test_one_microbatch_runs_any_model():
    x = torch.randn(4, 3)
    pipeline = place(Function(lambda x: x.softmax(0).max()), (x,), ONE).pipeline(options=EAGER)
    torch.testing.assert_close(pipeline(x), x.softmax(0).max())


def test_more_microbatches_than_rows_are_refused():
    x = torch.randn(2, 3)
    with pytest.raises(PlacementError, match="a batch of 2 cannot be cut into 3"):
        place(nn.Tanh(), (x,), ONE).pipeline(3)(x)


def test_two_stages_need_two_ranks():
    placement = place(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), (torch.zeros(2, 8),), TWO)
    with pytest.raises(PlacementError, match=r"needs 2 rank.*torchrun --nproc-per-node 2"):
        placement.pipeline()


@pytest.mark.parametrize(
    ("homes", "reason"),
    [
        ({0: 0, 1: 1, 2: 0}, r"return to a device .*cpu0 -> cpu1 -> cpu0"),
        ({0: 0, 1: [0, 1], 2: [0, 1]}, "replicated unevenly"),
    ],
)
def test_a_plan_that_is_no_pipeline_says_why(homes, reason):
    placement = place(
        nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))),
        (torch.zeros(2, 8),),
        TWO,
        strategy="aot_based",
        node_to_partition={"0": 0, "1": 1, "2": 2},
        partition_to_devices=homes,
    )
    assert "It cannot run as a pipeline" in str(placement)
    with pytest.raises(PlacementError, match=reason):
        placement.pipeline()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.BatchNorm1d(3), r"writes to .* call eval\(\)"),
        (nn.ReLU(inplace=True), "writes to an input"),
        (Function(torch.nonzero), "depends on the data"),
    ],
)
def test_a_model_that_no_pipeline_could_run_says_why(model, reason):
    with pytest.raises(PlacementError, match=reason):
        place(model, (torch.zeros(2, 3),), ONE).pipeline()
