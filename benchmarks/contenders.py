"""The ways to run a model, in float32 unless the name says bf16.

Each imports its engine itself, so the import counts towards its first call, as fxsplit's does. Each
runs in a process of its own, and may change global settings.
"""

import copy
import importlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.models import Inputs

# The default is bf16 where the CPU has it.
_OPENVINO_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}


@dataclass(frozen=True)
class Job:
    model: nn.Module
    inputs: Sequence[Inputs]
    dynamic: bool
    scratch: Path
    any_batch: bool = False
    """Whether the first axis changes, if not `dynamic`."""

    @property
    def changing_axes(self) -> int:
        return 2 if self.dynamic else int(self.any_batch)


@dataclass(frozen=True)
class Work:
    """Where the work of one pass over the inputs ran."""

    engine_share: float
    acc_pieces: int
    """The most that one call used."""
    split: tuple[str, ...] = ()
    """`acc` or `host` for each piece of the call with the most pieces, where that is known."""
    host_reasons: dict[str, int] = field(default_factory=dict)
    flops: float | None = None
    """Of a call, as a mean over the inputs."""


@dataclass(frozen=True)
class Runner:
    call: Callable[..., Tensor]
    """A result need only last until the next call."""
    measure_work: Callable[[], Work | None] = lambda: None


def _eager(job: Job) -> Runner:
    return Runner(job.model)


def _fxsplit(job: Job, **settings: Any) -> Runner:
    compiled = torch.compile(job.model, backend="fxsplit", **settings)
    return Runner(compiled, partial(fxsplit_work, compiled, job))


def save_fxsplit(job: Job) -> Path:
    import fxsplit_backend as fxsplit

    model = fxsplit.accelerate(copy.deepcopy(job.model), {"on_miss": "raise", "cache_dir": None})
    with fxsplit.warm_up():
        for inputs in job.inputs if job.dynamic else [*job.inputs] * 2:
            model(*inputs)
    fxsplit.save(model, path := job.scratch / "model.fxsplit")
    return path


def load_fxsplit(job: Job, path: Path) -> Runner:
    import fxsplit_backend as fxsplit

    return Runner(fxsplit.load(job.model, path), partial(fxsplit_work, job.model, job))


def fxsplit_work(compiled: Callable[..., Tensor], job: Job) -> Work:
    import fxsplit_backend

    on_engine = on_host = 0
    splits = []
    reasons: Counter[str] = Counter()
    for inputs in job.inputs:
        with fxsplit_backend.record() as report:
            compiled(*inputs)
        pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
        splits.append(tuple("acc" if piece["target"] else "host" for piece in pieces))
        for piece in pieces:
            on_engine += piece["flops"] * piece["calls"]["engine"]
            on_host += piece["flops"] * piece["calls"]["host"]
            if piece["target"]:
                reasons.update(piece["calls"]["host_reasons"])
    if unrecorded := splits.count(()):
        reasons["Dynamo ran the call in eager"] = unrecorded
    return Work(
        engine_share=on_engine / max(on_engine + on_host, 1) * (1 - unrecorded / len(splits)),
        acc_pieces=max(split.count("acc") for split in splits),
        split=max(splits, key=len),
        host_reasons=dict(reasons),
        flops=(on_engine + on_host) / len(splits),
    )


def _inductor(job: Job, *, freezing: bool) -> Runner:
    from torch._inductor import config

    # Dynamo reads this too, before the `options` of `torch.compile` take effect.
    config.freezing = freezing
    return Runner(torch.compile(job.model, backend="inductor"))


def _openvino_backend(job: Job) -> Runner:
    options: dict[str, Any] = {"config": dict(_OPENVINO_FLOAT32)}
    compiled = torch.compile(job.model, backend="openvino", options=options)
    return Runner(compiled, partial(_openvino_backend_work, compiled, job))


def _openvino_backend_work(compiled: Callable[..., Tensor], job: Job) -> Work:
    """This backend falls back to PyTorch without a word, so watch which engine calls return."""
    module = importlib.import_module("openvino.frontend.pytorch.torchdynamo.execute")
    execute = module.openvino_execute
    returned: list[tuple[nn.Module, tuple[Any, ...]]] = []

    def watched(piece: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = execute(piece, *args, **kwargs)
        returned.append((piece, args))
        return result

    on_engine = total = acc_pieces = 0
    for inputs in job.inputs:
        returned.clear()
        with mock.patch.object(module, "openvino_execute", watched):
            compiled(*inputs)
        on_engine += sum(_flops(piece, args) for piece, args in returned)
        total += _flops(job.model, inputs)
        acc_pieces = max(acc_pieces, len(returned))
    return Work(on_engine / total, acc_pieces)


def _flops(module: nn.Module, args: Sequence[Any]) -> int:
    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(query, key, value)

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        module(*args)
    return counter.get_total_flops()


def converted(job: Job) -> Any:
    import openvino

    example = job.inputs[0]
    count = job.changing_axes
    shapes = [openvino.PartialShape([*[-1] * count, *tensor.shape[count:]]) for tensor in example]
    return openvino.convert_model(job.model, example_input=example, input=shapes)


def save_openvino(job: Job) -> Path:
    import openvino

    openvino.save_model(converted(job), path := job.scratch / "model.xml", compress_to_fp16=False)
    return path


def load_openvino(job: Job, model: Any, precision: str = "f32", **more: Any) -> Runner:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(model, "CPU", settings | more).create_infer_request()

    def call(*inputs: Tensor) -> Tensor:
        arrays = [tensor.numpy() for tensor in inputs]
        return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return Runner(call)


def save_onnx(job: Job) -> Path:
    example = job.inputs[0]
    names = dict(enumerate(("batch", "length")[: job.changing_axes]))
    axes = (names,) * len(example) if names else None
    path = job.scratch / "model.onnx"
    torch.onnx.export(job.model, example, path, dynamic_shapes=axes, dynamo=True, verbose=False)
    return path


def load_onnx(job: Job, path: Path) -> Runner:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # Its default counts the machine's cores, even where the process may use only some.
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]

    def call(*inputs: Tensor) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return Runner(call)


CONTENDERS: dict[str, Callable[[Job], Runner]] = {
    "eager": _eager,
    "fxsplit": _fxsplit,
    "inductor": partial(_inductor, freezing=False),
    "inductor-freezing": partial(_inductor, freezing=True),
    "openvino-backend": _openvino_backend,
    "openvino-export": lambda job: load_openvino(job, converted(job)),
    "onnxruntime-export": lambda job: load_onnx(job, save_onnx(job)),
}
DEFAULT_CONTENDERS = tuple(CONTENDERS)
CONTENDERS |= {
    "fxsplit-autotune": partial(_fxsplit, mode="max-autotune"),
    "fxsplit-onnxruntime": partial(_fxsplit, options={"targets": ["onnxruntime"]}),
    "fxsplit-bf16": partial(_fxsplit, options={"precision": "bf16", "tolerance": 0.2}),
    "openvino-export-bf16": lambda job: load_openvino(job, converted(job), "bf16"),
    "fxsplit-loaded": lambda job: load_fxsplit(job, save_fxsplit(job)),
}
#: For each variant of fxsplit, the exports of which it is compared with the faster.
RIVALS = {
    "fxsplit-loaded": ("openvino-export", "onnxruntime-export"),
    "fxsplit-autotune": ("openvino-export", "onnxruntime-export"),
    "fxsplit-onnxruntime": ("onnxruntime-export",),
    "fxsplit-bf16": ("openvino-export-bf16",),
}
EXPORTS = ("openvino-export", "onnxruntime-export")
