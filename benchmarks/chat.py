"""The graphs, time and memory of chats with a checkpoint as it loads, over eager's memory."""

import argparse
import gc
import time
from collections.abc import Callable

import psutil
import torch
import transformers

import fxsplit_backend as fxsplit
from benchmarks.generation import MODELS, Clock
from benchmarks.machine import describe


def resident() -> float:
    """In MB."""
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chat", description=__doc__)
    parser.add_argument("--model", default=MODELS["smollm2"])
    parser.add_argument("--chats", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=4000)
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    print(f"{describe()}; {model.dtype}")

    def say(ids: torch.Tensor, count: int = 12, padding: int = 0, **settings: object) -> object:
        mask = torch.ones_like(ids)
        mask[0, :padding] = 0
        settings |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **settings)

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(100, 10_000, shape)

    def two_turns_and_a_batch() -> None:
        first = say(words(1, 30))
        say(torch.cat([first.sequences, words(1, 15)], 1), cache=first.cache)
        say(words(3, 20), padding=6)

    def phase(name: str, run: Callable[[], object]) -> None:
        start = time.perf_counter()
        with fxsplit.record() as report:
            run()
        seconds, graphs = time.perf_counter() - start, report.to_dict()["graphs"]
        on_host = sum(piece["calls"]["host"] for graph in graphs for piece in graph["pieces"])
        print(
            f"{name}: {seconds:.0f} s, {resident() - eager:.0f} MB over eager, "
            f"{len(graphs)} graphs, {on_host} calls on the host",
            flush=True,
        )

    two_turns_and_a_batch()
    eager = resident()
    fxsplit.accelerate(model)
    phase("two turns and a padded batch", two_turns_and_a_batch)
    for half in (1, 2):
        lengths = torch.randint(10, 120, (arguments.chats // 2,)).tolist()
        phase(f"chats, half {half}", lambda lengths=lengths: [say(words(1, n), 6) for n in lengths])
    clock = Clock()
    phase(f"{arguments.tokens} tokens", lambda: say(words(1, 8), arguments.tokens, streamer=clock))
    quarters = torch.tensor(clock.times, dtype=torch.float64).diff().chunk(4)
    print("ms a token, by quarters:", *(f"{part.mean() * 1e3:.1f}" for part in quarters))


if __name__ == "__main__":
    main()
