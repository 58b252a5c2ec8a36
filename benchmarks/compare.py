"""Compare fxsplit with eager, other backends and offline exports, on pretrained models."""

import argparse
import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks import machine, tables, timing
from benchmarks.contenders import CONTENDERS, DEFAULT_CONTENDERS
from benchmarks.models import CASES, DEFAULT_CASES
from benchmarks.results import Failed, Measured, Results, judge, variant_shares
from benchmarks.worker import Worker
from fxsplit_backend.verify.measures import peak_error


def compare(
    case: str, contenders: Sequence[str], rounds: int, verbose: bool, step: Callable[[str], None]
) -> Results:
    """Measure one case. `contenders` starts with eager, which the others are judged by."""
    with ExitStack() as stack:
        workers, first_calls = {}, {}
        # One at a time, so that each has the whole machine to compile on.
        for name in contenders:
            step(f"{case}: first call of {name}")
            workers[name] = stack.enter_context(closing(Worker(case, name, verbose=verbose)))
            first_calls[name] = workers[name].first_call()
            if workers["eager"].failure is not None:
                break
        timings = timing.interleave(
            {name: worker.burst for name, worker in workers.items()},
            rounds,
            on_round=lambda index: step(f"{case}: round {index + 1} of {rounds}"),
        )
        finishes = {name: worker.finish() for name, worker in workers.items()}

    reference = first_calls["eager"]
    if reference is None or "eager" not in timings:
        return dict.fromkeys(contenders, Failed(f"in eager: {workers['eager'].failure}"))
    results: dict[str, Measured | Failed] = {}
    for name, worker in workers.items():
        first_call, finish = first_calls[name], finishes[name]
        if first_call is None or finish is None:
            results[name] = Failed(str(worker.failure))
            continue
        results[name] = Measured(
            latency_seconds=timings[name].mean,
            spread=timings[name].uncertainty,
            round_seconds=timings[name].rounds,
            speedup=timings["eager"].mean / timings[name].mean,
            first_call_seconds=first_call.seconds,
            peak_bytes=finish.peak_bytes,
            error=max(map(_error, first_call.outputs, reference.outputs)),
            work=finish.work,
        )
    return results


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return peak_error(torch.from_numpy(actual), torch.from_numpy(expected))


def _save(path: Path, results: Mapping[str, Results]) -> None:
    cases = {case: {name: asdict(rows[name]) for name in rows} for case, rows in results.items()}
    document = {"machine": machine.facts(), "cases": cases, "goals": asdict(judge(results))}
    path.write_text(json.dumps(document, indent=2) + "\n")


def _names(known: Collection[str], text: str) -> list[str]:
    if text == "all":
        return list(known)
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
    return names


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    choices = ("--cases", CASES, DEFAULT_CASES), ("--contenders", CONTENDERS, DEFAULT_CONTENDERS)
    for flag, known, usual in choices:
        parser.add_argument(
            flag,
            type=partial(_names, known),
            default=list(usual),
            metavar="A,B",
            help=f"all, or any of {', '.join(known)} (default: the first {len(usual)})",
        )
    parser.add_argument(
        "--rounds", type=int, default=timing.ROUNDS, help="timed rounds (default: %(default)s)"
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    parser.add_argument("--verbose", action="store_true", help="show what the workers print")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, not {args.json}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if eager or fxsplit failed. A missed goal is a result, and not a failure."""
    args = _parse(argv)
    contenders = list(dict.fromkeys(["eager", *args.contenders]))
    console = Console(highlight=False)
    peak = machine.peak_flops()
    console.print(machine.describe(), end="\n\n")
    start = time.perf_counter()
    results: dict[str, Results] = {}
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    # Drawing takes a core from the contender that is being timed, so it is done seldom.
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as progress:
        task = progress.add_task("", total=len(args.cases) * (len(contenders) + args.rounds))

        def step(description: str) -> None:
            progress.update(task, advance=1, description=description, refresh=True)

        for case in args.cases:
            results[case] = compare(case, contenders, args.rounds, args.verbose, step)
            peak = max(peak, machine.peak_flops())  # A shared machine has slow spells.
            console.print(tables.case_table(case, results[case], peak))
            if args.json:
                _save(args.json, results)
    if "fxsplit" in contenders:
        console.print(tables.goals_table(judge(results)))
    for name, shares in variant_shares(results).items():
        console.print(tables.variant_line(name, shares))
    console.print(tables.LEGEND, style="dim", soft_wrap=True)
    console.print(f"\nTook {time.perf_counter() - start:.0f} s.")
    essential = [rows.get(name) for rows in results.values() for name in ("eager", "fxsplit")]
    return int(any(isinstance(row, Failed) for row in essential))


if __name__ == "__main__":
    raise SystemExit(main())
