"""Has a first prompt and a later one give a trace the same kind of KV cache.

transformers' layers have no tensors until their first update, and branch on that. For the time of a
prompt they are *open*: they update and measure their `past_keys` and `past_values`, which have a
length of 0 if they are blank. Their own attributes are as in eager throughout. So a model that
reads those sees what eager sees, and gets one trace for a blank cache and one for a filled one.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

#: Up to transformers 4.57, a layer is initialized from its keys alone.
_EXAMPLES = len(inspect.signature(DynamicLayer.lazy_initialization).parameters) - 1


class _Open(DynamicLayer):
    #: Both are None once the layer has been changed, after which it is like any other.
    past_keys: Any = None
    past_values: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "values", "is_initialized"):
            super().__setattr__("past_keys", None)
            super().__setattr__("past_values", None)
        super().__setattr__(name, value)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = self.past_keys, self.past_values
        if keys is not None and _joins(keys, key_states) and _joins(values, value_states):
            self.lazy_initialization(*(key_states, value_states)[:_EXAMPLES])
            self.keys, self.values = keys, values
        return super().update(key_states, value_states, *args, **kwargs)

    def as_given(self) -> Any:
        """A shallow copy that is not open."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        close([twin])
        return twin


def _joins(past: Tensor, new: Tensor) -> bool:
    """It may not, since the tensors of a blank layer are a guess."""
    if new.dim() != 4 or past.dtype != new.dtype or past.device != new.device:
        return False
    return past.shape[:2] == new.shape[:2] and past.shape[3] == new.shape[3]


class PromptLayer(_Open):
    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.past_keys is None else self.past_keys.shape[2]


class PromptWindow(_Open, DynamicSlidingWindowLayer):
    pass


_OPEN: dict[type, type] = {DynamicLayer: PromptLayer, DynamicSlidingWindowLayer: PromptWindow}
_CLOSED = {opened: kind for kind, opened in _OPEN.items()}


def open_all(layers: Sequence[Any], rows: Sequence[Any], batch: int, dtype: torch.dtype) -> None:
    """Opens those that are of a known class, and either blank or filled.

    `rows` has the heads and features that are expected of each one's keys, and of its values.
    """
    for layer, pair in zip(layers, rows, strict=False):
        if type(layer) not in _OPEN:
            continue
        past = [layer.keys, layer.values]
        if not layer.is_initialized and all(part is None for part in past):
            past = [torch.empty(batch, h, 0, n, dtype=dtype, device="cpu") for h, n in pair]
        elif not (layer.is_initialized and all(map(_is_filled, past))):
            continue
        layer.past_keys, layer.past_values = past
        layer.__class__ = _OPEN[type(layer)]


def _is_filled(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == 4 and tensor.numel() > 0


def close(layers: Sequence[Any]) -> None:
    for layer in layers:
        if type(layer) in _CLOSED:
            layer.__class__ = _CLOSED[type(layer)]
            for name in ("past_keys", "past_values"):
                vars(layer).pop(name, None)
