"""Warns, once each, of what a traced model or its options show to be a likely mistake."""

import re
import weakref
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from fxsplit_backend._torch.calls import current_model
from fxsplit_backend.errors import warn
from fxsplit_backend.graph.modules import module_matches, warn_of_unmatched
from fxsplit_backend.graph.origin import modules_of
from fxsplit_backend.graph.values import (
    all_nodes,
)
from fxsplit_backend.options import Options

_EAGER_QUANTIZED = re.compile(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference)")

#: For each `exclude_modules`, the entries that need no warning: they matched, or have had one.
_settled: dict[tuple[str | type, ...], set[str | type]] = {}
_warned_of: weakref.WeakKeyDictionary[Module, set[object]] = weakref.WeakKeyDictionary()


def check_exclusions(
    graph: GraphModule, root: Module | None, options: Options, *, last: bool
) -> None:
    """A compiled module shows all its paths at once; a function, only graph by graph."""
    patterns = options.exclude_modules
    if not patterns:
        return
    known = {module for node in all_nodes(graph) for module in modules_of(node)}
    if root is not None:
        known.update((path, type(module)) for path, module in root.named_modules())
        settled: set[Any] = _warned_of.setdefault(root, set())
    else:
        settled = _settled.pop(patterns, set()) if last else _settled.setdefault(patterns, set())
    settled.update(p for p in patterns if any(module_matches(p, *module) for module in known))
    for pattern in patterns:
        if pattern not in settled and (last or root is not None):
            settled.add(pattern)
            warn_of_unmatched(pattern, known, current_model().name)


def check_eager_quantization(model: Module) -> None:
    warned = _warned_of.setdefault(model, set())
    homes = (type(module).__module__ for module in model.modules())
    if check_eager_quantization not in warned and any(map(_EAGER_QUANTIZED.match, homes)):
        warned.add(check_eager_quantization)
        warn(
            f"{type(model).__name__} has layers from torch.ao.quantization, which Dynamo "
            "cannot trace, so it is likely to be slower than in eager. Compile the float model "
            "with precision='int8' instead, or quantize it with torchao."
        )


def check_grad_mode(modules: list[Module]) -> None:
    if not modules or any(module.training for module in modules):
        return
    warned = _warned_of.setdefault(modules[0], set())
    if check_grad_mode not in warned:
        warned.add(check_grad_mode)
        warn(
            f"{type(modules[0]).__name__} is in eval() but was called with gradients on, so it is "
            "compiled for training: it keeps its activations for a backward pass, its weights are "
            "not frozen, and the automatic target is Inductor, which compiles and runs more slowly "
            "than OpenVINO. To serve it, call it under torch.no_grad() or torch.inference_mode()."
        )
