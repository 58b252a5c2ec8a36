"""One set of frozen weights, and the test of whether a call still has them."""

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.graph.arguments import picker
from fxsplit_backend.weights.snapshot import Snapshots, Unwatchable, same_bits

#: A weight that has moved this often, and on half of all calls, costs too much to compare.
_MANY_MOVES = 16

_address = _torch.address
_version = operator.attrgetter("_version")


class WeightBinding:
    """Snapshots by argument position. `inputs` picks the other arguments, which an engine takes.

    `streak` counts the bindings in a row that made way for this one after only a few calls.
    `on_death` is called when the storage of one of the weights is freed.
    """

    def __init__(
        self,
        frozen: dict[int, torch.Tensor],
        args: Sequence[Any],
        streak: int = 0,
        on_death: Callable[["WeightBinding"], None] = lambda binding: None,
    ) -> None:
        self.frozen, self.streak = frozen, streak
        self.inputs = picker([i for i in range(len(args)) if i not in frozen])
        self.calls = 0
        self._moves: Counter[int] = Counter()
        self._weights = picker(list(frozen))
        # A write that was under way when the snapshot was taken shows only in the version.
        self._versioned = [i for i in frozen if not args[i].is_inference()]
        self._with_versions = picker(self._versioned)
        self._versions = [args[i]._version for i in self._versioned]
        self._on_death = on_death
        self._watch(args)

    def _watch(self, args: Sequence[Any]) -> None:
        me, on_death = weakref.ref(self), self._on_death

        def died(_storage: Any) -> None:
            if (binding := me()) is not None:
                on_death(binding)

        self.storages = {i: weakref.ref(args[i].untyped_storage(), died) for i in self.frozen}
        # Not weak references, which torch.utils.swap_tensors forbids.
        self._ids = list(map(id, self._weights(args)))
        self._addresses = list(map(_address, self.frozen.values()))

    def fits(self, args: Sequence[Any]) -> bool:
        weights = self._weights(args)
        return (
            _address(weights[-1]) == self._addresses[-1]  # The quick way past other instances.
            and list(map(_address, weights)) == self._addresses
            and list(map(_version, self._with_versions(args))) == self._versions
        )

    def was_made_for(self, args: Sequence[Any]) -> bool:
        """Whether the call's weights are the same tensors or storages, whatever they hold now."""
        return list(map(id, self._weights(args))) == self._ids or all(
            ref() is args[i].untyped_storage()
            and args[i].storage_offset() == self.frozen[i].storage_offset()
            for i, ref in self.storages.items()
        )

    def catch_up(self, args: Sequence[Any], snapshots: Snapshots) -> set[int]:
        """The weights that changed. `data_ptr()` and `torch.save` move one without writing it."""
        versions = zip(self._versioned, self._versions, strict=True)
        changed = {i for i, seen in versions if args[i]._version != seen}
        moved = {}
        for position, kept in self.frozen.items():
            if position in changed or _address(args[position]) == _address(kept):
                continue
            self._moves[position] += 1
            try:
                moved[position] = fresh = snapshots.take(args[position])
            except Unwatchable:
                changed.add(position)
                continue
            if self._moves[position] > max(_MANY_MOVES, self.calls / 2):
                self.calls, self.streak = 0, max(self.streak, 1)  # It counts as changing.
                changed.add(position)
            elif not same_bits(fresh, kept):
                changed.add(position)
        if not changed:
            self.frozen = {**self.frozen, **moved}
            self._watch(args)
        return changed

    def with_own_weights(self, args: Sequence[Any]) -> list[Any]:
        """`args` for a check: an operator that takes a pointer to a weight moves only a clone."""
        frozen = self.frozen
        return [_torch.lazy_clone(frozen[i]) if i in frozen else a for i, a in enumerate(args)]
