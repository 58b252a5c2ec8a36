"""Run torch's operator and module samples on targets. Exits with 1 if any sample is wrong."""

import argparse
import contextlib
import fnmatch
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from fxsplit_backend.targets.registry import target_named
from fxsplit_backend.testing.sweep.journal import Journal
from fxsplit_backend.testing.sweep.worker import Worker

_UNFINISHED = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fxsplit_backend.testing.sweep", description=__doc__)
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help="the name that a target is registered under")
    add("--only", nargs="+", metavar="GLOB", help="these cases alone, as in '*conv* at float32'")
    add("--samples", type=int, default=3, help="at most this many for a case (default: 3)")
    add("--seed", type=int, default=0, help="chooses the samples and their values")
    add("--journal", type=Path, help="keep outcomes here, and skip the cases that passed before")
    add("--seconds", type=float, help=f"then stop, with status {_UNFINISHED}, to resume later")
    add("--summary", type=Path, help="write the counts and the verified operators here, as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, started = parser.parse_args(argv), time.monotonic()
    if args.samples < 1:
        parser.error("--samples must be 1 or more")
    try:
        engines = {name: target_named(name).describe().partition(";")[0] for name in args.targets}
        settings = {"torch": torch.__version__, "samples": args.samples, "seed": args.seed}
        journal = Journal(args.journal, {**settings, "engines": engines, "targets": list(engines)})
    except (ValueError, ImportError, OSError) as error:
        parser.error(str(error))
    with contextlib.closing(Worker(list(engines), args.samples, args.seed)) as worker:
        cases = worker.cases()
        if args.only:
            globs = [*args.only, *(f"{glob} at *" for glob in args.only)]
            cases = [c for c in cases if any(fnmatch.fnmatchcase(str(c), glob) for glob in globs)]
            if not cases:
                parser.error(f"no case matches {' or '.join(args.only)}")
        pending = [case for case in cases if args.only or not journal.has_passed(case)]
        for done, case in enumerate(sorted(pending, key=journal.outcomes.__contains__)):
            if args.seconds is not None and time.monotonic() - started > args.seconds:
                print(f"{len(pending) - done} cases are left")
                return _UNFINISHED
            journal.add(case, worker.run(case))
            for name, outcome in zip(engines, journal.outcomes[case], strict=True):
                for fault in outcome.faults:
                    print(f"{name}: {case}: {fault}", flush=True)
    summary = journal.summary()
    for name, found in summary["targets"].items():
        table = Table(name, "cases", "on engine", "samples", "on engine", "wrong", box=None)
        for source, counts in found["counts"].items():
            table.add_row(source, *map(str, counts.values()))
        Console().print(table)
    if args.summary:
        args.summary.write_text(json.dumps(summary, indent=1) + "\n")
    return 0 if all(map(journal.has_passed, cases)) else 1


if __name__ == "__main__":
    sys.exit(main())
