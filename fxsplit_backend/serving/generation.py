"""Gives the calls that transformers' `generate` makes one form, so that few graphs serve them."""

import inspect
from typing import Any

import torch
from torch.nn import Module


def is_a_decoder(model: Module) -> bool:
    config = getattr(model, "config", None)
    if not hasattr(model, "generate") or getattr(config, "is_encoder_decoder", True):
        return False
    return "attention_mask" in inspect.signature(type(model).forward).parameters


def usual_form(kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """`generate` leaves out a mask of all ones, so each graph would be made again for padding.

    A prompt of one token gets None: that single step is not worth a graph of its own.
    """
    cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
    ids = kwargs.get("input_ids")
    if not (hasattr(cache, "get_seq_length") and isinstance(ids, torch.Tensor) and ids.is_cpu):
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
