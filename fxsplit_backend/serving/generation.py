"""Gives the calls that transformers' `generate` makes one form, so that few graphs serve them."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from fxsplit_backend.frontend.guards.code import functions_in, names_in
from fxsplit_backend.frontend.guards.describe import goes_with_versions

_CACHES, _LAYERS = "transformers.cache_utils", {"DynamicLayer", "DynamicSlidingWindowLayer"}
#: The heads and the features of a layer's keys, and those of its values.
Rows = tuple[tuple[int, int], tuple[int, int]]


def is_a_decoder(model: Module) -> bool:
    config = getattr(model, "config", None)
    if not hasattr(model, "generate") or getattr(config, "is_encoder_decoder", True):
        return False
    return "attention_mask" in inspect.signature(type(model).forward).parameters


def usual_form(kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """`generate` leaves out a mask of all ones, so each graph would be made again for padding.

    A prompt of one token gets None: that single step is not worth a graph of its own.
    """
    cache, ids = _cache_and_ids(kwargs)
    if ids is None:
        return kwargs
    if kwargs.get("attention_mask") is None and ids.dim() == 2:
        if (length := cache.get_seq_length() + ids.shape[1]) == 1:
            return None
        kwargs = {**kwargs, "attention_mask": ids.new_ones(len(ids), length)}
    for layer in getattr(cache, "layers", ()):
        # A window or a cropped cache is a view, and Dynamo would guard on what it is a view of.
        if isinstance(keys := getattr(layer, "keys", None), torch.Tensor) and keys._is_view():
            layer.keys, layer.values = keys.detach(), layer.values.detach()
    return dict(sorted(kwargs.items()))


def _cache_and_ids(kwargs: dict[str, Any]) -> tuple[Any, torch.Tensor | None]:
    cache, ids = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("input_ids")
    is_usual = hasattr(cache, "get_seq_length") and isinstance(ids, torch.Tensor) and ids.is_cpu
    return cache, ids if is_usual else None


def open_cache(model: Any, rows: list[Rows], kwargs: dict[str, Any]) -> Callable[[], None] | None:
    """Has a prompt's cache look alike whether it is blank or filled. Returns what undoes that."""
    cache, ids = _cache_and_ids(kwargs)
    if ids is None or ids.dim() != 2 or ids.shape[1] < 2 or not rows:
        return None
    layers, dtype = list(getattr(cache, "layers", ())), getattr(model, "dtype", None)
    # Releases before 4.57 have other classes of layers.
    is_known = type(cache).__module__ == _CACHES and layers and hasattr(layers[0], "is_initialized")
    if not is_known or not isinstance(dtype, torch.dtype):
        return None
    from fxsplit_backend.serving import cache_layers  # It imports transformers.

    cache_layers.open_all(layers, rows, len(ids), dtype)
    return functools.partial(cache_layers.close, layers)


def expected_rows(model: Any) -> list[Rows]:
    """Of each layer of its KV cache, by its configuration. A wrong guess only costs a trace.

    It is empty if the layers have to stay closed.
    """
    homes = {base.__module__ for part in model.modules() for base in type(part).__mro__}
    if any(map(_names_a_class_of_layers, homes)):
        return []
    try:
        config = model.config.get_text_config(decoder=True)
        layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
        return list(map(_rows_of, layers))
    except (AttributeError, TypeError, ValueError, ZeroDivisionError):
        return []


def _names_a_class_of_layers(module: str) -> bool:
    """Then its code may compare `type(layer)` with that, which is all that tells an open layer."""
    if goes_with_versions(module) or module not in sys.modules:
        return False
    things = list(vars(sys.modules[module]).values())
    classes = [c for c in things if issubclass(type(c), type) and c.__module__ == module]
    things += [member for kind in classes for member in vars(kind).values()]
    functions = (f for thing in things for f in functions_in(thing) if f.__module__ == module)
    return any(_LAYERS & names_in(function.__code__) for function in functions)


def _rows_of(config: Any) -> Rows:
    if rank := getattr(config, "kv_lora_rank", None):  # Latent attention keeps what it compressed.
        return (1, int(rank)), (1, int(config.qk_rope_head_dim))
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (int(heads), int(width)), (int(heads), int(width))
