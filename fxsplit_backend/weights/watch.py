"""Finds, for each call, the binding whose frozen weights equal the call's weights.

One Dynamo graph serves every instance of a class, so a piece has a binding for each instance. New
bindings take a weight that keeps changing as an input, until it settles.
"""

import logging
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fxsplit_backend._torch.tracing import without_modes
from fxsplit_backend.locks import ForkSafeLock
from fxsplit_backend.weights.binding import WeightBinding
from fxsplit_backend.weights.notes import WeightNotes
from fxsplit_backend.weights.snapshot import Snapshot

#: A weight counts as changing after two changes within this many calls, and has settled if it is
#: still for as many. The number doubles with each change and review, which keeps lowering rare.
_FIRST_PATIENCE, _MAX_PATIENCE = 64, 16384
#: After this many short-lived bindings in a row, all weights count as changing.
_MAX_STREAK = 3
#: Past this many live instances, further ones share one lowering that takes weights as inputs.
_MAX_INSTANCES = 128

_log = logging.getLogger("fxsplit_backend.runtime.weights")  # The name that the docs give.


class WeightWatch:
    """It alone holds its bindings, and drops one when its weights change or are freed.

    Of the positions in `weights`, those in `tables` are never frozen.
    """

    def __init__(self, weights: Iterable[int], tables: Iterable[int], notes: WeightNotes) -> None:
        self._all = frozenset(weights)
        self._weights = self._all.difference(tables)
        self._notes = notes
        self._lock = ForkSafeLock()
        self._live: list[WeightBinding] = []
        #: Of each binding whose weights were freed: its storages, `ids`, calls and streak.
        self._orphans: list[tuple[dict[int, weakref.ref[Any]], list[int], int, int]] = []
        self._unfrozen: WeightBinding | None = None
        self._changing: set[int] = set()
        self._under_review: dict[int, Snapshot] = {}
        self._review_in = self._patience = _FIRST_PATIENCE

    def bind(self, args: Sequence[Any]) -> tuple[WeightBinding, object]:
        """The binding for this call, and what to keep for as long as its weights are read."""
        while True:
            binding = self._fitting(args)
            if binding is None or self._is_review_due(binding):
                with without_modes(), self._lock():
                    binding = self._add(args)
            if (held := binding.hold()) is not None and not binding.was_overwritten(args):
                binding.calls += 1
                self._notes.tell(binding.doubts or self._any_doubts(), binding.not_frozen, args)
                return binding, held

    def _any_doubts(self) -> dict[int, str]:
        """So that a call of one instance does not erase the note about another."""
        for binding in tuple(self._live):
            if binding.doubts:
                return binding.doubts
        return {}

    def _is_review_due(self, binding: WeightBinding) -> bool:
        if not (self._changing and binding.not_frozen):
            return False
        self._review_in -= 1
        return self._review_in < 0

    def _fitting(self, args: Sequence[Any]) -> WeightBinding | None:
        for binding in tuple(self._live):
            if binding.fits(args):
                return binding
        return self._unfrozen if self._freezes_no_more() else None

    def _freezes_no_more(self) -> bool:
        return len(self._changing) == len(self._weights) or len(self._live) >= _MAX_INSTANCES

    def _add(self, args: Sequence[Any]) -> WeightBinding:
        fitting = self._fitting(args)
        if fitting is not None and not (self._review_in < 0 and self._review(args)):
            return fitting
        streak = 0 if fitting is None else 1
        own = fitting or next((b for b in tuple(self._live) if b.was_made_for(args)), None)
        if own is not None:
            if fitting is None:
                if not (changed := own.compare(args)):
                    return own
                streak = self._note_change(changed, own.calls, own.streak)
            self._drop(own)
        is_a_change = own is not None
        while self._orphans:
            storages, ids, calls, earlier = self._orphans.pop()
            freed = {position for position, ref in storages.items() if ref() is None}
            streak = max(streak, self._note_change(freed, calls, earlier))
            is_a_change |= len(freed) < len(storages) or ids == [id(args[i]) for i in storages]
        frozen = {} if self._freezes_no_more() else self._freeze(args)
        inputs = {i: self._why_an_input(i, args[i]) for i in self._weights.difference(frozen)}
        if not frozen:
            self._unfrozen = self._unfrozen or WeightBinding({}, inputs, args, self._all)
            self._unfrozen.is_a_change |= is_a_change
            return self._unfrozen
        me = weakref.ref(self)
        binding = WeightBinding(
            frozen, inputs, args, self._all, streak, lambda dead: WeightWatch._orphan(me(), dead)
        )
        binding.is_a_change = is_a_change
        self._live.append(binding)
        return binding

    def _why_an_input(self, position: int, weight: torch.Tensor) -> str:
        if not is_plain(weight):
            return "it is not a plain tensor"
        if position in self._changing:
            return "it keeps changing"
        return f"{_MAX_INSTANCES} other instances of the model have engines of their own"

    def _note_change(self, changed: set[int], calls: int, streak: int) -> int:
        """A binding ends. Returns the streak of the one to come."""
        quickly = streak > 0 and calls < self._patience
        self._patience = min(2 * self._patience, _MAX_PATIENCE)
        if not quickly:
            return 1
        self._changing |= changed if streak < _MAX_STREAK else self._weights
        self._review_in = self._patience
        owner = self._notes.owner
        _log.info("%s takes %d changing weight(s) as inputs", owner, len(self._changing))
        return streak + 1

    def _review(self, args: Sequence[Any]) -> bool:
        """Whether any changing weight is as it was at the last review."""
        settled = {i for i, earlier in self._under_review.items() if earlier.equals(args[i])}
        self._changing -= settled
        self._review_in = self._patience = min(2 * self._patience, _MAX_PATIENCE)
        self._under_review = _snapshots(self._changing, args)
        return bool(settled)

    def _freeze(self, args: Sequence[Any]) -> dict[int, Snapshot]:
        positions = sorted(self._weights - self._changing)
        self._changing.update(i for i in positions if not is_plain(args[i]))
        return _snapshots(positions, args)

    def _drop(self, binding: WeightBinding) -> bool:
        try:
            self._live.remove(binding)
        except ValueError:
            return False
        return True

    @staticmethod
    def _orphan(watch: "WeightWatch | None", binding: WeightBinding) -> None:
        """Drops a binding, and so its engine, as soon as one of its weights is freed."""
        if watch is not None and watch._drop(binding):
            watch._orphans.append((binding.storages, binding.ids, binding.calls, binding.streak))


def is_plain(weight: torch.Tensor) -> bool:
    is_dense = weight.layout is torch.strided and not (weight.is_nested or weight.is_quantized)
    return type(weight) in (torch.Tensor, torch.nn.Parameter) and is_dense and not weight.is_meta


def _snapshots(positions: Iterable[int], args: Sequence[Any]) -> dict[int, Snapshot]:
    return {i: Snapshot(args[i]) for i in positions if is_plain(args[i])}
