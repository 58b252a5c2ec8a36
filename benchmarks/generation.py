"""Time `generate()` with a compiled `forward` against eager: greedy, in float32."""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from rich.console import Console
from rich.table import Table

import fxsplit_backend as fxsplit
from benchmarks import timing
from benchmarks.machine import describe, read_rate
from fxsplit_backend.backend import backend

TOKENS = 48
PROMPT = "The history of the printing press begins with a goldsmith in Mainz, who"


@dataclass(frozen=True)
class Case:
    model: str
    architecture: Any
    cache: str | None = None


_GPT2, _SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "distilgpt2": Case(_GPT2, transformers.AutoModelForCausalLM),
    "smollm2": Case(_SMOL, transformers.AutoModelForCausalLM),
    "distilgpt2-static": Case(_GPT2, transformers.AutoModelForCausalLM, "static"),
    "smollm2-static": Case(_SMOL, transformers.AutoModelForCausalLM, "static"),
    "t5-small": Case("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    "whisper-tiny": Case("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
}


def generator(case: Case, model: Any) -> Callable[[], torch.Tensor]:
    if model.main_input_name == "input_features":
        sound = np.sin(np.arange(80_000) ** 1.2 / 100).astype(np.float32)
        extract = transformers.AutoFeatureExtractor.from_pretrained(case.model)
        inputs = {**extract(sound, sampling_rate=16_000, return_tensors="pt"), "language": "en"}
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(case.model)(PROMPT, return_tensors="pt")
    settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    if case.cache:
        settings |= {"cache_implementation": case.cache, "disable_compile": True}
    return partial(model.generate, **inputs, **settings)


def measure(case: Case, rounds: int, bytes_a_second: float) -> list[str]:
    torch.compiler.reset()
    model = case.architecture.from_pretrained(case.model, dtype=torch.float32).eval()
    twin = copy.deepcopy(model)
    calls: list[None] = []
    compiled_at: list[int] = []

    def counting_backend(*args: Any, **kwargs: Any) -> Any:
        compiled_at.append(len(calls))
        return backend(*args, **kwargs)

    twin.register_forward_pre_hook(lambda *_: calls.append(None))
    twin.forward = torch.compile(twin.forward, backend=counting_backend)
    eager, fast = generator(case, model), generator(case, twin)
    expected, first = eager(), fast()
    with fxsplit.record() as report:
        same = torch.equal(first, expected) and torch.equal(fast(), expected)
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    work = {at: sum(p["flops"] * p["calls"][at] for p in pieces) for at in ("engine", "host")}

    def once(call: Callable[[], object]) -> float:
        timing.settle()
        return timing.seconds_of(call) / TOKENS

    times = timing.interleave({"eager": partial(once, eager), "fast": partial(once, fast)}, rounds)
    slow, quick = times["eager"].median, times["fast"].median
    reading = sum(p.nbytes for p in model.parameters()) / bytes_a_second
    return [
        "yes" if same else "NO",
        f"{slow * 1e3:.1f}",
        f"{quick * 1e3:.1f}",
        f"{slow / quick:.2f}",
        "-" if model.config.is_encoder_decoder else f"{quick / reading:.2f}",
        f"{work['engine'] / sum(work.values()):.0%}",
        str(max(compiled_at)),
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    console, rate = Console(highlight=False), read_rate()
    console.print(f"{describe()}; memory is read at {rate / 1e9:.0f} GB/s")
    table = Table(
        *("case", "eager's tokens", "eager ms/token", "fxsplit ms/token", "speed-up"),
        *("over reading the weights", "on engine", "last compile at token"),
    )
    for name in args.cases:
        with console.status(name, refresh_per_second=0.5):
            table.add_row(name, *(row := measure(CASES[name], args.rounds, rate)))
        console.print(f"{name}: a speed-up of {row[3]}")
    console.print(table)


if __name__ == "__main__":
    main()
