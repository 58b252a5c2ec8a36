"""A piece's variants: for each set of weights, its engines in the order in which they are tried."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.graph.values import tensors_of
from fxsplit_backend.ir.program import Padding
from fxsplit_backend.locks import ForkSafeLock
from fxsplit_backend.runtime.core import Call, Core
from fxsplit_backend.targets.build import Engine
from fxsplit_backend.tuning.hot_shapes import HotShapes, Sizes
from fxsplit_backend.tuning.timer import Tally, Turns
from fxsplit_backend.verify.schedule import CheckSchedule


@dataclass(eq=False)
class Variant:
    """An engine, the calls that it serves, and when it is checked."""

    engine: Engine
    #: Its condition: the value that some of a call's changing sizes must have, by their index.
    fixed: tuple[tuple[int, int], ...]
    #: None if no call after the first is checked.
    checks: CheckSchedule | None
    #: Whether a call has passed the first check.
    has_passed: bool = False
    #: Whether it is in float32 only until there are calls to choose a precision by.
    is_provisional: bool = False
    #: How many calls were no good for that. Each makes the next try rarer.
    failed_searches: int = 0
    #: While it is timed against the general engine, it serves only in its turns.
    timing: tuple[Turns[float], Tally] | None = None

    @staticmethod
    def of(core: Core, engine: Engine, checks: CheckSchedule | None, **state: Any) -> "Variant":
        """Reads the condition off the engine's `Spec`."""
        spec, sizes = engine.spec, core.sizes
        batches = [(i, 1) for i, size in enumerate(sizes.places) if size in sizes.batches]
        fixed = [*enumerate(spec.sizes)] or (batches if spec.is_single else [])
        return Variant(engine, tuple(fixed), checks, **state)

    @property
    def is_packed(self) -> bool:
        return bool(self.engine.spec.packed)

    def holds(self, sizes: Sizes) -> bool:
        for index, size in self.fixed:
            if sizes[index] != size:
                return False
        timing = self.timing
        return timing is None or timing[0].is_challengers


@dataclass(eq=False)
class Table:
    """The variants for one set of weights, with the most general last.

    Only builders write it, by replacing the tuple. One holds `lock` while it builds for it, so only
    the calls that wait for these weights are held up.
    """

    #: Whether an engine that is gone has served this model, with these weights or earlier ones.
    had_an_engine: bool
    variants: tuple[Variant, ...] = ()
    #: The arguments, by position and without weights, on which a mix was past its tolerance.
    too_hard: dict[int, Any] = field(default_factory=dict)
    #: Whether building has failed in the background, so that the next try is inside a call.
    needs_a_call: bool = False
    hot_shapes: HotShapes = field(default_factory=HotShapes)
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)
    #: The tables of all pieces and graphs that have the same weights, and its kind of job there.
    peers: "weakref.WeakSet[Table] | None" = None
    job: Hashable = None
    #: An engine for fixed shapes is evicted at most once.
    may_be_evicted: bool = False
    #: What the general engine knows of padding; how many calls had any; and whether an engine for
    #: the other kind of call has been tried.
    padding: Padding | None = None
    padded_calls: int = 0
    has_tried_both: bool = False

    def is_padded(self, call: Call) -> bool:
        return self.padding is not None and self.padding.is_in(call.binding.inputs(call.inputs))

    def find(self, call: Call) -> Variant | None:
        """The general engine serves a call with padding or without, and any other only one kind."""
        *others, general = self.variants or (None,)
        packs = bool(others and self.padding and self.padding.can_pack) and self.is_padded(call)
        for variant in others:
            if variant.is_packed == packs and variant.holds(call.sizes):
                return variant
        return general if general and general.holds(call.sizes) else None

    @property
    def general(self) -> Variant | None:
        return next(reversed(self.variants), None)

    @property
    def has_served(self) -> bool:
        return self.had_an_engine or any(variant.has_passed for variant in self.variants)

    def start_with(self, *variants: Variant) -> None:
        """Replaces all variants, since those for hot shapes derive from the general one."""
        self.had_an_engine, self.variants, self.hot_shapes = self.has_served, variants, HotShapes()
        self.has_tried_both = False
        if variants:
            self.padding = variants[-1].engine.padding or self.padding

    def make_room(self, core: Core, call: Call) -> int:
        """Evicts the engines that a new one replaces. Returns how many others copy its weights.

        Dynamo keeps a model's first graph for good, although it seldom runs again once the shapes
        have changed. A model is known by its largest frozen weight, and a job by its ranks.
        """
        if not (frozen := call.binding.frozen):
            return 0
        graph, is_general = core.module.graph, bool(core.sizes.places)
        inputs = [n for i, n in enumerate(graph.find_nodes(op="placeholder")) if i not in frozen]
        ends = [t for n in (*inputs, *graph.output_node().all_input_nodes) for t in tensors_of(n)]
        model = core.target.name, _torch.address(max(frozen.values(), key=torch.Tensor.numel))
        with _lock():
            self.may_be_evicted |= self.peers is None and not is_general
            self.job = tuple((tensor.dtype, tensor.dim()) for tensor in ends if tensor.dim() > 1)
            self.peers = _by_model.setdefault(model, weakref.WeakSet())
            self.peers.add(self)
            copies = [t for t in self.peers if (v := t.general) and v.engine.copies_weights]
        replaced = [t for t in copies if is_general and t.may_be_evicted and t.job == self.job]
        for table in replaced:
            table.may_be_evicted = False
            table.start_with()
        return len({*copies} - {*replaced, self})


_by_model = weakref.WeakValueDictionary[Hashable, weakref.WeakSet[Table]]()
_lock = ForkSafeLock()
