"""Holds the engines of one piece, and is the only place that frees them.

An engine goes when its weights do, when its piece moves to the host, or when a general engine
replaces it. Dynamo keeps a model's first graph for good, although it seldom runs again once the
shapes have changed, and its engine has packed a copy of the weights.
"""

import enum
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import SYMBOLIC, tensors_of, value_of
from fxsplit_backend.locks import ForkSafeLock
from fxsplit_backend.target import Spec, Target
from fxsplit_backend.targets.build import Engine, Example


class State(enum.Enum):
    """Of a piece, for one set of weights."""

    UNBUILT = enum.auto()
    #: Its engine has not yet passed a call, or has since differed from the host.
    CHECKING = enum.auto()
    SERVING = enum.auto()
    ON_HOST = enum.auto()


@dataclass(frozen=True)
class Footprint:
    """Engines with one `model` hold the same weights, and with one `ranks` do the same job."""

    model: Hashable
    ranks: Hashable
    has_fixed_shapes: bool

    @staticmethod
    def of(example: Example, target: Target) -> "Footprint | None":
        """A model is known by its largest frozen weight. Without one there is no footprint."""
        if not example.frozen:
            return None
        graph = example.module.graph
        placeholders = graph.find_nodes(op="placeholder")
        inputs = [node for i, node in enumerate(placeholders) if i not in example.frozen]
        ends = [t for n in (*inputs, *graph.output_node().all_input_nodes) for t in tensors_of(n)]
        sizes = [*map(value_of, inputs), *(size for tensor in ends for size in tensor.shape)]
        largest = max(example.frozen.values(), key=torch.Tensor.numel)
        return Footprint(
            model=(target.name, _torch.address(largest)),
            ranks=tuple((tensor.dtype, tensor.dim()) for tensor in ends if tensor.dim() > 1),
            has_fixed_shapes=not any(isinstance(size, SYMBOLIC) for size in sizes),
        )


@dataclass(eq=False)
class Slot:
    """`lock` is held while the state changes, so only calls with the same weights wait for it."""

    state: State = State.UNBUILT
    engine: Engine | None = None
    #: Which of the engine's calls are checked: `verify`'s `CheckSchedule`, or None if none is.
    occasions: Any = None
    #: Engines for single shapes, by `Spec.sizes`, which are faster there.
    fixed: dict[tuple[int, ...], Engine] = field(default_factory=dict)
    footprint: Footprint | None = None
    #: Whether the engine is in float32 only until there are calls to quantize it by.
    is_provisional: bool = False
    #: The spec of an engine that was freed here. If that is needed again, it then stays.
    freed: Spec | None = None
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)


class EngineTable:
    """A slot for each key, which is a set of weights, for as long as someone holds that key."""

    def __init__(self) -> None:
        self._slots: weakref.WeakKeyDictionary[object, Slot] = weakref.WeakKeyDictionary()
        self._is_closed = False
        with _lock():
            _tables.add(self)

    def serving(self, key: object) -> Slot | None:
        """The slot whose engine has passed its checks, if there is one. This takes no lock."""
        slot = self._slots.get(key)
        return slot if slot is not None and slot.state is State.SERVING else None

    def slots(self) -> dict[Any, Slot]:
        with _lock():
            return dict(self._slots)

    def slot(self, key: object) -> Slot:
        with _lock():
            return Slot(State.ON_HOST) if self._is_closed else self._slots.setdefault(key, Slot())

    def discard(self, key: object) -> None:
        with _lock():
            self._slots.pop(key, None)

    def clear(self) -> None:
        """Free every engine, so that the next calls build others."""
        with _lock():
            self._slots.clear()

    def close(self) -> None:
        """Free every engine. From now on the piece is on the host."""
        with _lock():
            self._is_closed = True
            for slot in self._slots.values():
                slot.state = State.ON_HOST
            self._slots.clear()

    def _make_room(self, new: Footprint) -> int:
        kept = 0
        for key, slot in list(self._slots.items()):
            engine, old = slot.engine, slot.footprint
            if engine is None or old is None or old.model != new.model:
                continue
            replaced = old.ranks == new.ranks and old.has_fixed_shapes and not new.has_fixed_shapes
            notable = engine.copies_weights
            if replaced and notable and slot.freed is None:
                self._slots[key] = Slot(freed=engine.spec)  # A call under way keeps the old slot.
            else:
                kept += notable
        return kept


def make_room(new: Footprint | None) -> int:
    """Have all tables free the engines that a new one replaces. Returns how many are left that have
    copied its weights."""
    with _lock():
        return 0 if new is None else sum(table._make_room(new) for table in _tables)


_tables: weakref.WeakSet[EngineTable] = weakref.WeakSet()
#: For adding and removing slots, and never held while an engine is built or runs.
_lock = ForkSafeLock()
