"""The scripts of `benchmarks.waiting`. They run under the export's older transformers too."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from benchmarks.generation import MODELS, Clock

_TOKENS = 24
_TEXT = " ".join(topics["compound"].split())
_GREEDY = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}


@dataclass
class Pass:
    """One run through a script: its results, and the seconds to each first and each later token.

    A call of a model that does not generate counts as a first token.
    """

    results: list[np.ndarray] = field(default_factory=list)
    firsts: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(self.firsts) + sum(self.steps)

    def generate(self, model: Any, **arguments: Any) -> Any:
        start, clock = time.perf_counter(), Clock()
        made = model.generate(**arguments, **_GREEDY, streamer=clock, return_dict_in_generate=True)
        first, *steps = (b - a for a, b in pairwise([start, *clock.times[1:]]))
        self.results.append(made["sequences"].numpy())
        self.firsts.append(first)
        self.steps += steps
        return made

    def call(self, model: Any, **arguments: Any) -> None:
        start, result = time.perf_counter(), model(**arguments)[0]
        self.firsts.append(time.perf_counter() - start)
        self.results.append(result.numpy())


Script = Callable[[Any], Pass]


def _chat(_checkpoint: str) -> Script:
    """Two turns. The second goes on from the first one's KV cache, if that is transformers' own."""
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(MODELS["smollm2"])(_TEXT[:1000])["input_ids"]

    def script(model: Any) -> Pass:
        done, said, cache = Pass(), torch.zeros(1, 0, dtype=torch.long), {}
        for words in (ids[:30], ids[30:45]):
            said = torch.cat([said, torch.tensor([words])], 1)
            made = done.generate(
                model, input_ids=said, attention_mask=torch.ones_like(said), **cache
            )
            said = made.sequences
            cache = {k: v for k, v in made.items() if isinstance(v, transformers.Cache)}
        return done

    return script


def _transcribe(checkpoint: str) -> Script:
    import transformers

    from benchmarks.real_inputs import SAMPLING_RATE, speech

    extract = transformers.AutoFeatureExtractor.from_pretrained(checkpoint)
    sounds = [speech(_TEXT[start : start + 200]) for start in (0, 200)]
    clips = [extract(s, sampling_rate=SAMPLING_RATE, return_tensors="pt") for s in sounds]

    def script(model: Any) -> Pass:
        done = Pass()
        for clip in clips:
            done.generate(model, input_features=clip["input_features"], language="en")
        return done

    return script


def _calls(inputs: list[Any]) -> Script:
    def script(model: Any) -> Pass:
        done = Pass()
        for arguments in inputs:
            done.call(model, **arguments)
        return done

    return script


def _encode(checkpoint: str) -> Script:
    import transformers

    tokenize = transformers.AutoTokenizer.from_pretrained(checkpoint)
    batches = [_TEXT[:100]], [_TEXT[:n] for n in (60, 200, 130)]
    return _calls([tokenize(texts, padding=True, return_tensors="pt") for texts in batches])


def _classify(_checkpoint: str) -> Script:
    generator = torch.Generator().manual_seed(0)
    return _calls([{"pixel_values": torch.randn(1, 3, 224, 224, generator=generator)}] * 2)


@dataclass(frozen=True)
class Case:
    """`task` ends the names of its classes. With `layers`, it is a narrow random decoder."""

    checkpoint: str
    task: str
    script: Callable[[str], Script]
    layers: int = 0

    def load(self, checkpoint: str) -> Any:
        import transformers

        kind = "AutoModel" + self.task.removeprefix("ForFeatureExtraction")
        return getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32)

    def write_random(self, folder: Path) -> None:
        import transformers

        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": self.layers}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
        config = transformers.AutoConfig.from_pretrained(self.checkpoint, **sizes, **heads)
        config.rope_theta = config.rope_parameters["rope_theta"]  # For the older transformers.
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.save_pretrained(folder)


CASES = {
    "smollm2": Case(MODELS["smollm2"], "ForCausalLM", _chat),
    "whisper-base": Case("openai/whisper-base", "ForSpeechSeq2Seq", _transcribe),
    "mpnet": Case("sentence-transformers/all-mpnet-base-v2", "ForFeatureExtraction", _encode),
    "resnet-50": Case("microsoft/resnet-50", "ForImageClassification", _classify),
    "decoder-3": Case(MODELS["smollm2"], "ForCausalLM", _chat, layers=3),
    "decoder-30": Case(MODELS["smollm2"], "ForCausalLM", _chat, layers=30),
}
