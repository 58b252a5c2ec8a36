"""The cases of `benchmarks.waits`: a model, its warm-up, and the requests that are timed."""

import abc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks import models, real_inputs, timing

LOAD, MEMORY = "load", "peak memory"
ENCODERS = {size: f"sentence-transformers/all-MiniLM-{size}-v2" for size in ("L12", "L6")}

_WORST, _USUAL = "worst request", "median request"
_SHORT_TEXTS = (
    "Good morning.",
    "The ferry leaves at noon, and takes about two hours.",
    "Where can I change my address?",
    "Bring a coat, since the wind on the upper deck is cold even in the middle of summer.",
    "Nobody had watered the tomatoes.",
    "He repairs old clocks in a shop by the river.",
    "Is there any soup left?",
    "The bridge was closed for repairs, so the bus took the long road through the hills.",
)


@dataclass
class Run:
    """What one process measured. An eager one is given the number of `requests` that fxsplit had.

    `warnings` grows while it serves. `calls` counts those on engines and the host, and the pieces.
    It `is_cut_short` if it has served beside the builder for `most_seconds`.
    """

    requests: int = 0
    most_seconds: float = math.inf
    is_cut_short: bool = False
    figures: dict[str, float] = field(default_factory=dict)
    outputs: list[np.ndarray] = field(default_factory=list)
    warnings: list[Any] = field(default_factory=list)
    calls: tuple[int, int, int] = 0, 0, 0

    def time(self, request: Callable[[], Any]) -> float:
        """Makes the request, keeps its output and returns its seconds."""
        output, seconds = _timed(request)
        self.outputs.append(output)
        self.requests = len(self.outputs)
        return seconds


def _timed(request: Callable[[], Any]) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    output = request()
    seconds = time.perf_counter() - start
    return np.array(output.numpy() if torch.is_tensor(output) else output), seconds


class Ratio(NamedTuple):
    """One of fxsplit's figures over another, or else over the same figure of eager's."""

    figure: str
    over: str | None = None


class Case(abc.ABC):
    """One that is not saved goes through plain `torch.compile`."""

    checkpoint: str
    ratios: tuple[Ratio, ...]
    options: Mapping[str, Any] = MappingProxyType({})
    is_saved, on_miss, tolerance, rounds = True, "raise", 1e-3, 3

    @abc.abstractmethod
    def model(self) -> Any:
        """Also prepares the inputs, so that no time includes that."""

    def warm_up(self, model: Any) -> None:
        """For a sentence-transformers model: a padded batch, one text, and equally long ones."""
        for batch in (list(_SHORT_TEXTS), [_SHORT_TEXTS[1]], [_SHORT_TEXTS[2]] * 3):
            model.encode(batch)

    @abc.abstractmethod
    def serve(self, model: Any, run: Run) -> Run: ...


class Encoder(Case):
    """Two passes over seven batches of 32 paragraphs, which are longer than the warm-up's texts."""

    ratios = Ratio("first pass", "second pass"), Ratio("first pass"), Ratio("second pass")

    def __init__(self, size: str = "L12") -> None:
        self.checkpoint = ENCODERS[size]

    def model(self) -> Any:
        model = SentenceTransformer(self.checkpoint, device="cpu")
        model.max_seq_length = 256
        texts = [text for text in real_inputs.paragraphs() if len(text) < 1000]
        lengths = map(len, model.tokenizer(texts, verbose=False)["input_ids"])
        fitting = [text for text, n in zip(texts, lengths, strict=True) if 9 <= n <= 200]
        self._texts = fitting[: 7 * 32]
        return model

    def serve(self, model: Any, run: Run) -> Run:
        for name in ("first pass", "second pass"):
            timing.wait_for_builder()
            run.figures[name] = run.time(partial(model.encode, self._texts, batch_size=32))
        return run


class SaferMix(Case):
    """Four threads serve queries until a check has failed and the safer mix has been built."""

    checkpoint = "intfloat/e5-small-v2"
    ratios = Ratio(_WORST), Ratio(_USUAL), Ratio(MEMORY)
    options = MappingProxyType({"precision": "int8"})
    on_miss, tolerance, rounds = "eager", 0.3, 2

    def model(self) -> Any:
        self._queries = [f"query: {t}" for t in real_inputs.paragraphs() if 20 < len(t) < 400]
        return SentenceTransformer(self.checkpoint, device="cpu")

    def serve(self, model: Any, run: Run) -> Run:
        def has_failed_a_check() -> bool:
            return any("safer mix" in str(warning.message) for warning in run.warnings)

        def request(number: int) -> Any:
            return model.encode(self._queries[number % len(self._queries)])

        model.encode(_SHORT_TEXTS[1])  # A loaded model's first call is another case's subject.
        return _serve_through(has_failed_a_check, request, run, threads=4, afterwards=100)


class StepBatch(Case):
    """A decoder that was warmed up on one prompt gets batches of four, for 16 tokens each."""

    checkpoint = "distilbert/distilgpt2"
    ratios = Ratio(_WORST), Ratio(_USUAL)

    def model(self) -> Any:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.checkpoint, padding_side="left", pad_token="<|endoftext|>"
        )
        return transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint)

    def _generate(self, model: Any, start: int, count: int) -> torch.Tensor:
        prompts = [_SHORT_TEXTS[(start + i) % len(_SHORT_TEXTS)] for i in range(count)]
        return model.generate(
            **self._tokenizer(prompts, padding=True, return_tensors="pt"),
            min_new_tokens=16,
            max_new_tokens=16,
            do_sample=False,
            pad_token_id=self._tokenizer.pad_token_id,
        )

    def warm_up(self, model: Any) -> None:
        self._generate(model, 1, 1)

    def serve(self, model: Any, run: Run) -> Run:
        self._generate(model, 1, 1)  # As in `SaferMix`.
        request = partial(self._generate, model, count=4)
        return _serve_through(lambda: True, request, run, threads=1, afterwards=8)


def _serve_through(
    has_begun: Callable[[], bool],
    request: Callable[[int], Any],
    run: Run,
    *,
    threads: int,
    afterwards: int,
) -> Run:
    """Serves until a build has begun and ended, and then `afterwards` more requests."""
    numbers, done = itertools.count(), dict[int, tuple[np.ndarray, float]]()
    deadline, end = time.perf_counter() + run.most_seconds, run.requests or afterwards

    def work() -> None:
        nonlocal end
        while (number := next(numbers)) < end:
            done[number] = _timed(partial(request, number))
            if not run.requests and (not has_begun() or timing.is_building()):
                if time.perf_counter() < deadline:
                    end = max(end, number + 1 + afterwards)
                else:
                    run.is_cut_short = True

    with ThreadPoolExecutor(threads) as pool:
        for future in [pool.submit(work) for _ in range(threads)]:
            future.result()
    if not run.requests and not has_begun():
        raise TimeoutError(f"no build began in {run.most_seconds} s, so there is nothing to time")
    served = [done[n] for n in itertools.takewhile(done.__contains__, itertools.count())]
    run.requests, run.outputs = len(served), [output for output, _ in served]
    times = [seconds for _, seconds in done.values()]
    run.figures |= {_WORST: max(times), _USUAL: statistics.median(times)}
    return run


class Whisper(Case):
    """From the sound to the tokens, of about ten seconds of speech. It was warmed up on another."""

    checkpoint = "openai/whisper-tiny"
    ratios = Ratio("first transcription"), Ratio("first batch of two"), Ratio("later transcription")

    def model(self) -> Any:
        texts = (_SHORT_TEXTS[1:2], _SHORT_TEXTS[3:6], _SHORT_TEXTS[5:])
        self._sounds = [real_inputs.speech(" ".join(each)) for each in texts]
        self._extractor = transformers.AutoFeatureExtractor.from_pretrained(self.checkpoint)
        return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(self.checkpoint)

    def _transcribe(self, model: Any, sounds: list[np.ndarray]) -> torch.Tensor:
        features = self._extractor(
            sounds,
            sampling_rate=real_inputs.SAMPLING_RATE,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return model.generate(**features, language="en", task="transcribe")

    def warm_up(self, model: Any) -> None:
        self._transcribe(model, self._sounds[:1])

    def serve(self, model: Any, run: Run) -> Run:
        one, two = (partial(self._transcribe, model, self._sounds[1:end]) for end in (2, 3))
        run.figures |= {"first transcription": run.time(one), "first batch of two": run.time(two)}
        timing.wait_for_builder()
        run.figures["later transcription"] = statistics.median(run.time(one) for _ in range(3))
        return run


class Cuts(Case):
    """Every GELU is on the host, and each call has other token ids."""

    checkpoint = "distilbert/distilbert-base-uncased"
    ratios = Ratio("mean of calls 2 to 20", "steady time"), Ratio("steady time")
    options = MappingProxyType({"exclude_ops": ["aten.gelu"]})
    is_saved = False

    def model(self) -> Any:
        self._ids = torch.randint(1000, 20_000, (150, 1, 128), generator=torch.manual_seed(0))
        return models.CASES["distilbert"].load().eval()

    def serve(self, model: Any, run: Run) -> Run:
        mask = torch.ones_like(self._ids[0])
        times = [run.time(partial(model, ids, mask)) for ids in self._ids[:120]]
        timing.wait_for_builder()
        steady = [run.time(partial(model, ids, mask)) for ids in self._ids[120:]]
        run.figures["mean of calls 2 to 20"] = statistics.mean(times[1:20])
        run.figures["steady time"] = statistics.median(steady)
        return run


CASES: dict[str, Case] = {
    "encoder": Encoder(),
    "safer-mix": SaferMix(),
    "step-batch": StepBatch(),
    "whisper": Whisper(),
    "cuts": Cuts(),
}
