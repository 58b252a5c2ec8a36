"""Decides which of an engine's calls are compared with the host. docs/culprit.md has the rules."""

import copy
import ctypes
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import xxhash
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.threads import on_one_thread
from fxsplit_backend.graph.sizes import ChangingSizes
from fxsplit_backend.graph.values import CACHE, is_tensor, is_weight, value_of
from fxsplit_backend.ir.memory import dense_view

#: The inputs of this many calls are looked at, and then those of one call in `_SELDOM`. The last of
#: them is the first routine check. After a difference, as many calls are checked in a row.
_EARLY_CALLS, _SELDOM = 256, 16
#: So many unlike calls are checked: with varied inputs, and with none but flat ones.
_VARIED_CALLS, _FLAT_CALLS = 3, 8
#: A NaN or an infinity that comes and goes is trusted once the host has agreed this often.
_AGREEMENTS = 3
#: Routine checks take this share of the engine's own time.
_SHARE = 0.005
#: Of a larger input, this many bytes in the middle are looked at.
_SAMPLE = 1 << 16
_MOST_SIZES = 4096
#: Up to this many elements, two of NumPy's searches are quicker than one of PyTorch's sums.
_FEW = 1 << 17

FLAT, VALUES, SHAPE, SPECIAL = "flat inputs", "new values", "new shape", "NaN or infinity"
ROUTINE, DOUBT, MAGNITUDE = "routine", "after a difference", "new magnitude"

#: The results that are not finite, by position, each with its sum: "nan", "inf" or "-inf".
Specials = tuple[tuple[int, str], ...]


class CheckSchedule:
    """What one engine has been seen to get right. Threads share it without a lock: a race costs a
    check too many, or puts one off by a call.

    Without `routine` the checks are few in all, which suits a piece that draws random numbers.
    """

    def __init__(self, module: GraphModule, *, routine: bool) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._inputs = _inputs_of(module)
        self._floats = [i for i in self._inputs if _has_a_magnitude(placeholders[i])]
        #: The powers of two that checked calls' inputs reached, if `watch_magnitudes` was called.
        self._magnitudes: set[Hashable] | None = None
        self._on_cpu = all(value_of(placeholders[i]).is_cpu for i in self._inputs)
        self._results = [i for i, n in enumerate(_results_of(module)) if _is_scanned(n)]
        self._sizes = ChangingSizes(module.graph)
        self._routine = routine
        self._calls = self._doubts = 0
        self._due_in = 0.0
        #: The inputs that were flat in every check so far.
        self._flat = frozenset(self._inputs)
        self._checked: dict[str, set[int]] = {FLAT: set(), VALUES: set()}
        self._shapes: set[Hashable] = set()
        self._plain_sizes: set[tuple[int, ...]] = set()
        self._agreed: dict[tuple[int, str], int] = {}
        self._last_specials: Specials = ()

    def before(self, args: Sequence[Any]) -> str | None:
        """Why this call needs a check, if its arguments say so. Asking after the engine has run
        would cost several times as much, since that pushes torch's code out of the CPU's caches."""
        self._calls += 1
        if self._doubts > 0:
            return DOUBT
        if self._sizes.places and self._has_new_shape(args):
            return SHAPE
        if self._magnitudes is not None and not self._magnitudes_of(args) <= self._magnitudes:
            return MAGNITUDE
        if self._routine and self._due_in < 0 and self._calls >= _EARLY_CALLS:
            return ROUTINE
        if not self._on_cpu and self._calls > _SELDOM:  # Looking would wait for the device.
            return None
        for position in self._flat:
            if not _is_flat(args[position], _sample(args[position])):
                return VALUES
        looks = self._calls < _EARLY_CALLS or not self._calls % _SELDOM
        if looks and len(self._checked[VALUES]) < _VARIED_CALLS:
            _, kind, values = _look_at(args, self._inputs)
            if values not in self._checked[kind] and len(self._checked[kind]) < _FLAT_CALLS:
                return kind
        return None

    def passed(
        self, why: str | None, args: Sequence[Any], results: Sequence[Any], seconds: float
    ) -> str:
        """A check that took `seconds` has passed. Returns its occasion, which a first one lacks."""
        flat, kind, values = _look_at(args, self._inputs)
        if why in (None, FLAT, VALUES):
            self._checked[kind].add(values)
        if why == ROUTINE:
            self._due_in = seconds / _SHARE
        self._flat &= flat
        self._shapes |= _traits(self._sizes.of(args))
        if self._magnitudes is not None:
            self.watch_magnitudes([args])
        self._last_specials = self._specials(results)
        for special in self._last_specials:
            self._agreed[special] = self._agreed.get(special, 0) + 1
        self._doubts -= 1
        return why or kind

    def watch_magnitudes(self, checked: Sequence[Sequence[Any]]) -> None:
        """A quantized engine clips large inputs, rounds away small ones and loses NaNs."""
        found = set[Hashable]().union(self._magnitudes or (), *map(self._magnitudes_of, checked))
        self._magnitudes = found - {None}

    def _magnitudes_of(self, args: Sequence[Any]) -> set[Hashable]:
        """None stands for a NaN or an infinity, which is never trusted."""
        peaks = ((i, _peak(args[i])) for i in self._floats)
        return {(i, math.frexp(peak)[1]) if math.isfinite(peak) else None for i, peak in peaks}

    def carried_over(self) -> "CheckSchedule":
        """For the same engine in another process, which starts its own routine."""
        kept = copy.deepcopy(self)
        kept._calls, kept._due_in = 0, 0.0
        return kept

    def doubt(self) -> None:
        self._doubts = _EARLY_CALLS

    def after(self, results: Sequence[Any], seconds: float) -> str | None:
        """The same, by the results that the engine has computed in `seconds`."""
        self._due_in -= seconds
        specials = self._specials(results)
        for special in specials:
            if special not in self._last_specials and self._agreed.get(special, 0) < _AGREEMENTS:
                return SPECIAL
        self._last_specials = specials
        return None

    def _specials(self, results: Sequence[Any]) -> Specials:
        found: Specials = ()
        for position in self._results:
            if not math.isfinite(total := _total(results[position])):
                found += ((position, str(total)),)
        return found

    def _has_new_shape(self, args: Sequence[Any]) -> bool:
        if (sizes := self._sizes.of(args)) in self._plain_sizes:
            return False
        if not _traits(sizes) <= self._shapes:
            return True
        if len(self._plain_sizes) >= _MOST_SIZES:
            self._plain_sizes.clear()
        self._plain_sizes.add(sizes)
        return False


def fingerprint(module: GraphModule, args: Sequence[Any]) -> int | None:
    """A hash of a call's values, or None if they are flat, and so say nothing about other calls."""
    _, kind, values = _look_at(args, _inputs_of(module))
    return None if kind == FLAT else values


def _look_at(args: Sequence[Any], inputs: Sequence[int]) -> tuple[frozenset[int], str, int]:
    """The flat inputs, whether any is varied, and a hash of their values."""
    samples = {position: _sample(args[position]) for position in inputs}
    several = [position for position in samples if args[position].numel() > 1]
    flat = frozenset(i for i in several if _is_flat(args[i], samples[i]))
    if several and len(flat) == len(several):  # Zeros of another shape are no new values.
        return flat, FLAT, hash(tuple(frozenset(sample[:64]) for sample in samples.values()))
    return flat, VALUES, xxhash.xxh3_64_intdigest(b"".join(samples.values()))


def _inputs_of(module: GraphModule) -> list[int]:
    placeholders = module.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(placeholders) if _has_data(node) and not is_weight(node)]


def _has_a_magnitude(node: Node) -> bool:
    """A KV cache, which is only extended, would be read whole for each token."""
    output = node.graph.output_node()
    is_cache = CACHE in node.meta and any(output in user.users for user in node.users)
    return value_of(node).dtype in _FLOATS and not is_cache


def _peak(tensor: torch.Tensor) -> float:
    """The largest magnitude. In a mask, which holds the lowest float or -inf, that is 0."""
    if not tensor.numel():
        return 0.0
    low, high = (end.item() for end in on_one_thread(torch.aminmax, tensor))
    return 0.0 if high == 0 and low < -1e4 else float(max(high, -low))


def _has_data(node: Node) -> bool:
    if not is_tensor(node):
        return False
    tensor = value_of(node)
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _results_of(module: GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _is_scanned(result: Node) -> bool:
    """A GPU's results are not: that would wait for the device. Nor is a KV cache, which would be
    read whole for each token, and whose NaNs reach what the piece computes from it."""
    if not (_has_data(result) and value_of(result).is_cpu and value_of(result).dtype in _FLOATS):
        return False
    extends = result.target is torch.ops.aten.cat.default and len(result.users) > 1
    return not (extends and result.all_input_nodes[0].op == "placeholder")


_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _total(tensor: torch.Tensor) -> float:
    """Finite if all elements are. One that overflows costs a check, and is then trusted."""
    count = tensor.numel()
    if 0 < count <= _FEW and tensor.dtype is torch.float32 and tensor.is_contiguous():
        array = dense_view(tensor, (count,))
        return float(array.item(array.argmax()) + array.item(array.argmin()))
    return float(on_one_thread(_sum, tensor))


def _sum(tensor: torch.Tensor) -> float:
    return (tensor.float() if tensor.dtype is torch.float16 else tensor).sum().item()


def _traits(sizes: Sequence[int]) -> set[Hashable]:
    """What makes an engine choose another kernel, or lets it mix two axes up."""
    pairs = itertools.combinations(enumerate(sizes[:8]), 2)
    return {
        *(("bits", i, size.bit_length()) for i, size in enumerate(sizes)),
        *(("blocks", i, size % 2 == 0, size % 16 == 0) for i, size in enumerate(sizes)),
        *(("order", i, j, (a > b) - (a < b)) for (i, a), (j, b) in pairs),
    }


def _sample(tensor: torch.Tensor) -> bytes:
    in_place = tensor.is_cpu and (tensor.is_contiguous() or _torch.is_dense(tensor))
    if not in_place:
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    count, size = tensor.numel(), tensor.element_size()
    length = min(count, _SAMPLE // size)
    start = (count - length) // 2
    if not in_place:
        tensor, start = tensor.reshape(-1)[start : start + length].cpu().contiguous(), 0
    address = _torch.address(tensor)  # Autograd's tensors of zeros have none.
    return ctypes.string_at(address + start * size, length * size) if address else b""


def _is_flat(tensor: torch.Tensor, sample: bytes) -> bool:
    """One value or one row, over and over. A layer makes the latter from the former."""
    size = tensor.element_size()
    if sample.startswith(sample[size:]):
        return True
    row = size * min(filter((1).__lt__, tensor.stride()), default=0)
    return 0 < row < len(sample) and sample.startswith(sample[row:])
