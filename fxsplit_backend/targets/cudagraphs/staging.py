"""A graph reads and writes fixed addresses, so inputs are copied in and results are copied out."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from fxsplit_backend._torch.cuda import copy_each
from fxsplit_backend.graph.values import has_fixed_layout, is_weight
from fxsplit_backend.target import Region


def weight_positions(region: Region) -> list[int]:
    """The inputs that stay where they are from call to call. A training graph marks none."""
    given = zip(
        region.module.graph.find_nodes(op="placeholder"), region.example_inputs, strict=True
    )
    return [
        position
        for position, (node, arg) in enumerate(given)
        if is_weight(node) or (isinstance(arg, torch.nn.Parameter) and has_fixed_layout(node))
    ]


class Staging:
    """Buffers for the tensors among `args`, but for those at the positions `in_place`.

    A buffer has its argument's strides, because the piece's views were traced for them.
    """

    def __init__(self, args: Sequence[Any], in_place: Collection[int]) -> None:
        with torch.inference_mode(False):  # A later call may come from outside inference mode.
            self._buffers = {
                position: arg.new_empty_strided(arg.shape, arg.stride())
                for position, arg in enumerate(args)
                if isinstance(arg, torch.Tensor) and position not in in_place
            }
            self._destinations = list(map(_without_repeats, self._buffers.values()))

    def staged(self, args: Sequence[Any]) -> list[Any]:
        """The arguments to capture with."""
        return [self._buffers.get(position, arg) for position, arg in enumerate(args)]

    def load(self, args: Sequence[Any]) -> None:
        copy_each(self._destinations, [_without_repeats(args[i]) for i in self._buffers])


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """torch does not write to an expanded tensor."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def owned(results: Sequence[Any]) -> tuple[Any, ...]:
    """Copies, which the next replay leaves alone."""
    copies = {i: torch.empty_like(r) for i, r in enumerate(results) if isinstance(r, torch.Tensor)}
    copy_each(list(copies.values()), [results[i] for i in copies])
    return tuple(copies.get(i, result) for i, result in enumerate(results))
