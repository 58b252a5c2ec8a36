"""One set of frozen weights, and the test of whether a call still has them."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from fxsplit_backend import _torch
from fxsplit_backend._torch import marks, pins
from fxsplit_backend.graph.arguments import picker
from fxsplit_backend.weights.samples import Samples
from fxsplit_backend.weights.snapshot import SETTLING, Snapshot, Stamp, changed

_address = _torch.address
_version = operator.attrgetter("_version")


class WeightBinding:
    """Snapshots by argument position. `weights` has the positions of all weights, and `not_frozen`
    the reason for each that an engine would rather have had frozen.

    `streak` counts the bindings in a row that made way for this one after only a few calls.
    `on_death` is called when the storage of one of the weights is freed.
    """

    def __init__(
        self,
        snapshots: dict[int, Snapshot],
        not_frozen: dict[int, str],
        args: Sequence[Any],
        weights: Collection[int],
        streak: int = 0,
        on_death: Callable[["WeightBinding"], None] = lambda binding: None,
    ) -> None:
        self._snapshots, self.not_frozen = snapshots, not_frozen
        self.streak, self.calls = streak, 0
        #: Whether it follows another of the same model. One with all new tensors is a new model.
        self.is_a_change = False
        #: These do not keep their memory alive: see `hold`.
        self.frozen = {i: snapshot.value for i, snapshot in snapshots.items()}
        #: The weights that are known to have changed. Once there is one, no call fits.
        self.stale: set[int] = set()
        #: Why each call compares a weight, by position, for those of which that will last.
        self.doubts: dict[int, str] = {}
        others = [i for i in range(len(args)) if i not in snapshots]
        self._others, self._weights = picker(others), picker(list(snapshots))
        self._unfrozen = [place for place, i in enumerate(others) if i in weights]
        # Not weak references, which torch.utils.swap_tensors forbids.
        self.ids = list(map(id, self._weights(args)))
        self._addresses = list(map(_address, self.frozen.values()))
        self._trust = _Trust(snapshots)
        me = weakref.ref(self)

        def died(_storage: Any) -> None:
            if (binding := me()) is not None:
                on_death(binding)

        self.storages = {i: snapshot.storage for i, snapshot in snapshots.items()}
        alive = [ref() for ref in self.storages.values()]
        self._references = tuple(self.storages.values())
        self._callbacks = [weakref.ref(storage, died) for storage in alive if storage is not None]
        self._samples = Samples({i: s.value for i, s in snapshots.items() if s.is_in_place()})

    @property
    def contents(self) -> Hashable:
        """Equal for bindings of equal weights, in any process."""
        return tuple((i, snapshot.digest) for i, snapshot in self._snapshots.items())

    def hold(self) -> list[Any] | None:
        """The storages, to keep during a call, since another thread may assign `weight.data`.

        An engine that kept them itself would never be freed. None if one is gone already.
        """
        storages = list(map(operator.call, self._references))
        return None if None in storages else storages

    @property
    def can_be_pinned(self) -> bool:
        """Whether `pinned` can protect the weights' memory: see `pins.can_pin`."""
        return all(map(pins.can_pin, self.hold() or ()))

    @contextlib.contextmanager
    def pinned(self) -> Iterator[bool]:
        """Keeps `frozen` readable beside the user's program, which may resize or move a storage.

        Yields False if the weights are gone or have moved, or unless they `can_be_pinned`. Enter it
        in the thread of a call. Any thread may leave it. The contents may still change.
        """
        with contextlib.ExitStack() as stack:
            held = self.hold()
            if is_readable := held is not None and self.is_in_place() and self.can_be_pinned:
                for storage in held or ():
                    stack.enter_context(pins.pinned(storage))
            yield is_readable

    def inputs(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments that an engine takes. Weights among them are held, for the same reason."""
        if not self._unfrozen:
            return self._others(args)
        inputs = list(self._others(args))
        for place in self._unfrozen:
            inputs[place] = inputs[place].detach()
        return inputs

    def fits(self, args: Sequence[Any]) -> bool:
        weights, trust = self._weights(args), self._trust
        if (
            _address(weights[-1]) != self._addresses[-1]  # The quick way past other instances.
            or list(map(_address, weights)) != self._addresses
            or self.stale
        ):
            return False
        if not trust.holds(args):
            return not self.compare(args)
        return not trust.others or not self._compare(trust.others, args)

    def was_overwritten(self, args: Sequence[Any]) -> bool:
        """Whether the samples show a write. For a call that `fits`, while it has the `hold`."""
        if not (different := self._samples.changed()):
            return False
        self.stale |= different
        return self.was_bypassed(args)

    def was_made_for(self, args: Sequence[Any]) -> bool:
        """Whether the call's weights are the same tensors or storages, whatever they hold now."""
        return list(map(id, self._weights(args))) == self.ids or all(
            ref() is args[i].untyped_storage()
            and args[i].storage_offset() == self.frozen[i].storage_offset()
            for i, ref in self.storages.items()
        )

    def compare(self, args: Sequence[Any]) -> set[int]:
        """The weights that changed. `data_ptr()` and `torch.save` only take a mark off."""
        return self._compare(self._snapshots, args)

    def _compare(self, snapshots: Mapping[int, Snapshot], args: Sequence[Any]) -> set[int]:
        self.stale |= changed(snapshots, args)
        if any(snapshot.trusted != self._trust.stamps.get(i) for i, snapshot in snapshots.items()):
            self._trust = _Trust(self._snapshots)
        doubts = ((i, snapshot.doubt) for i, snapshot in self._trust.others.items())
        self.doubts = {i: doubt for i, doubt in doubts if doubt and doubt is not SETTLING}
        return self.stale

    def is_in_place(self) -> bool:
        """Whether `frozen` can be read, for someone who has the `hold` but no call's weights."""
        return all(snapshot.is_in_place() for snapshot in self._snapshots.values())

    def is_intact(self) -> bool:
        """Whether the frozen memory holds what it did, for someone who has no call's weights."""
        return not self.stale and all(snapshot.is_intact() for snapshot in self._snapshots.values())

    def stamps(self, args: Sequence[Any]) -> dict[int, Stamp]:
        return {i: snapshot.stamp(args[i]) for i, snapshot in self._snapshots.items()}

    def was_touched(self, args: Sequence[Any], stamps: Mapping[int, Stamp]) -> bool:
        """Whether a weight may have been written since `stamps`, which makes the binding stale.

        Equal contents would prove nothing: an engine may have read it before it was changed back.
        """
        for i, now in self.stamps(args).items():
            if now.version != stamps[i].version or stamps[i].epoch not in (None, now.epoch):
                self.stale.add(i)
        return bool(self.stale or self.compare(args))

    def shows_writes(self, args: Sequence[Any]) -> bool:
        """Whether the marks would show even a write that is undone again. Ask it inside a call."""
        snapshots = self._snapshots.items()
        return not self.compare(args) and all(s.shows_writes(args[i]) for i, s in snapshots)

    def has_lost_a_stamp(self, args: Sequence[Any], stamps: Mapping[int, Stamp]) -> bool:
        """`was_touched` for any thread at any time: it puts no mark on, and trusts none."""
        are_on = all(s.still_has(args[i], stamps[i]) for i, s in self._snapshots.items())
        return not (are_on and self.is_intact())

    def was_bypassed(self, args: Sequence[Any]) -> bool:
        """Whether a weight changed under its mark. All watchers compare it from then on."""
        for i, snapshot in self._snapshots.items():
            if not snapshot.equals(args[i]):
                self.stale.add(i)
                if snapshot.mark and snapshot.stamp(args[i]) == snapshot.trusted:
                    snapshot.mark.is_bypassed = True
                    snapshot.mark.forget()
        return bool(self.stale)

    def with_own_weights(self, args: Sequence[Any]) -> list[Any]:
        """`args` for a check: an operator that takes a pointer to a weight takes no mark off."""
        inputs = iter(self.inputs(args))
        return [self.frozen[i] if i in self.frozen else next(inputs) for i in range(len(args))]


class _Trust:
    """The quick test for the weights that need no comparing. `others` has the rest."""

    def __init__(self, snapshots: Mapping[int, Snapshot]) -> None:
        self.stamps = {i: stamp for i, s in snapshots.items() if (stamp := s.trusted) is not None}
        self.others = {i: snapshot for i, snapshot in snapshots.items() if i not in self.stamps}
        versions = {i: s.version for i, s in self.stamps.items() if s.version is not None}
        self._with_versions, self._versions = picker(list(versions)), list(versions.values())
        trusted = [mark for i in self.stamps if (mark := snapshots[i].mark)]
        self._still_on = marks.StillOn(trusted, [stamp.epoch for stamp in self.stamps.values()])

    def holds(self, args: Sequence[Any]) -> bool:
        return self._still_on() and list(map(_version, self._with_versions(args))) == self._versions
