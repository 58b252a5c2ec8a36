"""Everything that needs a GPU: the conformance suite, a profiler session and the benchmark.

It needs no network and no CPU engine. The exit status is 1 if a test or a contender failed; an aim
that is missed is only shown.
"""

import argparse
import fnmatch
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from benchmarks import cuda_measure, timing
from benchmarks.cuda_cases import MODELS, PATTERNS, Case
from benchmarks.cuda_measure import EAGER, OVERHEAD, Outcome

_ROOT = Path(__file__).parent.parent

_CUTS = ("even", "odd", "thirds")
#: The longest that a step may take, so that it fits a short loan of a machine.
_LIMIT_SECONDS = 600


def _conformance(suite: str, cut: str | None = None) -> list[str]:
    """Under one cut, or under none. Each part has the test that fails if all nodes are refused."""
    named = " or ".join(f"[{name}- or [{name}]" for name in ([cut] if cut else _CUTS))
    picked = named if cut else f"not ({named})"
    return [f"targets/test_gpu_conformance.py::Test{suite}", "-k", f"takes_part or ({picked})"]


#: The most telling first. A process each, because one fault on the device fails every later test.
TESTS = {
    "tests-checks": ["targets/test_gpu_checks.py"],
    "tests-cudagraphs": ["targets/cudagraphs/test_gpu_cudagraphs.py"],
    "tests-cudnn": ["targets/cudnn/test_gpu_cudnn.py"],
    "profiler": ["profiling/test_gpu_profiler.py"],
    **{
        f"conformance-{suite.lower()}{f'-{cut}' if cut else ''}": _conformance(suite, cut)
        for cut in (None, *_CUTS)
        for suite in ("CudaGraphs", "Inductor", "CuDNN")
    },
}
STEPS = [*TESTS, *(case.name for case in (*PATTERNS, *MODELS))]


def run_tests(step: str) -> bool:
    file, *selection = TESTS[step]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
    command += [f"tests/{file}", *selection]
    try:
        return subprocess.run(command, cwd=_ROOT, timeout=_LIMIT_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\n{step} was stopped after {_LIMIT_SECONDS} s")
        return False


def table_of(case: Case, outcome: Outcome) -> Group:
    table = Table(title=case.name, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    table.add_column("contender")
    baselines = [name for name in (EAGER, OVERHEAD) if name in outcome.seconds]
    for header in ("ms", "±", *(f"over {name}" for name in baselines)):
        table.add_column(header, justify="right")
    for name, seconds in outcome.seconds.items():
        ratios = (f"{outcome.speedup(name, over):.2f}x" for over in baselines)
        table.add_row(name, f"{seconds.median * 1e3:.3f}", f"{seconds.spread:.0%}", *ratios)
    notes = [Text(f"{name} failed: {why}", "red") for name, why in outcome.failures.items()]
    for aim in cuda_measure.aims_of(case):
        ratio = outcome.speedup(aim.contender, aim.over)
        met = ratio is not None and ratio >= aim.least
        verdict = "not measured" if ratio is None else f"{ratio:.2f}x, {'met' if met else 'missed'}"
        line = f"aim: {aim.contender} at {aim.least}x of {aim.over}: {verdict}"
        notes.append(Text(line, "green" if met else "red"))
    return Group(table, *notes, "")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cuda", description=__doc__, epilog=f"steps: {', '.join(STEPS)}"
    )
    parser.add_argument("steps", nargs="*", default=["*"], help="names or globs; by default, all")
    patterns = parser.parse_args(arguments).steps
    for pattern in patterns:
        if not fnmatch.filter(STEPS, pattern):
            parser.error(f"no step matches {pattern!r}; the steps are {', '.join(STEPS)}")
    if not torch.cuda.is_available():
        parser.exit(2, f"{parser.prog} needs an NVIDIA GPU, and PyTorch finds none\n")

    console, failed = Console(), []
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    console.print(f"{torch.cuda.get_device_name()}, {versions}", markup=False)
    cases = {case.name: case for case in (*PATTERNS, *MODELS)}
    for step in [s for s in STEPS if any(fnmatch.fnmatch(s, pattern) for pattern in patterns)]:
        console.rule(step)
        if step in TESTS:
            passed = run_tests(step)
        else:
            case = cases[step]
            contenders = cuda_measure.FOR_MODELS if case.batch else cuda_measure.FOR_PATTERNS
            outcome = cuda_measure.measure(case, contenders, "cuda", timing.ROUNDS)
            console.print(table_of(case, outcome))
            passed = not outcome.failures
        if not passed:
            failed.append(step)
    console.print(f"Failed: {', '.join(failed)}" if failed else "Every step passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
