"""From a loaded PyTorch model to its first answers in a new process: a saved file against exports.

The time includes importing fxsplit or the engine. Only the saved files are on disk, and no cache.
"""

import argparse
import compileall
import importlib.util
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.machine import describe
from benchmarks.models import CASES

WAYS = {
    "fxsplit": (contenders.save_fxsplit, contenders.load_fxsplit),
    "openvino": (contenders.save_openvino, contenders.load_openvino),
    "onnxruntime": (contenders.save_onnx, contenders.load_onnx),
}
_CASES = ["minilm", "minilm-20-shapes", "distilbert", "reranker", "resnet-50", "whisper-encoder"]


def _job(case: str, folder: str) -> contenders.Job:
    chosen = CASES[case]
    return contenders.Job(chosen.load().eval(), chosen.inputs(), chosen.dynamic, Path(folder))


@torch.no_grad()
def save(way: str, case: str, folder: str) -> Path:
    return WAYS[way][0](_job(case, folder))


@torch.no_grad()
def first_answers(way: str, case: str, path: Path) -> float:
    job = _job(case, str(path.parent))
    expected = [job.model(*inputs) for inputs in job.inputs]
    assert not sys.modules.keys() & {"fxsplit_backend", "openvino", "onnxruntime"}
    start = time.perf_counter()
    runner = WAYS[way][1](job, path)
    results = [runner.call(*inputs).clone() for inputs in job.inputs]
    seconds = time.perf_counter() - start
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3)
    work = runner.measure_work()
    assert work is None or work.engine_share > 0.999
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=_CASES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(describe())
    # As pip leaves an installed package, and the engines.
    compileall.compile_dir(Path(importlib.util.find_spec("fxsplit_backend").origin).parent, quiet=1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.models"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in args.cases:
            with tempfile.TemporaryDirectory() as folder:
                paths = {way: pool.submit(save, way, case, folder).result() for way in WAYS}
                rounds = [
                    [pool.submit(first_answers, way, case, paths[way]).result() for way in WAYS]
                    for _ in range(args.rounds)
                ]
            ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
            pairs = zip(list(WAYS)[1:], theirs, strict=True)
            listed = ", ".join(f"{ours / s:.2f} times {way}'s {s:.2f} s" for way, s in pairs)
            print(f"{case}: {ours:.2f} s, all FLOPs on the engine: {listed}", flush=True)


if __name__ == "__main__":
    main()
