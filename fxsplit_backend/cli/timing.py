"""Times calls in turns, so that a drift in the machine's speed falls on all of them."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROUNDS = 7


def add_seconds_argument(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--seconds", type=float, default=default, help=f"time for this long (default: {default})"
    )


def check_seconds(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise ValueError(f"--seconds must be a positive number, not {seconds:g}")


def take_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each round, the seconds of each call. It takes about `seconds` in all."""
    return [[_time(call, seconds / ROUNDS / len(calls)) for call in calls] for _ in range(ROUNDS)]


def _time(call: Callable[[], object], seconds: float) -> float:
    """The median of the later calls: early ones share the cores with the other's threads."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 2 :])
