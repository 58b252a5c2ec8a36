"""Runs trials in child processes, each under a time limit, and keeps those that pass.

A child is forked from a process that has imported torch and transformers, which takes longer than
many a trial.
"""

import argparse
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

#: Gives figures that JSON can hold, or raises. It has to be picklable.
Trial = Callable[[], dict[str, Any]]

_PRELOADED = ["fxsplit_backend.backend", "functorch.compile", "transformers.modeling_utils"]
_SECONDS_TO_EXIT = 10


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    figures: dict[str, Any]
    failure: str | None = None


def add_arguments(parser: argparse.ArgumentParser, limit: int) -> None:
    add = parser.add_argument
    add("--jobs", type=int, default=2, help="how many run at once, each on one thread")
    add("--limit", type=float, default=limit, help="the seconds that each may take")
    add("--results", type=Path, help="keep those that pass here, and skip those that are there")


def run_all(trials: Mapping[str, Trial], args: argparse.Namespace) -> Iterator[Outcome]:
    """In the order in which they end. `args` has the values of `add_arguments`."""
    kept = _kept(args.results)
    yield from (kept[name] for name in trials if name in kept)
    pool = ThreadPoolExecutor(args.jobs)
    try:
        started = [pool.submit(run, n, trials[n], args.limit) for n in trials if n not in kept]
        for outcome in (future.result() for future in as_completed(started)):
            if args.results and outcome.failure is None:
                with args.results.open("a") as file:
                    file.write(json.dumps(vars(outcome)) + "\n")
            yield outcome
    finally:
        pool.shutdown(cancel_futures=True)


def _kept(path: Path | None) -> dict[str, Outcome]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    try:
        return {row["name"]: Outcome(**row) for row in map(json.loads, lines)}
    except (ValueError, KeyError, TypeError):
        sys.exit(f"{path} holds something else than this command's results")


def run(name: str, trial: Trial, limit: float) -> Outcome:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=(trial, sender))
    child.start()
    sender.close()
    start, figures, failure = time.monotonic(), {}, f"it was stopped after {limit:g} s"
    try:
        if receiver.poll(limit):
            figures, failure = receiver.recv()
            child.join(_SECONDS_TO_EXIT)
    except EOFError:
        child.join()
        failure = f"its process ended with code {child.exitcode}"
    finally:
        child.kill()
        child.join()
    return Outcome(name, time.monotonic() - start, figures, failure)


def _in_child(trial: Trial, sender: Connection) -> None:
    torch.set_num_threads(1)
    try:
        sender.send((trial(), None))
    except Exception:
        sender.send(({}, traceback.format_exc(limit=-6)))
