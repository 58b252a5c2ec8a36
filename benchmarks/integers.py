"""Compare int8 and int4 with NNCF's recipes and ONNX Runtime's, on real text and photographs."""

import argparse
import copy
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.nn import functional

import fxsplit_backend as fxsplit
from benchmarks import contenders, machine, models, real_inputs, timing
from benchmarks.contenders import Job, Runner
from benchmarks.models import Inputs
from fxsplit_backend.verify.measures import precision_error

#: By name: the checkpoint, its class in transformers, and the tokens of a call, or None for images.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 32),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModel", 128),
    "dinov2-small": ("facebook/dinov2-small", "AutoModel", None),
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", None),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM", 64),
    "roberta-base": ("FacebookAI/roberta-base", "AutoModel", 128),
    "e5-small": ("intfloat/e5-small-v2", "AutoModel", 64),
    "resnet-18": ("microsoft/resnet-18", "AutoModelForImageClassification", None),
    "vit-base": ("google/vit-base-patch16-224", "AutoModelForImageClassification", None),
}
_FLOAT32 = "fxsplit, float32"


@dataclass(frozen=True)
class Entry:
    """`seconds` is the time from the PyTorch model to a quantized one that has answered.

    `pieces` are from fxsplit's report of the calls that gave the `errors`.
    """

    runner: Runner
    seconds: float
    errors: list[float]
    quality: str
    tolerance: float | None
    pieces: list[dict[str, Any]]

    @property
    def usual_error(self) -> float:
        """What 19 calls of 20 keep to."""
        return sorted(self.errors)[len(self.errors) * 19 // 20 - 1]

    @property
    def kept_tolerance(self) -> float:
        """The least that 19 calls of 20 keep to, and that none passes by over a quarter."""
        return max(self.usual_error, max(self.errors) / 1.25)


def _nncf(job: Job, *, calibrated: bool) -> Runner:
    os.environ["NNCF_CI"] = "1"  # Its telemetry is on without this.
    import nncf

    nncf.set_log_level(logging.ERROR)
    model = contenders.converted(job)
    if not calibrated:
        smaller = nncf.compress_weights(model)
        return contenders.load_openvino(job, smaller, DYNAMIC_QUANTIZATION_GROUP_SIZE=32)
    samples = nncf.Dataset([[tensor.numpy() for tensor in inputs] for inputs in job.inputs])
    attends = any("ScaledDot" in op.get_type_name() for op in model.get_ops())
    kind = nncf.ModelType.TRANSFORMER if attends else None
    quantized = nncf.quantize(model, samples, model_type=kind, subset_size=len(job.inputs))
    return contenders.load_openvino(job, quantized)


def _onnxruntime(job: Job) -> Runner:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(contenders.save_onnx(job))
    del model.graph.value_info[:]  # The quantizer transposes weights, and trips over their shapes.
    quantize_dynamic(model, path := job.scratch / "int8.onnx", op_types_to_quantize=["MatMul"])
    return contenders.load_onnx(job, path)


PEERS: dict[str, Callable[[Job], Runner]] = {
    "NNCF compress_weights": partial(_nncf, calibrated=False),
    "NNCF quantize": partial(_nncf, calibrated=True),
    "ORT quantize_dynamic": _onnxruntime,
}


def _fxsplit(job: Job, **options: Any) -> Runner:
    model = fxsplit.accelerate(copy.deepcopy(job.model), options)
    with fxsplit.warm_up():
        for inputs in job.inputs:
            model(*inputs)
    return Runner(model, partial(contenders.fxsplit_work, model, job))


def _quality(kind: str, tests: Sequence[Inputs], got: list[Tensor], want: list[Tensor]) -> str:
    ours, theirs = torch.cat(got), torch.cat(want)
    if kind == "AutoModel":
        return f"cosine {functional.cosine_similarity(ours.mean(1), theirs.mean(1)).mean():.4f}"
    if kind != "AutoModelForCausalLM":
        return f"top class {(ours.argmax(-1) == theirs.argmax(-1)).float().mean():.0%}"
    following = torch.cat([inputs[0] for inputs in tests])[:, 1:].flatten()
    return f"perplexity {functional.cross_entropy(ours[:, :-1].flatten(0, 1), following).exp():.2f}"


@torch.no_grad()
def compare(name: str, arguments: argparse.Namespace, console: Console) -> dict[str, float]:
    """For each peer, fxsplit's share of its speed, with its error as the tolerance."""
    checkpoint, kind, length = MODELS[name]
    model: nn.Module = getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32)
    if length is None:
        model, (calibration, tests) = models.Signal(model), real_inputs.photographs()
    else:
        model = models.Text(model, **({"use_cache": False} if "LM" in kind else {}))
        calibration, tests = real_inputs.passages(checkpoint, length)
    want = [model.eval()(*inputs) for inputs in tests]
    entries: dict[str, Entry] = {}

    def enter(label: str, make: Callable[..., Runner], **options: Any) -> None:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            runner = make(Job(model, calibration, False, Path(scratch)), **options)
        seconds = time.perf_counter() - start
        with fxsplit.record() as report:
            got = [runner.call(*inputs).clone() for inputs in tests]
        pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
        error = partial(precision_error, as_text=options.get("precision") == "int4")
        errors, quality = list(map(error, got, want)), _quality(kind, tests, got, want)
        entries[label] = Entry(runner, seconds, errors, quality, options.get("tolerance"), pieces)

    ours = partial(_fxsplit, targets=[arguments.target], cache_dir=arguments.cache_dir)
    enter(_FLOAT32, ours)
    for peer in PEERS if arguments.peers else ():
        try:
            enter(peer, PEERS[peer])
        except Exception as error:
            console.print(f"{name}: {peer} failed: {str(error).strip()[-200:]}", markup=False)
        else:
            tolerance = entries[peer].kept_tolerance
            enter(f"int8, as {peer}", ours, precision="int8", tolerance=tolerance)
    for tolerance in arguments.tolerances:
        enter(f"int8, {tolerance}", ours, precision="int8", tolerance=tolerance)
    if "LM" in kind:
        enter("int4, 0.3", ours, precision="int4", tolerance=0.3)

    calls = {label: partial(entry.runner.call, *tests[0]) for label, entry in entries.items()}
    bursts = {label: partial(timing.burst, call) for label, call in calls.items()}
    seconds = {label: t.mean for label, t in timing.interleave(bursts, arguments.rounds).items()}
    console.print(_table(name, entries, seconds, sum(p.nbytes for p in model.parameters())))
    return {p: seconds[p] / seconds[f"int8, as {p}"] for p in PEERS if p in entries}


def _table(name: str, entries: dict[str, Entry], seconds: dict[str, float], size: int) -> Table:
    columns = "ms", "speed", "median error", "19 of 20", "worst", "within", "quality", "build, s"
    table = Table(name, *columns, "on the engine", "in float", "weights, MB", box=None)
    for label, entry in entries.items():
        errors = statistics.median(entry.errors), entry.usual_error, max(entry.errors)
        within = entry.tolerance and sum(error <= entry.tolerance for error in entry.errors)
        work = entry.runner.measure_work()
        notes = [piece["notes"].get("precision", {}) for piece in entry.pieces]
        saved = sum(note.get("bytes_saved", 0) for note in notes)
        on_host = max((piece["calls"]["host"] for piece in entry.pieces), default=0)
        table.add_row(
            label,
            f"{seconds[label] * 1e3:.2f}",
            f"{seconds[_FLOAT32] / seconds[label]:.2f}",
            *(f"{error:.3f}" for error in errors),
            "" if within is None else f"{within} of {len(entry.errors)}",
            entry.quality,
            f"{entry.seconds:.0f}",
            "" if work is None else f"{work.engine_share:.0%}",
            f"{on_host} calls" if saved else "",
            f"{(size - saved) / 1e6:.0f}" if saved else "",
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.integers", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:6])
    parser.add_argument("--tolerances", nargs="*", type=float, default=[0.05, 0.1])
    parser.add_argument("--target", choices=["openvino", "onnxruntime"], default="openvino")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--cache-dir", help="a second run then skips the searches")
    parser.add_argument("--rounds", type=int, default=12)
    arguments, console = parser.parse_args(), Console(highlight=False)
    console.print(machine.describe(), end="\n\n")
    shares = [compare(name, arguments, console) for name in arguments.models]
    for peer in PEERS:
        if found := [share[peer] for share in shares if peer in share]:
            listed = ", ".join(f"{share:.2f}" for share in found)
            mean = statistics.geometric_mean(found)
            console.print(f"At its error, {mean:.2f} of the speed of {peer} ({listed}).")


if __name__ == "__main__":
    main()
