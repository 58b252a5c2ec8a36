"""`generate()` against eager and optimum-intel's stateful export, each in a process of its own."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from benchmarks import llama_cpp, timing
from benchmarks.machine import describe, read_rate

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "random-1b": "",
}
WAYS = ("eager", "fxsplit", "torch.compile", "export", "fxsplit int8", "export int8")
_LLAMA_CPP = "llama.cpp Q8_0"
_TOKENS, _SCORED = 20, 96
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
_own: dict[str, Any] = {}


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    first_seconds: float
    token_seconds: float


class Clock:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def make_random(folder: str) -> None:
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 18}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    config = transformers.AutoConfig.from_pretrained(MODELS["smollm2"], **sizes, **heads)
    config.rope_theta = config.rope_parameters["rope_theta"]  # As the export's transformers has it.
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)


def _set_up(way: str, name: str, folders: list[str]) -> Any:
    if way.startswith("export"):
        os.environ["NNCF_CI"] = "1"  # Its telemetry is on without this.
        sys.path[:0] = folders
        sys.modules.update(diffusers=None, peft=None, torchao=None, kernels=None)
    import transformers

    transformers.logging.set_verbosity_error()
    is_random = Path(name).is_dir()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["smollm2"] if is_random else name)
    for key in ("specialnames", "compound"):
        _own[key] = tokenizer(" ".join(topics[key].split()), return_tensors="pt")["input_ids"]
    return transformers


def prepare(way: str, name: str, lengths: list[int], folders: list[str]) -> None:
    transformers = _set_up(way, name, folders)
    if way.startswith("export"):
        from optimum.intel import OVModelForCausalLM

        _own["model"] = OVModelForCausalLM.from_pretrained(
            name,
            export=True,
            load_in_8bit="int8" in way,
            torch_dtype=torch.float32,
            ov_config={"INFERENCE_PRECISION_HINT": "f32"} if "int8" in way else _EXACT,
        )
    else:
        load = transformers.AutoModelForCausalLM.from_pretrained
        _own["model"] = model = load(name, dtype=torch.float32)
    if way in ("eager", "export", "export int8"):
        answer(lengths[0])
        return
    import fxsplit_backend as fxsplit

    if way == "torch.compile":
        model.forward = torch.compile(model.forward, backend="fxsplit")
    else:
        fxsplit.accelerate(model, {"precision": "int8"} if "int8" in way else {})
    with fxsplit.warm_up():
        for length in (24, 40, 64):
            answer(length, "compound")
    for length in lengths:
        answer(length)


def store(way: str, path: Path) -> None:
    if way == "export":
        _own["model"].save_pretrained(path)
    else:
        import fxsplit_backend as fxsplit

        fxsplit.save(_own["model"], path)


def start(way: str, name: str, path: Path, folders: list[str]) -> float:
    """Seconds to the first token in a new process, which has imported only the tokenizer."""
    transformers, began = _set_up(way, name, folders), time.perf_counter()
    if way == "export":
        from optimum.intel import OVModelForCausalLM

        model = OVModelForCausalLM.from_pretrained(path, ov_config=_EXACT)
    else:
        import fxsplit_backend as fxsplit

        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        fxsplit.load(model, path, {"on_miss": "raise"})
    ids = _own["specialnames"][:, :24]
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
    return time.perf_counter() - began


def answer(length: int, text: str = "specialnames") -> Answer:
    ids, clock = _own[text][:, :length], Clock()
    settings = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}
    made = _own["model"].generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings
    )
    timing.settle()
    first, *others = (after - before for before, after in pairwise(clock.times))
    return Answer(made[0, length:].tolist(), first, statistics.median(others))


def perplexity() -> float:
    """Of text that did not calibrate, fed one token at a time."""
    ids, losses = _own["specialnames"][:, : 24 + _SCORED], []

    def force(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        true = ids[0, so_far.shape[1]]
        losses.append(-float(logits[0].log_softmax(0)[true]))
        return torch.nn.functional.one_hot(true[None], logits.shape[1]).float()

    settings = {"max_new_tokens": _SCORED, "do_sample": False, "logits_processor": [force]}
    _own["model"].generate(
        input_ids=ids[:, :24], attention_mask=torch.ones(1, 24).long(), **settings
    )
    return float(torch.tensor(losses).mean().exp())


def engine_share(length: int) -> float:
    import fxsplit_backend as fxsplit

    with fxsplit.record() as report:
        answer(length)
    pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
    work = {at: sum(p["flops"] * p["calls"][at] for p in pieces) for at in ("engine", "host")}
    return work["engine"] / sum(work.values())


def weight_bytes() -> int:
    return sum(weight.nbytes for weight in _own["model"].parameters())


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _in_a_new_process(function: Any, *args: Any) -> Any:
    with _new_process() as process:
        return process.submit(function, *args).result()


def compare(name: str, scratch: Path, arguments: argparse.Namespace) -> None:
    checkpoint, lengths = MODELS[name] or str(scratch / name), arguments.lengths
    if not MODELS[name]:
        _in_a_new_process(make_random, checkpoint)
    has_llama_cpp = llama_cpp.PROGRAM and "export int8" in arguments.ways and "gpt2" not in name
    if has_llama_cpp:
        _in_a_new_process(llama_cpp.write, checkpoint, scratch / "gguf")
    # An export takes the most memory while it is made, so it goes first.
    ways = sorted({"eager", *arguments.ways}, key=lambda way: ("export" not in way, way))
    started = [way for way in ("fxsplit", "export") if way in ways and arguments.starts]
    with ExitStack() as stack:
        pools = {way: stack.enter_context(_new_process()) for way in ways}

        def ask(way: str, function: Any, *args: Any) -> Any:
            return pools[way].submit(function, *args).result()

        for way in ways:
            ask(way, prepare, way, checkpoint, lengths, arguments.folders)
        reading = ask("eager", weight_bytes) / read_rate()
        print(f"\n{name}: reading the float32 weights once takes {reading * 1e3:.1f} ms")
        for length in lengths:
            answers: dict[str, list[Answer]] = {way: [] for way in ways}

            def once(way: str, length: int = length, answers: Any = answers) -> float:
                answers[way].append(ask(way, answer, length))
                return answers[way][-1].token_seconds

            turns = {way: partial(once, way) for way in ways}
            if has_llama_cpp:
                file = scratch / "gguf"
                turns[_LLAMA_CPP] = partial(llama_cpp.token_seconds, file, length, _TOKENS)
            for way, found in timing.interleave(turns, arguments.rounds).items():
                line = f"  after {length}, {way}: {found.mean * 1e3:.1f} ms a token"
                print(line, f"± {found.uncertainty:.0%}", _remarks(way, answers), flush=True)
        for way in ways:
            is_ours = way.startswith(("fxsplit", "torch"))
            share = f", {ask(way, engine_share, lengths[0]):.0%} on the engine" if is_ours else ""
            print(f"  {way}: perplexity {ask(way, perplexity):.2f}{share}", flush=True)
        for way in started:
            ask(way, store, way, scratch / way)
    starts = {
        way: partial(_in_a_new_process, start, way, checkpoint, scratch / way, arguments.folders)
        for way in started
    }
    for way, found in timing.interleave(starts, arguments.starts).items():
        print(f"  {way}: first token in a new process after {found.median:.1f} s", flush=True)


def _remarks(way: str, answers: dict[str, list[Answer]]) -> str:
    if way not in answers:
        return "(tokens not checked)"
    first = statistics.median(each.first_seconds for each in answers[way])
    same = all(each.tokens == answers["eager"][0].tokens for each in answers[way])
    return f"(first {first * 1e3:.0f} ms; " + ("eager's tokens)" if same else "other tokens)")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("folders", nargs="*", help="where optimum-intel and NNCF are")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["smollm2", "gpt2"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[24, 1000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--starts", type=int, default=3, help="new processes for each saved model")
    arguments = parser.parse_args()
    print(describe())
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch), arguments)


if __name__ == "__main__":
    main()
