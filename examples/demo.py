"""Compile a pretrained sentence encoder with fxsplit; show the split, the error and the speed."""

import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModel, AutoTokenizer

import fxsplit_backend as fxsplit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The compiler gives each part of the graph to the engine that can run it.",
    "Whatever the engine refuses stays in PyTorch, with a reason and a source line.",
    "A cold front will bring heavy rain to the coast by Tuesday evening.",
    "Knead the dough for ten minutes, then leave it to rise somewhere warm.",
]


def median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    # The first calls share the cores with the other side's threads, which are still spinning.
    return statistics.median(times[5:]) * 1e3


@torch.no_grad()
def main() -> None:
    model = AutoModel.from_pretrained(MODEL).eval()
    batch = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")

    print(f"Compiling {MODEL} ...", flush=True)
    fast = torch.compile(model, backend="fxsplit")
    start = time.perf_counter()
    with fxsplit.record() as report:
        actual = fast(**batch).last_hidden_state
    first_call = time.perf_counter() - start
    print(report)

    expected = model(**batch).last_hidden_state
    error = (actual - expected).abs().max() / expected.abs().max()

    # The two take turns, so that a change in the machine's speed falls on both.
    eager_rounds, fast_rounds = [], []
    for _ in range(7):
        eager_rounds.append(median_ms(lambda: model(**batch)))
        fast_rounds.append(median_ms(lambda: fast(**batch)))
    eager_ms, fast_ms = statistics.median(eager_rounds), statistics.median(fast_rounds)

    print(f"\nfirst call      {first_call:.1f} s")
    print(f"relative error  {error:.1e} against eager")
    print(f"eager           {eager_ms:.2f} ms for {len(SENTENCES)} sentences")
    print(f"fxsplit         {fast_ms:.2f} ms, a speed-up of {eager_ms / fast_ms:.2f}x")


if __name__ == "__main__":
    main()
