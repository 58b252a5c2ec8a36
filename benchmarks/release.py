"""The speed of a loaded model's calls, and of a decoder's steps, over those of another checkout.

Each version runs in processes of its own, which take turns. Where a process's memory lies changes
its speed by a few per cent, so there are several of each.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import timing
from benchmarks.generation import MODELS, Clock
from benchmarks.machine import describe

_TOKENS = 12


def _encoder(model: Any, length: int) -> tuple[Any, Callable[[], Any], Callable[[], float]]:
    ids = torch.randint(1000, 20_000, (1, length))
    mask = torch.ones_like(ids)

    def call() -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    return model.eval(), call, lambda: timing.burst(call)


def _decoder() -> tuple[Any, Callable[[], Any], Callable[[], float]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODELS["smollm2"], dtype=torch.float32
    )
    ids = torch.randint(1000, 20_000, (1, 24))
    settings = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}

    def call(**more: Any) -> torch.Tensor:
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **more)

    def burst() -> float:
        call(streamer=(clock := Clock()))
        timing.settle()
        return statistics.median(b - a for a, b in pairwise(clock.times[2:]))

    return model, call, burst


def _bert_tiny() -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes))


CASES = {
    "minilm": lambda: _encoder(
        transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), 32
    ),
    "bert-tiny": lambda: _encoder(_bert_tiny(), 64),
    "smollm2-step": _decoder,
}


@torch.no_grad()
def _serve(checkout: Path, case: str, file: Path, parent: Connection) -> None:
    """Saves the file if there is none. Otherwise loads it, and times a burst whenever asked."""
    sys.path.insert(0, str(checkout))
    import fxsplit_backend as fxsplit

    assert Path(fxsplit.__file__).is_relative_to(checkout)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, call, burst = CASES[case]()
    wanted, options = call(), {"targets": ["openvino"], "cache_dir": file.parent / "cache"}
    if not file.exists():
        with fxsplit.warm_up():
            fxsplit.accelerate(model, options)
            call()
        return fxsplit.save(model, file)
    start = timing.seconds_of(lambda: (fxsplit.load(model, file, {"on_miss": "raise"}), call()))
    with fxsplit.record() as report:
        for _ in range(20 if case != "smollm2-step" else 2):
            torch.testing.assert_close(call(), wanted, rtol=1e-3, atol=1e-3)
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    on_engine = sum(piece["flops"] for piece in pieces if not piece["calls"]["host"])
    parent.send((start, on_engine / sum(piece["flops"] for piece in pieces)))
    while parent.recv():
        parent.send(burst())


def _compare(case: str, checkouts: dict[str, Path], folder: Path, count: int, rounds: int) -> str:
    context = multiprocessing.get_context("spawn")

    def start(name: str) -> tuple[Any, Connection]:
        ours, theirs = context.Pipe()
        arguments = checkouts[name], case, folder / name / "model.fxsplit", theirs
        (process := context.Process(target=_serve, args=arguments, daemon=True)).start()
        theirs.close()
        return process, ours

    for name in checkouts:
        start(name)[0].join()
    pipes, facts = {}, {}
    for key in ((name, number) for number in range(count) for name in checkouts):
        pipes[key] = start(key[0])[1]
        facts[key] = pipes[key].recv()
    bursts = {key: lambda p=pipe: p.send(True) or p.recv() for key, pipe in pipes.items()}
    times = timing.interleave(bursts, rounds)
    for pipe in pipes.values():
        pipe.send(False)

    def of(name: str, values: dict[Any, Any]) -> list[Any]:
        return [value for key, value in values.items() if key[0] == name]

    this, other = (
        [
            statistics.geometric_mean(each)
            for each in zip(*(t.rounds for t in of(n, times)), strict=True)
        ]
        for n in checkouts
    )
    ratio = timing.Timing(tuple(b / a for a, b in zip(this, other, strict=True)))
    starts = [statistics.median(seconds for seconds, _ in of(name, facts)) for name in checkouts]
    return (
        f"{case}: {ratio.mean:.3f} ± {ratio.uncertainty:.3f} of the other's speed "
        f"({statistics.median(this) * 1e3:.2f} ms for {statistics.median(other) * 1e3:.2f}); "
        f"from load to the first answer {starts[0]:.1f} s for {starts[1]:.1f}; "
        f"{min(share for _, share in facts.values()):.1%} of the FLOPs on the engine"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("other", type=Path, help="the root of a checkout, such as a git worktree")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--processes", type=int, default=3, help="of each version")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    given = parser.parse_args()
    checkouts = {"this": Path(__file__).resolve().parents[1], "other": given.other.resolve()}
    print(describe())
    for case in given.cases:
        with tempfile.TemporaryDirectory() as folder:
            print(
                _compare(case, checkouts, Path(folder), given.processes, given.rounds), flush=True
            )


if __name__ == "__main__":
    main()
