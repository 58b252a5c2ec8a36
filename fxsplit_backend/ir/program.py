"""A translated region: its results, and how tensors cross to and from the engine."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsplit_backend.ir.memory import is_uniform
from fxsplit_backend.ir.shapes import concat, reshape
from fxsplit_backend.ir.value import Value, credit, in_order

#: Stands in a port for the capacity of a KV cache's buffer.
ROOM = "room"


@dataclass(frozen=True)
class Port:
    """An input or a result. The engine sees it dense, as `carrier`, with its axes in `order`.

    `sizes` are in the tensor's own order: an int, or the expression for a size that changes.
    """

    dtype: torch.dtype
    sizes: tuple[Any, ...]
    order: tuple[int, ...]
    #: For an argument that is a size and not a tensor, its expression.
    symbol: Any = None
    is_cache: bool = False

    @property
    def carrier(self) -> torch.dtype:
        is_widened = self.dtype.is_floating_point and ROOM not in self.sizes
        return torch.float32 if is_widened else self.dtype

    @property
    def engine_shape(self) -> list[int]:
        """With -1 for a size that changes."""
        return [self.sizes[axis] if type(self.sizes[axis]) is int else -1 for axis in self.order]

    @property
    def is_fixed(self) -> bool:
        return -1 not in self.engine_shape


@dataclass(frozen=True)
class EntryCheck:
    """The values of an argument, or its size along the engine's `axis`, lie in [low, high]."""

    position: int
    low: float
    high: float
    reason: str
    axis: int | None = None


@dataclass(frozen=True)
class Caches:
    """KV caches of one length, by their positions among the arguments and, extended, the results.

    The engine takes that length and the places of a buffer as two further arguments. It gives all
    the new positions as one result, before the others.
    """

    arguments: Sequence[int]
    results: Sequence[int]


@dataclass(frozen=True)
class Padding:
    """What is known of a program's padded positions.

    `masks` has the positions of the arguments that say where they are. One that is only compared
    with an integer, as token ids are with the padding's, has that integer.

    `real` computes which positions are no padding, and perhaps then which ones the masks do not
    hide for sure. `share` is that of the linear layers which can leave padding out, or could but
    for an `obstacle`: a "result", or at the FX `node` a "reader" of all positions or "values" that
    may not be finite.
    """

    masks: Mapping[int, float | None]
    real: "Program | None"
    share: float
    obstacle: str | None = None
    node: str | None = None
    is_packed: bool = False

    @property
    def can_pack(self) -> bool:
        return self.obstacle is None

    def is_in(self, inputs: Sequence[Any]) -> bool:
        """Whether a call seems to have any. Only its speed depends on that."""
        return not all(is_uniform(inputs[at], number) for at, number in self.masks.items())


@dataclass
class Program:
    """An `input` value has a `position` in `arguments`. `results` pairs with `result_ports`.

    `assertions` must be computed although no result needs them. Once the guards are placed, each of
    `reasons` has an element in one further result, which is 0 if the call must go to the host.
    """

    arguments: list[Port | None]
    results: list[Value]
    result_ports: list[Port]
    assertions: list[Value] = field(default_factory=list)
    entry_checks: list[EntryCheck] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    #: Those of `reasons` that a plain engine would not have.
    avoidable: frozenset[str] = frozenset()
    #: Whether the guards are placed.
    guarded: bool = False
    #: The tensors whose memory the constants point into.
    weights: list[torch.Tensor] = field(default_factory=list)
    #: What the engine has to be told for this program, when it compiles it and when it loads it.
    settings: tuple[tuple[str, Any], ...] = ()
    caches: list[Caches] = field(default_factory=list)
    #: How many linear layers compute only a few picked rows, and their share of all the weights.
    picked: tuple[int, float] | None = None
    padding: Padding | None = None
    #: The layers whose inputs a further result measures, each with whether it clips them.
    gauges: Sequence[tuple[str, bool]] = ()

    def values(self) -> list[Value]:
        return in_order([*self.results, *self.assertions])

    def inputs(self) -> list[tuple[Value, Port]]:
        """The arguments that the engine needs, in the order in which it takes them."""
        found = {v.attrs["position"]: v for v in self.values() if v.op == "input"}
        return [(found[i], port) for i, port in enumerate(self.arguments) if i in found and port]

    def shared(self) -> list[Value]:
        """The weights that the engine takes as further inputs, in that order."""
        return [value for value in self.values() if value.op == "shared"]

    def size_of(self, op: str) -> int:
        """The bytes of its "constant" or its "shared" values."""
        values: list[Any] = [value for value in self.values() if value.op == op]
        return sum(
            v.attrs["array"].nbytes if op == "constant" else 4 * math.prod(v.shape) for v in values
        )

    def users(self) -> dict[Value, list[Value | None]]:
        """None stands for the caller."""
        users: dict[Value, list[Value | None]] = {value: [] for value in self.values()}
        for value in users:
            for source in value.inputs:
                users[source].append(value)
        for result in self.results:
            users[result].append(None)
        return users

    def rewrite(self, replacement: Callable[[Value], Value | None]) -> None:
        """Visit each value after its inputs, and put what `replacement` returns in its place.

        The replacement may use the value that it replaces.
        """
        replaced: dict[Value, Value] = {}
        for value in self.values():
            value.inputs = tuple(replaced.get(source, source) for source in value.inputs)
            new = replacement(value)
            if new is not None and new is not value:
                credit(new, value.origins)
                replaced[value] = new
        self.results = [replaced.get(value, value) for value in self.results]
        self.assertions = [replaced.get(value, value) for value in self.assertions]
        if replaced and not all(port is None or port.is_fixed for port in self.arguments):
            self._move_sizes()

    def _move_sizes(self) -> None:
        """A size that nothing uses yet may be read off a value that is gone. A later pass that used
        it would have the engine compute that value too."""
        values = self.values()
        known = set(values)
        for value in values:
            for axis, size in enumerate(value.shape):
                if isinstance(size, Value) and size not in known and size.op != "input":
                    size.op, size.inputs, size.attrs = "dim", (value,), {"axis": axis}
                    known.add(size)

    def add_gauges(self, sums: Value, gauges: Sequence[tuple[str, bool]]) -> None:
        """Their result is the last but for the flags."""
        place = len(self.results) - bool(self.reasons)
        self.results.insert(place, sums)
        self.result_ports.insert(place, Port(torch.float32, sums.shape, (0, 1)))
        self.gauges = gauges

    def add_flags(self, flags: Sequence[tuple[Value, str]]) -> None:
        """Each is a number that is 0 if the call must be declined, with the reason."""
        if not flags:
            return
        earlier = [self.results.pop()] if self.reasons else []
        self.reasons += [reason for _, reason in flags]
        self.results.append(concat([*earlier, *(reshape(flag, [1]) for flag, _ in flags)], 0))
        port = Port(torch.int32, (len(self.reasons),), (0,))
        self.result_ports[len(self.results) - 1 :] = [port]
