"""Finds a target by name, and chooses one when the user has not."""

import ast
import importlib.metadata
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from fxsplit_backend.errors import nearest
from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.options import Options
from fxsplit_backend.target import Target
from fxsplit_backend.targets import CudaGraphs, CuDNN, Eager, Inductor, OnnxRuntime, OpenVINO
from fxsplit_backend.targets.inductor import InductorForFlexAttention, is_flex_attention

ENTRY_POINT_GROUP = "fxsplit.targets"

_BUILT_IN: dict[str, Callable[[], Target]] = {
    "openvino": OpenVINO,
    "onnxruntime": OnnxRuntime,
    "inductor": Inductor,
    "cudagraphs": CudaGraphs,
    "cudnn": CuDNN,
    "eager": Eager,
}


def target_names() -> list[str]:
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP).names
    return [*_BUILT_IN, *sorted(installed - _BUILT_IN.keys())]


def target_named(name: str) -> Target:
    """Raises ValueError for an unknown name, and ImportError if the engine is not installed."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
        target: Target = entry.load()()
        return target
    known = target_names()
    hint = nearest(name.lower(), known) or f" The targets are: {', '.join(known)}."
    raise ValueError(f"there is no target {name!r}.{hint}")


def targets_for(graph: GraphModule, kind: str, options: Options) -> tuple[Target, ...]:
    """The user's; else OpenVINO for inference on the CPU, if it is installed; else Inductor."""
    devices = {tensor.device.type for node in graph.graph.nodes for tensor in tensors_of(node)}
    if options.targets != "auto":
        return options.targets
    if options.mode == "reduce-overhead" and "cuda" in devices:
        return CudaGraphs(max_shapes=128), Inductor()
    if kind == "inference" and devices <= {"cpu", "meta"} and importlib.util.find_spec("openvino"):
        has_flex = any(map(is_flex_attention, graph.graph.nodes))
        return (OpenVINO(), InductorForFlexAttention()) if has_flex else (OpenVINO(),)
    return (Inductor(),)


def constructor_of(target: Target) -> dict[str, Any] | None:
    """How to build the target again, if it can be imported and keeps its arguments as literals."""
    kind = type(target)
    if kind.__module__ == "__main__" or not kind.__qualname__.isidentifier():
        return None
    settings = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        value = getattr(target, name, getattr(target, f"_{name}", parameter.empty))
        try:
            settings[name] = ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            return None
    return {"module": kind.__module__, "name": kind.__qualname__, "settings": settings}
