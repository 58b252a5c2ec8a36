"""Pipelines over gloo on loopback. One launch for each number of ranks runs all its scenarios."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

TWO_RANKS = (
    "each_stage_runs_on_an_engine_inside_named_ranges",
    "other_shapes_and_modes_work_and_only_the_first_rank_needs_inputs",
    "a_rank_holds_only_its_own_weights",
    "a_meta_llama_loads_from_a_checkpoint_and_returns_its_cache",
    "what_one_rank_refuses_all_refuse",
    "replicas_take_inputs_of_their_own",
    "a_stage_that_raises_stops_the_other_ranks",
)
THREE_RANKS = (
    "skips_and_tied_weights_cross_a_middle_stage",
    "spare_ranks_hand_the_result_to_the_last",
)
DEATH = "a_rank_that_dies_is_an_error_on_the_others"


def launch(world, scenarios, folder):
    """Not through torchrun, which would stop the other ranks itself when one dies."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(world)}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, Path(__file__).with_name("rank_scenarios.py"), folder, *scenarios]
    ranks = [
        subprocess.Popen(command, env={**os.environ, **shared, "RANK": str(rank)})
        for rank in range(world)
    ]
    try:
        for rank in ranks:
            rank.wait(timeout=150)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launch(2, TWO_RANKS, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return launch(3, (*THREE_RANKS, DEATH), tmp_path_factory.mktemp("three"))


def assert_passed(ranks, scenario):
    failures = [outcomes[scenario] for outcomes in ranks if outcomes[scenario] != "passed"]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("scenario", TWO_RANKS)
def test_on_two_ranks(two, scenario):
    assert_passed(two, scenario)


@pytest.mark.parametrize("scenario", THREE_RANKS)
@pytest.mark.slow
def test_on_three_ranks(three, scenario):
    assert_passed(three, scenario)


@pytest.mark.slow
def test_a_rank_that_dies_is_an_error_on_the_others_and_not_a_hang(three):
    assert DEATH not in three[1]
    assert_passed(three[::2], DEATH)


MAKES_A_PIPELINE = """
import atexit, torch
from fxsplit_backend.placement import Device, place

atexit.register(lambda: print(torch.distributed.is_initialized()))
place(torch.nn.Linear(2, 2), (torch.ones(1, 2),), [Device("cpu", "1MB")]).pipeline()
print(torch.distributed.is_initialized())
"""


def test_a_process_group_that_a_pipeline_made_is_closed_at_exit():
    """The user never made it, and NCCL warns of one that is left open."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-c", MAKES_A_PIPELINE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert done.stdout.split() == ["True", "False"], done.stderr
