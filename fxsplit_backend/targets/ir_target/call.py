"""One call of an engine: tensors in, checks, and results in memory that the caller owns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch

from fxsplit_backend import _torch
from fxsplit_backend._torch.printing import size_function
from fxsplit_backend.errors import Declined, Unsuited
from fxsplit_backend.graph.arguments import picker
from fxsplit_backend.ir.memory import NUMPY_DTYPES, dense_view
from fxsplit_backend.ir.program import EntryCheck, Port, Program
from fxsplit_backend.ir.quantization.gauges import readings_of
from fxsplit_backend.kv_cache.buffers import CacheAppend
from fxsplit_backend.target import Gauged, Lowered

#: Gives the memory for the result at an index, once its shape is known.
Allocate = Callable[[int, Sequence[int]], np.ndarray]

_FEW = 128
#: An empty tensor has no address, and the engines want one.
_NOTHING = np.zeros(1, np.int64)


class Session(Protocol):
    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        """Fill `results`, and use `allocate` for those that are None. Touch no array afterwards."""

    def export(self) -> np.ndarray | None:
        """The bytes that an `Entry` can load it from, or None if it has none."""


class Call(Lowered):
    """A lowered region. The engine never sees the results that have no elements."""

    #: The program without its operations and constants, for `save`.
    outline: Program | None = None

    def __init__(self, program: Program, ports: list[Port], session: Session) -> None:
        """`ports` are those of the region's results."""
        self.session, self.ports, self._reasons = session, ports, program.reasons
        self._avoidable, self._gauges = program.avoidable, program.gauges
        self.notes = {}
        self._weights = program.weights
        self._results = [_Result(port) for port in program.result_ports]
        self._casts = [(i, p.dtype) for i, p in enumerate(ports) if p.dtype is not p.carrier]
        self._caches = program.caches
        checked = {check.position for check in program.entry_checks}
        self._fed = [value.attrs["position"] for value, _ in program.inputs()]
        positions = [*self._fed, *sorted(checked.difference(self._fed))]
        # A step gives the buffers of its caches as arrays.
        ready = {position for group in self._caches for position in group.arguments} - checked
        self._pick = picker(positions)
        self._arguments = [
            (index, _Argument(position, program.arguments[position], program.entry_checks))
            for index, position in enumerate(positions)
            if position not in ready
        ]
        self._shapes = _shape_function(program, program.result_ports)
        empty = [port for port in ports if 0 in port.sizes]
        self._empty_shapes = _shape_function(program, empty) if empty else None

    def __call__(self, *given: Any) -> tuple[torch.Tensor, ...]:
        args, alive = list(given), list[torch.Tensor]()
        appends = [CacheAppend(group, args) for group in self._caches]
        inputs = list(self._pick(args))
        for index, argument in self._arguments:
            inputs[index] = argument.array(args, alive)
        tensors: list[Any] = [None] * len(self._results)

        def allocate(index: int, shape: Sequence[int]) -> np.ndarray:
            tensors[index] = tensor = self._results[index].new(shape)
            return dense_view(tensor, shape)

        shapes = self._shapes(args)
        arrays = [None if shape is None else allocate(i, shape) for i, shape in enumerate(shapes)]
        self.session.run(inputs[: len(self._fed)], arrays, allocate)
        if self._reasons:
            flags = tensors.pop().tolist()
            if not all(flags):
                reason = self._reasons[flags.index(0)]
                raise (Unsuited if reason in self._avoidable else Declined)(reason)
        sums = tensors.pop().tolist() if self._gauges else None
        for append in reversed(appends):
            append.finish(tensors)
        if self._empty_shapes is not None:
            self._insert_empty(tensors, iter(self._empty_shapes(args)))
        for index, dtype in self._casts:
            tensors[index] = tensors[index].to(dtype)
        return tuple(tensors) if sums is None else Gauged(tensors, readings_of(self._gauges, sums))

    def _insert_empty(self, tensors: list[Any], shapes: Iterator[Any]) -> None:
        for index, port in enumerate(self.ports):
            if 0 in port.sizes:
                shape = next(shapes)
                if shape is None:
                    raise Declined("the shape of a result with no elements is not known")
                tensors.insert(index, _Result(port).new(shape))


class _Argument:
    def __init__(self, position: int, port: Any, checks: list[EntryCheck]) -> None:
        self._position, self._carrier, self._is_cache = position, port.carrier, port.is_cache
        self._order = None if list(port.order) == sorted(port.order) else port.order
        own = [check for check in dict.fromkeys(checks) if check.position == position]
        self._size_checks = [check for check in own if check.axis is not None]
        # The narrowest range has the most telling reason.
        self._checks = sorted((c for c in own if c.axis is None), key=lambda c: c.high - c.low)
        #: The same memory gives the same array, which a session need not bind again.
        self._last: tuple[Any, Any] = None, None

    def array(self, args: Sequence[Any], alive: list[torch.Tensor]) -> np.ndarray:
        given = args[self._position]
        array = given if type(given) is np.ndarray else self._view(given, alive)
        for check in self._size_checks:
            if array.shape[check.axis] > check.high:  # type: ignore[index]
                raise Declined(check.reason)
        if self._checks and array.size:
            low, high = _extremes(array)
            for check in self._checks:
                if not (check.low <= low and high <= check.high):
                    raise Declined(check.reason)
        return array

    def _view(self, tensor: Any, alive: list[torch.Tensor]) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor):
            tensor = torch.scalar_tensor(tensor, dtype=self._carrier, device="cpu")
        if self._order is not None:
            tensor = tensor.permute(self._order)
        if tensor.dtype is not self._carrier or not tensor.is_contiguous() or tensor.is_neg():
            tensor = tensor.to(self._carrier).resolve_neg().contiguous()
        shape = tensor.shape
        if not tensor.is_cpu:
            raise Declined("an input has no data")
        if 0 in shape:
            if not self._is_cache:  # All that reads a KV cache is its concatenation.
                raise Declined("an input has no elements")
            return _NOTHING[:0].view(NUMPY_DTYPES[self._carrier]).reshape(shape)
        alive.append(tensor)
        place, (last, array) = (_torch.address(tensor), shape), self._last
        if place != last:
            array = dense_view(tensor, shape)
            self._last = place, array
        return cast(np.ndarray, array)


def _extremes(array: np.ndarray) -> tuple[Any, Any]:
    """The engine has pushed NumPy's reductions out of the CPU's caches, but not the interpreter."""
    if array.size <= _FEW and array.dtype.kind != "f":  # `min` and `max` can miss a NaN.
        numbers = array.ravel().tolist()
        return min(numbers), max(numbers)
    return np.minimum.reduce(array, None), np.maximum.reduce(array, None)


class _Result:
    def __init__(self, port: Port) -> None:
        self._carrier, self._order, self._sizes = port.carrier, port.order, port.sizes
        permuted = list(port.order) != sorted(port.order)
        self._inverse = [port.order.index(i) for i in range(len(port.order))] if permuted else None

    def new(self, engine_shape: Sequence[int]) -> torch.Tensor:
        if 0 in engine_shape and 0 not in self._sizes:
            raise Declined("a result has no elements")
        if self._inverse is None:
            return torch.empty(engine_shape, dtype=self._carrier, device="cpu")
        shape = [engine_shape[axis] for axis in self._inverse]
        return torch.empty_permuted(shape, self._order, dtype=self._carrier, device="cpu")


def _shape_function(program: Program, ports: list[Port]) -> Callable[[Sequence[Any]], Any]:
    """From a call's arguments, each port's shape in the engine's order, or None if unknown."""
    sources: dict[Any, tuple[int, int | None]] = {}
    for position, port in enumerate(program.arguments):
        if port is not None:
            for axis, size in enumerate(port.sizes):
                sources.setdefault(size, (position, axis))
            sources.setdefault(port.symbol, (position, None))
    return size_function(sources, [[port.sizes[axis] for axis in port.order] for port in ports])
