"""Has `LSTM`, `GRU` and `RNN` traced as one operator each, for any length.

torch's tracers would unroll them, which fixes the length. While we trace, they meet a stand-in that
only gives the results' shapes. The ATen graph then gets torch's own operator back.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from fxsplit_backend.locks import ForkSafeLock

aten = torch.ops.aten
#: By the kind of their cell. Those for packed sequences read their sizes from data.
RECURRENT = {name: getattr(aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class _Thread(threading.local):
    keeps_whole = False


_thread, _lock = _Thread(), ForkSafeLock()
_originals: dict[Any, Any] = {}


def can_be_whole(model: torch.nn.Module | None) -> bool:
    """Whether it has recurrent layers, and all of them can be traced whole in this mode."""
    parts = () if model is None else model.modules()
    layers = [part for part in parts if isinstance(part, torch.nn.RNNBase)]
    on_cpu = all(weight.is_cpu for layer in layers for weight in layer.parameters())
    drops_out = any(layer.training and layer.dropout for layer in layers)
    return bool(layers) and on_cpu and not (drops_out or torch._C._is_any_autocast_enabled())


@contextlib.contextmanager
def traced_whole() -> Iterator[None]:
    """Dynamo takes the layers that this thread traces, and nothing unrolls them."""
    with _lock():
        _install()
    outer, _thread.keeps_whole = _thread.keeps_whole, True
    try:
        with torch._dynamo.config.patch(allow_rnn=True):
            yield
    finally:
        _thread.keeps_whole = outer


def replace_stand_ins(module: GraphModule) -> None:
    if found := [node for node in module.graph.nodes if node.target in _originals]:
        for node in found:
            node.target = _originals[node.target]
            node.meta["original_aten"] = node.target
        module.recompile()


@functools.cache
def _install() -> torch.library.Library:
    """Only tracers use an operator's Python kernels, and other threads' get what they had."""
    library = torch.library.Library("fxsplit", "FRAGMENT")
    for name, operator in RECURRENT.items():
        library.define(f"{name}({str(operator._schema).partition('(')[2]}")
        stand_in = getattr(torch.ops.fxsplit, name).default
        torch.library.register_fake(stand_in, _results, lib=library)
        _originals[stand_in] = operator
        for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd):
            operator.py_kernels[key] = functools.partial(_trace, stand_in, operator.py_kernels[key])
        operator._dispatch_cache.clear()
    return library


def _trace(stand_in: Any, unroll: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _thread.keeps_whole and torch._C._is_any_autocast_enabled():
        # Eager's dtypes then depend on the kernel that it picks. Dynamo breaks the graph for this.
        raise UnsupportedOperatorException(_originals[stand_in])
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return (stand_in if _thread.keeps_whole and not learns else unroll)(*args, **kwargs)


def _results(x: Tensor, state: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """With eager's strides: its output has the steps outermost, whatever `batch_first` says."""
    *_, bidirectional, batch_first = settings
    states = [state] if isinstance(state, Tensor) else state
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    torch._check(steps > 0, lambda: "Expected sequence length to be larger than 0 in RNN")
    output = x.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
    if batch_first:
        output = torch.empty_like(output.transpose(0, 1))
    return output, *(each.new_empty(each.shape) for each in states)
