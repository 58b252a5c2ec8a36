"""A few elements of each frozen weight, which every call reads again.

A write through a pointer that was kept takes no mark off. If it overwrites a whole weight, it shows
in these.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fxsplit_backend._torch import cells, memory

#: A weight is read at a few places, and at more if its values repeat. Each place is a cache miss.
_FEW, _MORE = 2, 4
#: So many aligned bytes are read at each. They lie in one page, so all of them can be read.
_BYTES = 32
_NEIGHBOUR = -1
#: The places are chosen among elements at these shares of a weight. Multiples of the golden ratio
#: spread evenly, and line up with no row or column.
_SPREAD = np.arange(1, 129) * (5**0.5 - 1) / 2 % 1

#: A weight's position, and the addresses at which some of its bytes start and stop.
_Place = tuple[int, int, int]


class Samples:
    """Of weights by position. The caller holds their storages, here and in `changed`."""

    def __init__(self, weights: Mapping[int, Tensor]) -> None:
        places: dict[torch.device, list[_Place]] = defaultdict(list)
        for position, weight in weights.items():
            if weight.numel():
                places[weight.device] += [(position, *place) for place in _places_in(weight)]
        self._groups = [
            _OnTheCpu(found) if device.type == "cpu" else _OnADevice(found, weights)
            for device, found in places.items()
        ]
        self._expected = [group.read().tobytes() for group in self._groups]

    def changed(self) -> set[int]:
        """The positions of the weights whose samples differ."""
        found: set[int] = set()
        for group, expected in zip(self._groups, self._expected, strict=True):
            if (now := group.read()).tobytes() != expected:
                differs = now.view(np.uint8) != np.frombuffer(expected, np.uint8)
                found.update(group.owners[differs].tolist())
        return found - {_NEIGHBOUR}


class _OnTheCpu:
    """`read` gives the samples, and `owners` has the position of each byte's weight."""

    def __init__(self, places: list[_Place]) -> None:
        positions, starts, stops = np.array(places).T[:, :, None]
        addresses = starts - starts % _BYTES + np.arange(_BYTES)
        is_own = (starts <= addresses) & (addresses < stops)
        self.owners = np.where(is_own, positions, _NEIGHBOUR).ravel()
        self.read = functools.partial(cells.read, cells.at(starts.ravel(), _BYTES), _BYTES)


class _OnADevice:
    """The same for a GPU, where reading waits for the work that is queued."""

    def __init__(self, places: list[_Place], weights: Mapping[int, Tensor]) -> None:
        positions, starts, stops = np.array(places).T
        self.owners = positions.repeat(stops - starts)
        self._parts = [memory.bytes_between(weights[i], start, stop) for i, start, stop in places]

    def read(self) -> np.ndarray:
        return torch.cat(self._parts).cpu().numpy()


def _places_in(weight: Tensor) -> list[tuple[int, int]]:
    """Extremes come first, so that a weight that is mostly zeros is read where it is not."""
    span, size = memory.span_on_the_cpu(weight), min(weight.element_size(), 8)
    strides = [stride * weight.element_size() for stride in weight.stride()] or [0]
    bits = np.ndarray(tuple(weight.shape) or (1,), f"u{size}", span, 0, strides)
    spread = (_SPREAD * bits.size).astype(np.intp)
    some = bits.flat[spread]
    is_flat = not np.ptp(some << 1)  # Without signs, since pruning leaves zeros of both.
    picked = _extremes(bits) if is_flat else spread[_extremes(some)]
    count = _FEW if 2 * len(set(some.tolist())) > len(some) else _MORE
    start = memory.address(weight)
    addresses = start + np.dot(strides, np.unravel_index([*picked, *spread[:8]], bits.shape))
    firsts = list(dict.fromkeys((addresses - addresses % _BYTES).tolist()))[:count]
    return [(max(first, start), min(first + _BYTES, start + len(span))) for first in firsts]


def _extremes(bits: np.ndarray) -> list[np.intp]:
    """Of floats: the largest, the most negative, and the least of those that have no sign."""
    return [bits.view(f"i{bits.itemsize}").argmax(), bits.argmax(), bits.argmin()]
