"""Finds, for each call, the binding whose frozen weights equal the call's weights.

One Dynamo graph serves every instance of a class, so a piece has a binding for each instance. New
bindings take a weight that keeps changing as an input, until it settles.
"""

import contextlib
import logging
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.errors import warn
from fxsplit_backend.locks import ForkSafeLock
from fxsplit_backend.weights.binding import WeightBinding
from fxsplit_backend.weights.snapshot import Snapshots, Unwatchable

#: A weight counts as changing after two changes within this many calls, and has settled if it is
#: still for as many. The number doubles with each change and review, which keeps lowering rare.
_FIRST_PATIENCE, _MAX_PATIENCE = 64, 16384
#: After this many short-lived bindings in a row, all weights count as changing.
_MAX_STREAK = 3
#: Past this many live instances, further ones share one lowering that takes weights as inputs.
_MAX_INSTANCES = 128
#: Unwatchable weights that add up to less are not worth a warning.
_NOTABLE_BYTES = 1e6

_log = logging.getLogger("fxsplit_backend.runtime.weights")  # The name that the docs give.


class WeightWatch:
    """It alone holds its bindings, and drops one when its weights change or are freed."""

    def __init__(self, weights: Iterable[int]) -> None:
        self._weights = frozenset(weights)
        self._lock = ForkSafeLock()
        self._live: list[WeightBinding] = []
        #: Of each binding whose weights were freed: the positions of those, its calls, its streak.
        self._orphans: list[tuple[dict[int, weakref.ref[Any]], int, int]] = []
        self._unfrozen: WeightBinding | None = None
        self._changing: set[int] = set()
        self._under_review: dict[int, torch.Tensor] = {}
        self._review_in = self._patience = _FIRST_PATIENCE
        self._warned = False
        self._owner = ""

    def find(self, args: Sequence[Any]) -> WeightBinding | None:
        """The binding for this call, or None if `add` has to look closer."""
        binding = self._fitting(args)
        if binding is not None:
            binding.calls += 1
            if self._changing and len(binding.frozen) < len(self._weights):
                self._review_in -= 1
                if self._review_in < 0:
                    return None
        return binding

    def _fitting(self, args: Sequence[Any]) -> WeightBinding | None:
        for binding in tuple(self._live):
            if binding.fits(args):
                return binding
        return self._unfrozen if self._freezes_no_more() else None

    def _freezes_no_more(self) -> bool:
        return len(self._changing) == len(self._weights) or len(self._live) >= _MAX_INSTANCES

    def add(self, args: Sequence[Any], snapshots: Snapshots, owner: str) -> WeightBinding:
        """`owner` is the piece's name in messages."""
        with self._lock():
            self._owner = owner
            return self._add(args, snapshots)

    def _add(self, args: Sequence[Any], snapshots: Snapshots) -> WeightBinding:
        fitting = self._fitting(args)
        if fitting is not None and not (self._review_in < 0 and self._review(args, snapshots)):
            return fitting
        streak = 0 if fitting is None else 1
        own = fitting or next((b for b in tuple(self._live) if b.was_made_for(args)), None)
        if own is not None:
            if fitting is None:
                if not (changed := own.catch_up(args, snapshots)):
                    return own
                streak = self._note_change(changed, own.calls, own.streak)
            self._drop(own)
        while self._orphans:
            storages, calls, earlier = self._orphans.pop()
            freed = {position for position, ref in storages.items() if ref() is None}
            streak = max(streak, self._note_change(freed, calls, earlier))
        frozen = {} if self._freezes_no_more() else self._freeze(args, snapshots)
        if not frozen:
            self._unfrozen = self._unfrozen or WeightBinding({}, args)
            return self._unfrozen
        me = weakref.ref(self)
        binding = WeightBinding(frozen, args, streak, lambda dead: WeightWatch._orphan(me(), dead))
        self._live.append(binding)
        return binding

    def _note_change(self, changed: set[int], calls: int, streak: int) -> int:
        """A binding ends. Returns the streak of the one to come."""
        quickly = streak > 0 and calls < self._patience
        self._patience = min(2 * self._patience, _MAX_PATIENCE)
        if not quickly:
            return 1
        self._changing |= changed if streak < _MAX_STREAK else self._weights
        self._review_in = self._patience
        _log.info("%s takes %d changing weight(s) as inputs", self._owner, len(self._changing))
        return streak + 1

    def _review(self, args: Sequence[Any], snapshots: Snapshots) -> bool:
        """Whether any changing weight has been still since the last review."""
        earlier, self._under_review = self._under_review, {}
        settled = {i for i in earlier if _torch.address(args[i]) == _torch.address(earlier[i])}
        self._changing -= settled
        self._review_in = self._patience = min(2 * self._patience, _MAX_PATIENCE)
        for position in self._changing:
            with contextlib.suppress(Unwatchable):
                self._under_review[position] = snapshots.take(args[position])
        return bool(settled)

    def _freeze(self, args: Sequence[Any], snapshots: Snapshots) -> dict[int, torch.Tensor]:
        frozen, obstacles = {}, []
        for position in sorted(self._weights - self._changing):
            try:
                frozen[position] = snapshots.take(args[position])
            except Unwatchable as obstacle:
                self._changing.add(position)
                obstacles.append((args[position].nbytes, str(obstacle)))
        size = sum(nbytes for nbytes, _ in obstacles)
        if size >= _NOTABLE_BYTES and not self._warned:
            self._warned = True
            warn(
                f"{self._owner} takes {len(obstacles)} weight(s) of {size / 1e6:.0f} MB as "
                f"inputs, which is slower than freezing them. Of the largest: {max(obstacles)[1]}. "
                "Give the model its own copy (p.data = p.data.clone()), or accept the cost with "
                "freeze_weights=False."
            )
        return frozen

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
            watch._orphans.append((binding.storages, binding.calls, binding.streak))
