"""Chooses, for each call, the lowering whose frozen weights equal the call's weights.

One Dynamo graph serves every instance of a class, so a piece has a variant for each instance.
"""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.errors import warn
from fxsplit_backend.runtime.snapshot import Unwatchable, checkpoint_test, same_bits, snapshot

#: A weight that changes twice within this many calls becomes an input.
_QUICKLY = 100
#: After this many calls, and then four times as many each time, inputs are frozen again.
_FIRST_RETRY = 256
#: Past this many live instances, further ones share one lowering that takes weights as inputs.
_MAX_INSTANCES = 128

_version = operator.attrgetter("_version")


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda args: [args[position] for position in positions]


class Variant:
    """One set of frozen weights, by argument position, and the engine that was lowered for it."""

    def __init__(self, frozen: dict[int, torch.Tensor], args: Sequence[Any], streak: int) -> None:
        self.frozen = frozen
        self.inputs = _picker([i for i in range(len(args)) if i not in frozen])
        self.engine: Callable[..., Any] | None = None
        self.checked = False
        self.calls = 0
        #: How many variants in a row had to make way for this one after only a few calls.
        self.streak = streak
        self.storages: dict[int, weakref.ref[Any]] = {}
        self._weights = _picker(list(frozen))
        # A write that was under way when the snapshot was taken shows only in the version.
        counted = [i for i in frozen if not args[i].is_inference()]
        self._counted = _picker(counted)
        self.versions = {i: _version(args[i]) for i in counted}
        self._versions = list(self.versions.values())
        self.note_addresses()

    def note_addresses(self) -> None:
        self._addresses = list(map(_torch.address, self.frozen.values()))

    def fits(self, args: Sequence[Any]) -> bool:
        weights = self._weights(args)
        if weights and _torch.address(weights[0]) != self._addresses[0]:
            return False  # The quick way past other instances.
        return (
            list(map(_torch.address, weights)) == self._addresses
            and list(map(_version, self._counted(args))) == self._versions
        )


class Variants:
    """`find` is safe in any thread; `add` needs the caller to hold a lock."""

    def __init__(self, weights: Iterable[int], describe: Callable[[], str]) -> None:
        self._weights = frozenset(weights)
        self._describe = describe
        self._restless: frozenset[int] = frozenset()
        self._live: list[Variant] = []
        self._orphans: list[tuple[dict[int, weakref.ref[Any]], int, int]] = []
        self._unfrozen: Variant | None = None
        self._warned = False
        self._retry_in = self._patience = _FIRST_RETRY

    def find(self, args: Sequence[Any]) -> Variant | None:
        if self._restless:
            self._retry_in -= 1
            if self._retry_in < 0:
                return None
        if self._restless == self._weights:
            return self._unfrozen
        for variant in tuple(self._live):
            if variant.fits(args):
                variant.calls += 1
                return variant
        return self._unfrozen if len(self._live) >= _MAX_INSTANCES else None

    def add(self, args: Sequence[Any]) -> Variant:
        """The variant for a call that `find` had none for."""
        restless, streak = set(self._restless), 0
        if restless and self._retry_in < 0:
            self._retry_in = self._patience = self._patience * 4
            restless, streak = set(), 1
            self._orphans.clear()
        else:
            own = next((v for v in self._live if _same_storages(v, args)), None)
            if own is not None:
                changed = self._renew(own, args)
                if not changed:
                    return own
                self._drop(own)
                streak = _judge(changed, own.calls, own.streak, restless, self._weights)
            while self._orphans:
                storages, calls, earlier = self._orphans.pop()
                dead = {position for position, ref in storages.items() if ref() is None}
                streak = max(streak, _judge(dead, calls, earlier, restless, self._weights))
        frozen = self._snapshots(args, restless) if len(self._live) < _MAX_INSTANCES else {}
        if restless != self._restless:
            self._restless, self._live = frozenset(restless), []
        if not frozen:
            self._unfrozen = self._unfrozen or Variant({}, args, 0)
            return self._unfrozen
        variant = Variant(frozen, args, streak)
        on_death = _orphan_callback(weakref.ref(self), weakref.ref(variant))
        variant.storages = {i: weakref.ref(args[i].untyped_storage(), on_death) for i in frozen}
        self._live.append(variant)
        return variant

    def _snapshots(self, args: Sequence[Any], restless: set[int]) -> dict[int, torch.Tensor]:
        """Adds the weights that cannot be watched to `restless`."""
        frozen, obstacles = {}, []
        in_checkpoint = checkpoint_test()
        for position in sorted(self._weights - restless):
            try:
                frozen[position] = snapshot(args[position], in_checkpoint)
            except Unwatchable as obstacle:
                restless.add(position)
                obstacles.append((args[position].nbytes, str(obstacle)))
        megabytes = sum(size for size, _ in obstacles) / 1e6
        if megabytes >= 1 and not self._warned:
            self._warned = True
            warn(
                f"{self._describe()} takes {len(obstacles)} weight(s) of {megabytes:.0f} MB as "
                f"inputs, which is slower than freezing them. Of the largest: {max(obstacles)[1]}. "
                "Give the model its own copy (p.data = p.data.clone()), or accept the cost with "
                "freeze_weights=False."
            )
        return frozen

    def _renew(self, variant: Variant, args: Sequence[Any]) -> set[int]:
        """The weights that changed. `data_ptr()` and `torch.save` move one without writing it."""
        changed = {i for i, seen in variant.versions.items() if _version(args[i]) != seen}
        in_checkpoint = checkpoint_test()
        for position, kept in variant.frozen.items():
            if position in changed or _torch.address(args[position]) == _torch.address(kept):
                continue
            try:
                fresh = snapshot(args[position], in_checkpoint)
            except Unwatchable:
                changed.add(position)
                continue
            if same_bits(fresh, kept):
                variant.frozen[position] = fresh
            else:
                changed.add(position)
        if not changed:
            variant.note_addresses()
        return changed

    def _drop(self, variant: Variant) -> None:
        self._live = [other for other in self._live if other is not variant]


def _same_storages(variant: Variant, args: Sequence[Any]) -> bool:
    return all(
        ref() is args[i].untyped_storage()
        and args[i].storage_offset() == variant.frozen[i].storage_offset()
        for i, ref in variant.storages.items()
    )


def _judge(
    changed: set[int], calls: int, streak: int, restless: set[int], weights: frozenset[int]
) -> int:
    """Add to `restless` what keeps changing. Returns the streak of the variant to come."""
    if streak == 0 or calls >= _QUICKLY:
        return 1
    restless.update(changed if streak < 3 else weights)
    return streak + 1


def _orphan_callback(
    owner: weakref.ref[Variants], variant: weakref.ref[Variant]
) -> Callable[[Any], None]:
    """Frees an engine as soon as one of its weights is replaced or its model is deleted."""

    def on_death(_storage: Any) -> None:
        variants, orphan = owner(), variant()
        if variants is not None and orphan in variants._live:
            variants._drop(orphan)
            variants._orphans.append((orphan.storages, orphan.calls, orphan.streak))

    return on_death
