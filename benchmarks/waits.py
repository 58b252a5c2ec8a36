"""How long requests wait while fxsplit loads, checks or builds something.

Each round runs a case in two fresh processes, with fxsplit and in eager, and with an empty cache.
One more process counts the engines' calls, so that `record()` is in none of the times.
"""

import argparse
import compileall
import contextlib
import multiprocessing
import resource
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xxhash

from benchmarks.machine import describe
from benchmarks.wait_cases import CASES, ENCODERS, LOAD, MEMORY, Case, Encoder, Ratio, Run


def _silence_transformers() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()


def _fxsplit_of(checkout: Path) -> Any:
    sys.path.insert(0, str(checkout))
    import fxsplit_backend

    assert Path(fxsplit_backend.__file__).is_relative_to(checkout)
    return fxsplit_backend


def _build(case: Case, checkout: Path, file: Path) -> None:
    fxsplit, model = _fxsplit_of(checkout), case.model()
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        fxsplit.accelerate(model, {**case.options, "cache_dir": cache})
        with fxsplit.warm_up():
            case.warm_up(model)
        fxsplit.save(model, file)


def _in_eager(case: Case, requests: int) -> Run:
    with torch.no_grad():
        return _with_memory(case.serve(case.model(), Run(requests=requests)))


def _with_fxsplit(case: Case, checkout: Path, file: Path, seconds: float, counts: bool) -> Run:
    model, run = case.model(), Run(most_seconds=seconds)
    with tempfile.TemporaryDirectory() as cache, torch.no_grad(), contextlib.ExitStack() as stack:
        run.warnings = stack.enter_context(warnings.catch_warnings(record=True))
        start, fxsplit = time.perf_counter(), _fxsplit_of(checkout)
        if case.is_saved:
            fxsplit.load(model, file, {"on_miss": case.on_miss, "cache_dir": cache})
            run.figures[LOAD] = time.perf_counter() - start
        else:
            options = {**case.options, "cache_dir": cache}
            model = torch.compile(model, backend="fxsplit", options=options)
        with fxsplit.record() if counts else contextlib.nullcontext() as report:
            case.serve(model, run)
        with fxsplit.warm_up():  # Leaving it finishes the builder's work, whose memory counts.
            pass
        _with_memory(run)
    if counts:
        pieces = [p for graph in report.to_dict()["graphs"] for p in graph["pieces"]]
        calls = [piece["calls"] for piece in pieces if piece["target"]]
        run.calls = sum(c["engine"] for c in calls), sum(c["host"] for c in calls), len(calls)
    run.warnings = [str(w.message) for w in run.warnings if w.category is fxsplit.FxsplitWarning]
    return run


def _with_memory(run: Run) -> Run:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run.figures[MEMORY] = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return run


def _error(ours: Run, eager: Run) -> float:
    """The largest of any request, in the Euclidean norm and relative to eager's."""
    pairs = list(zip(ours.outputs, eager.outputs, strict=True))
    if any(a.shape != b.shape or (a.dtype.kind == "i" and (a != b).any()) for a, b in pairs):
        return np.inf
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _spread(values: Sequence[float], digits: int = 2) -> str:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def _line(ratio: Ratio, rounds: Sequence[tuple[Run, Run]]) -> str:
    tops = [ours.figures[ratio.figure] for ours, _ in rounds]
    others = (ours if ratio.over else eager for ours, eager in rounds)
    bottoms = [run.figures[ratio.over or ratio.figure] for run in others]
    ratios = [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]
    top, bottom = statistics.median(tops), statistics.median(bottoms)
    form = "{:.0f} MB for {:.0f}" if ratio.figure == MEMORY else "{:.3f} s for {:.3f}"
    over = f"its {ratio.over}" if ratio.over else "eager's"
    return f"{ratio.figure} over {over}: {_spread(ratios)}; {form.format(top, bottom)}"


def _measure(
    case: Case,
    checkout: Path,
    file: Path,
    count: int,
    seconds: float,
    in_a_process: Callable[..., Any],
) -> list[str]:
    if case.is_saved and not file.exists():
        in_a_process(_build, case, checkout, file)
    rounds = []
    for _ in range(count):
        ours = in_a_process(_with_fxsplit, case, checkout, file, seconds, False)
        rounds.append((ours, in_a_process(_in_eager, case, ours.requests)))
    if not (error := max(_error(*pair) for pair in rounds)) <= case.tolerance:
        raise SystemExit(f"{file.stem}: a result differs from eager's by {error:.1e}")
    lines = [_line(ratio, rounds) for ratio in case.ratios]
    if case.is_saved:
        lines.append(f"import and load: {_spread([run.figures[LOAD] for run, _ in rounds])} s")
    engine, host, pieces = in_a_process(_with_fxsplit, case, checkout, file, seconds, True).calls
    lines.append(
        f"{_spread([run.requests for run, _ in rounds], 0)} requests, off by {error:.1e} at most; "
        f"engines served {engine / max(engine + host, 1):.1%} of {engine + host} calls, "
        f"of the {pieces} acc piece(s) that were left at the end"
    )
    if cut := sum(run.is_cut_short for run, _ in rounds):
        lines.append(f"in {cut} round(s) the builder was still at work after --seconds {seconds:g}")
    return lines + [f"warning: {text}" for text in dict.fromkeys(rounds[0][0].warnings)]


def _source_of(checkout: Path) -> str:
    """A saved file's traces are valid only for the source that wrote it."""
    files = sorted((checkout / "fxsplit_backend").rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in files))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waits", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, help="by default 3, or 2 for safer-mix")
    parser.add_argument("--seconds", type=float, default=25, help="of serving beside the builder")
    parser.add_argument("--encoder", choices=list(ENCODERS), default="L12", help="which MiniLM")
    parser.add_argument("--folder", type=Path, help="keeps the built files for later runs")
    here = Path(__file__).parents[1]
    parser.add_argument("--checkout", type=Path, default=here, help="the root of the one to time")
    given = parser.parse_args()
    checkout, cases = given.checkout.resolve(), {**CASES, "encoder": Encoder(given.encoder)}
    if not (checkout / "fxsplit_backend").is_dir():
        parser.error(f"{checkout} has no folder fxsplit_backend")
    if "whisper" in given.cases and not shutil.which("espeak-ng"):
        parser.error("the case whisper needs the program espeak-ng, for its speech")
    compileall.compile_dir(checkout / "fxsplit_backend", quiet=1)  # As pip leaves a package.
    print(describe(), f"fxsplit from {checkout}; medians, with the range of the rounds", sep="\n")
    # The fork server has imported torch and transformers, but not fxsplit, and has run no model.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.wait_cases"])
    pool = ProcessPoolExecutor(1, context, _silence_transformers, max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as scratch:
        (folder := given.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in given.cases:
            case, start = cases[name], time.perf_counter()
            file = folder / f"{name}-{Path(case.checkpoint).name}-{_source_of(checkout)}.fxsplit"
            lines = _measure(
                case,
                checkout,
                file,
                given.rounds or case.rounds,
                given.seconds,
                lambda *call: pool.submit(*call).result(),
            )
            title = f"{name}, {case.checkpoint} (measured in {time.perf_counter() - start:.0f} s)"
            print(title, *lines, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
