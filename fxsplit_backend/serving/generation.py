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


def with_a_mask(kwargs: dict[str, Any]) -> dict[str, Any]:
    """`generate` leaves out a mask of all ones, and each graph would be made again for padding."""
    cache, ids = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("input_ids")
    if not (hasattr(cache, "get_seq_length") and isinstance(ids, torch.Tensor) and ids.is_cpu):
        return kwargs
    if kwargs.get("attention_mask") is None and ids.dim() == 2:
        past = cache.get_seq_length()  # type: ignore[union-attr]
        kwargs = {**kwargs, "attention_mask": ids.new_ones(len(ids), past + ids.shape[1])}
    return dict(sorted(kwargs.items()))
