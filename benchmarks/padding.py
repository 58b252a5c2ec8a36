"""Real sentences in their own order, in padded batches, against both exports.

The limit is the faster export on a dense batch of as many tokens.
"""

import argparse
import copy
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fxsplit_backend as fxsplit
from benchmarks import contenders, integers, machine, models, real_inputs, timing
from benchmarks.contenders import Job, Runner
from benchmarks.models import Inputs
from fxsplit_backend.verify.measures import precision_error

_CLASSIFIER, _POOLED, _IMAGES = "ForSequenceClassification", "", "ForImageClassification"
MODELS = {
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", _CLASSIFIER),
    "distilbert-sst-2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", _CLASSIFIER),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", _POOLED),
    "roberta-base": ("FacebookAI/roberta-base", _CLASSIFIER),
    "vit-base": ("google/vit-base-patch16-224", _IMAGES),
    "e5-small": ("intfloat/e5-small-v2", _POOLED),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", _POOLED),
}
_RUN = 32


class MeanPooled(models.Text):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        weights = attention_mask.unsqueeze(-1).float()
        return (super().forward(input_ids, attention_mask) * weights).sum(1) / weights.sum(1)


def _load(name: str) -> nn.Module:
    checkpoint, task = MODELS[name]
    torch.manual_seed(0)  # roberta-base has no head of its own.
    model = getattr(transformers, f"AutoModel{task}").from_pretrained(checkpoint)
    kinds = {_CLASSIFIER: models.Text, _POOLED: MeanPooled, _IMAGES: models.Signal}
    return kinds[task](model).eval()


def _batches(name: str, size: int, runs: int) -> list[Inputs]:
    checkpoint, task = MODELS[name]
    if task == _IMAGES:
        return [(torch.cat([image for (image,) in real_inputs.photographs()[1][:size]]),)]
    tokenize = transformers.AutoTokenizer.from_pretrained(checkpoint)
    texts = real_inputs.sentences(runs, _RUN)
    settings = {"padding": True, "truncation": True, "return_tensors": "pt"}
    made = (tokenize(texts[at : at + size], **settings) for at in range(0, len(texts), size))
    return [(batch["input_ids"], batch["attention_mask"]) for batch in made]


def _dense(ids: Tensor, mask: Tensor) -> Inputs:
    """The same real tokens, in as many texts of one length."""
    real = ids[mask == 1]
    ids = real[: len(real) // len(ids) * len(ids)].view(len(ids), -1)
    return ids, torch.ones_like(ids)


def _fxsplit(job: Job, **options: Any) -> Runner:
    model = fxsplit.accelerate(copy.deepcopy(job.model), {**options, "progress": False})
    with fxsplit.warm_up():
        for inputs in job.inputs:
            model(*inputs)
    return Runner(model)


def _errors(runner: Runner, batches: Sequence[Inputs], wanted: Sequence[Tensor]) -> list[float]:
    return [precision_error(runner.call(*x), want) for x, want in zip(batches, wanted, strict=True)]


def _pass(runner: Runner, batches: Sequence[Inputs]) -> float:
    seconds = timing.seconds_of(lambda: [runner.call(*inputs).shape for inputs in batches])
    if timing.is_building():
        timing.settle()
        return _pass(runner, batches)
    timing.settle()
    return seconds


def _in_integers(
    job: Job, target: str, batches: Sequence[Inputs]
) -> tuple[Runner, dict[str, Runner]]:
    """NNCF's export, and fxsplit with the error that it has on these batches as the tolerance."""
    export = integers.PEERS["NNCF quantize"](job)
    errors = _errors(export, batches, [job.model(*inputs) for inputs in batches])
    tolerance = integers.Entry(export, 0, errors, "", None).kept_tolerance
    print(f"  NNCF's error: {statistics.median(errors):.3f} as a median; it keeps {tolerance:.3f}")
    ours = _fxsplit(job, targets=[target], precision="int8", tolerance=tolerance)
    return ours, {"nncf": export}


def _timed(
    runners: Mapping[str, Runner], batches: Sequence[Inputs], dense: Sequence[Inputs], rounds: int
) -> dict[str, timing.Timing]:
    passes: dict[str, Callable[[], float]] = {}
    for label, runner in runners.items():
        passes[label] = partial(_pass, runner, batches)
        if dense and label != "fxsplit":
            passes[f"dense {label}"] = partial(_pass, runner, dense)
    return timing.interleave(passes, rounds)


@torch.no_grad()
def compare(name: str, given: argparse.Namespace, ratios: dict[str, list[float]]) -> None:
    model, is_text = _load(name), MODELS[name][1] != _IMAGES
    work = {size: _batches(name, size, given.runs) for size in given.batches}
    # These come from other places in the manual than the timed ones.
    typical = [*_batches(name, 8, 2 * given.runs), *_batches(name, 1, 1)[:2]]
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(
            model, typical if given.int8 else typical[:1] + typical[-1:], is_text, Path(scratch)
        )
        if not is_text:
            job = Job(model, job.inputs, False, job.scratch, any_batch=True)
        if given.int8:
            ours, exports = _in_integers(job, given.target, _batches(name, 8, given.runs))
        else:
            ours = _fxsplit(job, targets=[given.target])
            exports = {label: contenders.CONTENDERS[label](job) for label in given.exports}
    for size, batches in work.items():
        runners, wanted = {"fxsplit": ours, **exports}, [model(*inputs) for inputs in batches]
        errors = {label: max(_errors(runner, batches, wanted)) for label, runner in runners.items()}
        if not given.int8 and max(errors.values()) > 1e-3:
            raise SystemExit(f"{name}: a result differs from eager's: {errors}")
        timing.make_steady([partial(ours.call, *inputs) for inputs in batches], most_seconds=3)
        share = contenders.fxsplit_work(ours.call, Job(model, batches[:2], is_text, job.scratch))
        masks = [mask for _, mask in batches] if is_text else [torch.ones(1)]
        padding = 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
        dense = [_dense(*inputs) for inputs in batches] if padding else []
        timings = _timed(runners, batches, dense, given.rounds)
        own, best = timings["fxsplit"], min(exports, key=lambda label: timings[label].mean)
        kind = "padded" if padding else "unpadded"
        ratios[f"{kind}, over the faster export"].append(ratio := timings[best].mean / own.mean)
        line = f"{name}, batches of {size}, {padding:.0%} padding: {own.mean:.3f} s"
        line += f" ± {own.uncertainty:.0%}, {ratio:.2f} times the speed of {best}"
        if dense:
            limit = min(timings[f"dense {label}"].mean for label in exports) / own.mean
            ratios["padded, over the limit"].append(limit)
            line += f", {limit:.2f} of the limit"
        line += f"; worst errors {errors['fxsplit']:.2g} and {errors[best]:.2g}"
        print(f"{line}; {share.engine_share:.0%} on the engine", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.padding", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--runs", type=int, default=3, help=f"of {_RUN} sentences each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--target", choices=["openvino", "onnxruntime"], default="openvino")
    parser.add_argument(
        "--exports", nargs="+", choices=contenders.EXPORTS, default=contenders.EXPORTS
    )
    parser.add_argument("--int8", action="store_true", help="against NNCF's export, at its error")
    given, ratios = parser.parse_args(), defaultdict[str, list[float]](list)
    transformers.logging.set_verbosity_error()
    print(machine.describe())
    for name in given.models:
        compare(name, given, ratios)
    for what, found in ratios.items():
        print(f"{what}: {statistics.geometric_mean(found):.2f} as a geometric mean")


if __name__ == "__main__":
    main()
