"""What the cache saves under plain `torch.compile`: a second process's first call."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import fxsplit_backend as fxsplit
from benchmarks.machine import describe
from benchmarks.models import CASES


@torch.no_grad()
def first_call(case: str, target: str, folder: str, expected: str) -> float:
    model, inputs = CASES[case].load().eval(), CASES[case].inputs()[0]
    fast = torch.compile(model, backend="fxsplit", options={"targets": target, "cache_dir": folder})
    start = time.perf_counter()
    with fxsplit.record() as report:
        result = fast(*inputs)
    seconds = time.perf_counter() - start
    torch.testing.assert_close(result, model(*inputs), rtol=1e-3, atol=1e-3)
    [piece] = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    assert piece["calls"]["engine"] == 1 and piece["notes"]["cache"] == expected
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restart", description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=list(CASES), default=["minilm", "distilbert", "resnet-50"]
    )
    parser.add_argument("--target", default="openvino")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(describe())
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.models", "fxsplit_backend"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in args.cases:
            rounds = []
            for _ in range(args.rounds):
                with tempfile.TemporaryDirectory() as folder:
                    cold = pool.submit(first_call, case, args.target, folder, "miss").result()
                    warm = pool.submit(first_call, case, args.target, folder, "loaded").result()
                rounds.append((cold, warm, warm / cold))
            cold, warm, share = map(statistics.median, zip(*rounds, strict=True))
            print(f"{case}: {cold:.1f} s cold and {warm:.1f} s warm, a share of {share:.2f}")


if __name__ == "__main__":
    main()
