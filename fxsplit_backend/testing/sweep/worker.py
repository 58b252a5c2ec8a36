"""Runs cases in another process, so that an engine that crashes or hangs fails one case alone."""

import faulthandler
import functools
import gc
import logging
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from fxsplit_backend import Target
from fxsplit_backend.ir import passes, verified_ops
from fxsplit_backend.ir.verifier import verify
from fxsplit_backend.targets.registry import target_named
from fxsplit_backend.testing.sweep.cases import Case, all_cases
from fxsplit_backend.testing.sweep.trial import Outcome, run_case

_SECONDS_FOR_A_CASE = 300


class Worker:
    def __init__(self, targets: Sequence[str], samples: int, seed: int) -> None:
        self._settings = tuple(targets), samples, seed
        self._pool: ProcessPoolExecutor | None = None

    def cases(self) -> list[Case]:
        return list(self._submit(all_cases))

    def run(self, case: Case) -> list[Outcome]:
        try:
            return list(self._submit(_run, case, *self._settings))
        except BrokenProcessPool:
            self.close()
            fault = f"the process crashed, or hung for {_SECONDS_FOR_A_CASE} s"
            return [Outcome(faults=[fault]) for _ in self._settings[0]]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def _submit(self, function: Callable[..., Any], *args: Any) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._pool.submit(function, *args).result()


@functools.cache
def _targets(names: tuple[str, ...]) -> list[Target]:
    gc.freeze()  # The samples' tables are large, and every collection would walk them.
    passes.OBSERVERS.append(verify)
    return list(map(target_named, names))


def _run(case: Case, names: tuple[str, ...], samples: int, seed: int) -> list[Outcome]:
    logging.disable(logging.ERROR)  # torch logs a traceback for a sample that it cannot trace.
    faulthandler.enable()
    faulthandler.dump_traceback_later(_SECONDS_FOR_A_CASE, exit=True)
    try:
        with verified_ops.allow_unverified():
            return run_case(case, _targets(names), samples, seed)
    finally:
        faulthandler.cancel_dump_traceback_later()
