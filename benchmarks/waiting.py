"""How long a script waits for compiling: from an empty cache, on its second run, and so on.

Each way runs in a new process, and the ways take turns. A wait is the set-up and the first pass
through the script, less a steady pass. Loading the checkpoint is in none but the export's.
"""

import argparse
import compileall
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.machine import describe
from benchmarks.waiting_cases import CASES, Case, Pass, Script

WAYS = "eager", "first run", "second run", "load", "background", "other", "export", "inductor"
_OURS = {"first run", "second run", "load", "background", "other"}
#: The first passes after the wait still have checks and the race in them.
_SETTLING, _STEADY = 2, 3
_RATIOS = ("first run", "other"), ("first run", "export"), ("first run", "inductor")
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


@dataclass(frozen=True)
class Job:
    """`checkout` has the fxsplit to import, and `optimum` the export's packages."""

    case: Case
    checkpoint: str
    scratch: Path
    checkout: Path
    optimum: Path | None


@dataclass(frozen=True)
class Run:
    """`early` has the passes until nothing was left to compile, which was after `busy` seconds."""

    set_up: float
    early: list[Pass]
    busy: float
    steady: list[Pass]
    on_engines: float | None

    @property
    def pass_seconds(self) -> float:
        return statistics.median(each.seconds for each in self.steady)

    @property
    def wait(self) -> float:
        return self.set_up + self.early[0].seconds - self.pass_seconds


def _run(way: str, job: Job) -> Run:
    cache = job.scratch / ("first run" if way == "second run" else way)
    os.environ |= {"XDG_CACHE_HOME": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
    sys.path.insert(0, str(job.optimum if way == "export" else job.checkout))
    if way == "export":  # These need the newer transformers, or report their use.
        sys.modules.update(diffusers=None, peft=None, torchao=None, kernels=None, nncf=None)
        sys.modules.update(openvino_telemetry=None)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    script = job.case.script(job.checkpoint)
    if way == "export":
        from optimum import intel

        model = getattr(intel, "OVModel" + job.case.task)
    else:
        model = job.case.load(job.checkpoint)
    with torch.no_grad():
        start, model = time.perf_counter(), _set_up(way, model, job, script)
        set_up, early = time.perf_counter() - start, [script(model)]
        while way == "background" and _is_busy():
            early.append(script(model))
        busy = time.perf_counter() - start
        early += [script(model) for _ in range(_SETTLING)]
        if way in _OURS:
            with sys.modules["fxsplit_backend"].warm_up():  # Leaving it waits for the builder.
                pass
        steady = [script(model) for _ in range(_STEADY)]
        return Run(
            set_up, early, busy, steady, _on_engines(model, script) if way in _OURS else None
        )


def _set_up(way: str, model: Any, job: Job, script: Script) -> Any:
    if way == "export":
        return model.from_pretrained(job.checkpoint, export=True, ov_config=_EXACT)
    if way == "inductor":
        is_a_pair = model.config.is_encoder_decoder
        for part in (model, model.get_encoder()) if is_a_pair else (model,):
            part.forward = torch.compile(part.forward)
    elif way != "eager":
        import fxsplit_backend as fxsplit

        assert Path(fxsplit.__file__).is_relative_to(job.checkout)
        if way == "load" and (job.scratch / "saved").exists():
            return fxsplit.load(model, job.scratch / "saved")
        fxsplit.accelerate(model, {"on_miss": way} if way == "background" else None)
        if way == "load":  # The run that makes the file, and its copy in the cache.
            with fxsplit.warm_up():
                script(model)
            fxsplit.save(model, job.scratch / "saved")
            fxsplit.load(model, job.scratch / "saved")
    return model


def _is_busy() -> bool:
    from fxsplit_backend.serving.background import is_idle

    return not is_idle()


def _on_engines(model: Any, script: Script) -> float:
    """The share of the graphs' FLOPs."""
    import fxsplit_backend as fxsplit

    with fxsplit.record() as report:
        script(model)
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    engine, host = (sum(p["flops"] * p["calls"][by] for p in pieces) for by in ("engine", "host"))
    return engine / max(engine + host, 1)


def _in_a_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _check(way: str, run: Run, eager: Run) -> None:
    for each in run.early + run.steady:
        for got, want in zip(each.results, eager.steady[0].results, strict=True):
            allowed = 1e-3 * np.abs(want).max() if want.dtype.kind == "f" else 0
            if got.shape != want.shape or not np.abs(got - want).max() <= allowed:
                if way in _OURS:
                    raise SystemExit(f"{way}: a result differs from eager's")
                print(f"  {way}: a result differs from eager's")
                return


def _round(name: str, given: argparse.Namespace) -> dict[str, Run]:
    case, runs, here = CASES[name], dict[str, Run](), Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = f"{folder}/checkpoint" if case.layers else case.checkpoint
        if case.layers:
            _in_a_new_process(case.write_random, Path(checkpoint))
        for way in given.ways:
            checkout = given.other if way == "other" else here
            job = Job(case, checkpoint, Path(folder), checkout.resolve(), given.optimum)
            if way == "load":
                _in_a_new_process(_run, way, job)
            runs[way] = run = _in_a_new_process(_run, way, job)
            _check(way, run, runs["eager"])
            print(f"  {name}, {way}: {_line(way, run, runs['eager'])}", flush=True)
    return runs


def _line(way: str, run: Run, eager: Run) -> str:
    words = f"waits {run.wait:.1f} s; a steady pass takes {run.pass_seconds:.3f} s"
    words += "" if run.on_engines is None else f", with {run.on_engines:.0%} on an engine"
    if way in ("background", "eager") and (steps := [s for p in run.early for s in p.steps]):
        usual = statistics.median(step for each in eager.steady for step in each.steps)
        words += f"; the slowest of {len(steps)} later tokens takes {max(steps) / usual:.1f} times"
        words += f" eager's usual {usual * 1e3:.0f} ms"
    if way == "background":
        first, eagers = run.early[0].firsts[0], eager.early[0].firsts[0]
        words += f"; the first takes {first / eagers:.2f} times eager's {eagers:.2f} s"
        words += f", after {run.set_up:.2f} s of importing; all is compiled after {run.busy:.0f} s"
    return words


def _ratio(tops: list[dict[str, Run]], top: str, bottoms: list[dict[str, Run]], bottom: str) -> str:
    ratios = [a[top].wait / b[bottom].wait for a, b in zip(tops, bottoms, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--optimum", type=Path, help="the folder that has optimum-intel")
    parser.add_argument("--other", type=Path, help="another checkout, whose first run is timed")
    given = parser.parse_args()
    wanted = {"eager", *given.ways, *["first run"] * ("second run" in given.ways)}
    lacking = {"other": given.other is None, "export": given.optimum is None}
    given.ways = [way for way in WAYS if way in wanted and not lacking.get(way)]
    for checkout in filter(None, (Path(__file__).parents[1], given.other)):
        compileall.compile_dir(checkout / "fxsplit_backend", quiet=1)  # As pip leaves a package.
    print(describe())
    rounds: dict[str, list[dict[str, Run]]] = {name: [] for name in given.cases}
    for _ in range(given.rounds):
        for name in given.cases:
            rounds[name].append(_round(name, given))
    print("Waits over waits, as medians with the range of the rounds")
    for name, runs in rounds.items():
        for top, bottom in (*_RATIOS, ("second run", "first run"), ("second run", "load")):
            if {top, bottom} <= {*given.ways}:
                print(f"  {name}, {top} over {bottom}: {_ratio(runs, top, runs, bottom)}")
    if {"decoder-3", "decoder-30"} <= rounds.keys():
        for way in (
            way for way in ("first run", "other", "export", "inductor") if way in given.ways
        ):
            deep, shallow = rounds["decoder-30"], rounds["decoder-3"]
            print(f"  {way}, 30 layers over 3: {_ratio(deep, way, shallow, way)}")


if __name__ == "__main__":
    main()
