"""What a weight held when it was frozen, and whether it holds that still.

A digest of its contents decides. The mark on its storage spares us the digest: while that stays on,
nothing has asked for a pointer to write through.
"""

import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from fxsplit_backend._torch import marks, memory
from fxsplit_backend.weights import exposure

#: A new mark misses an operator that has its pointer already, and nothing need show that one is
#: running. So beside other threads a mark counts only once it has been on for this long.
SETTLING_SECONDS = 1.0

#: Why a weight is compared, besides the reasons in `exposure`. The first soon passes.
SETTLING = "its mark is new"
TOUCHED = "something keeps asking for a pointer to write it through"
BYPASSED = "it has been written through a pointer that torch does not know of"
NO_MARKS = "this torch cannot mark a storage, as 2.13 and later can"
_UNKNOWN = "it has holders, which have not been searched"


class Stamp(NamedTuple):
    """Changes when a pointer is taken, and when an operator that writes this tensor ends."""

    epoch: int | None
    version: int | None


class Snapshot:
    """`value` is on the weight's own memory, so read it only while holding `storage()`, and if
    that `is_in_place`."""

    def __init__(self, weight: Tensor) -> None:
        storage = weight.untyped_storage()
        self.storage, self.mark = weakref.ref(storage), marks.mark_of(storage)
        self.value, self._extent = memory.borrow(weight), memory.extent(storage)
        #: The stamp under which the contents need no comparing, or else why they do.
        self.trusted: Stamp | None = None
        self.doubt: str | None = SETTLING
        self._lasting_doubt = exposure.foreign_memory(weight) if self.mark else NO_MARKS
        self._doubted_since: int | None = None
        self._has_searched = False
        #: How many holders it had when a search found an alias among them.
        self._aliased_with: int | None = None
        self.stamp(weight)
        self.digest = _digest(self.value) if self._is_of(weight) else None

    def _is_of(self, weight: Tensor) -> bool:
        same_storage = weight.untyped_storage() is self.storage()
        return same_storage and memory.address(weight) == memory.address(self.value)

    def equals(self, weight: Tensor) -> bool:
        """This reads all of it."""
        return self._is_of(weight) and self.is_intact()

    def is_in_place(self) -> bool:
        """A storage that is resized, or moved to shared memory, frees the memory that it had."""
        return (storage := self.storage()) is not None and memory.extent(storage) == self._extent

    def is_intact(self) -> bool:
        _held = self.storage()
        return self.is_in_place() and _digest(self.value) == self.digest

    def stamp(self, weight: Tensor) -> Stamp:
        """Puts the mark on, where that is safe and of use."""
        epoch = None
        if self.mark is not None and not self._lasting_doubt and self._is_of(weight):
            self.mark.put_on()
            epoch = self.mark.epoch
        return Stamp(epoch, None if weight.is_inference() else memory.version(weight))

    def shows_writes(self, weight: Tensor) -> bool:
        """Whether any write that starts from now on takes the mark off."""
        is_new = self.doubt is SETTLING and not self._lasting_doubt and not exposure.holders(weight)
        return self.trusted is not None or is_new

    def still_has(self, weight: Tensor, stamp: Stamp) -> bool:
        """Whether an earlier stamp holds. Unlike `stamp`, this puts no mark on."""
        mark, is_same = self.mark, stamp.version is None or memory.version(weight) == stamp.version
        return is_same and (not mark or stamp.epoch in (None, mark.is_on() and mark.epoch))

    def _doubt_at(self, weight: Tensor, stamp: Stamp) -> str | None:
        """Why the mark does not vouch for the contents."""
        if self.mark is None or self._lasting_doubt:
            return self._lasting_doubt
        if self.mark.is_bypassed:
            return BYPASSED
        if stamp.epoch is None or _may_be_mid_write(weight, stamp.epoch):
            return SETTLING
        if not (holders := exposure.holders(weight)):
            return None
        if self._aliased_with is not None and holders >= self._aliased_with:
            return exposure.ALIASED
        # A mark that comes off on every call must not cost a search on every call.
        return SETTLING if self._has_searched and _is_recent(stamp.epoch) else _UNKNOWN

    def _searched(self, is_aliased: bool, holders: int) -> str | None:
        self._has_searched, self._aliased_with = True, holders if is_aliased else None
        return exposure.ALIASED if is_aliased else None

    def _conclude(self, stamp: Stamp, doubt: str | None) -> None:
        since = self._doubted_since = (
            (self._doubted_since or time.monotonic_ns()) if doubt else None
        )
        if doubt is SETTLING and since is not None and not _is_recent(since, periods=3):
            doubt = TOUCHED
        self.trusted, self.doubt = None if doubt else stamp, doubt


def changed(snapshots: Mapping[int, Snapshot], args: Sequence[Any]) -> set[int]:
    """The positions whose weights differ from their snapshots. The others earn what trust they can.

    The order matters: a pointer that is taken after the mark takes that off, an earlier one shows
    among the holders, and the writes of one that is gone by then show in the digest.
    """
    stamps = {i: snapshot.stamp(args[i]) for i, snapshot in snapshots.items()}
    suspects = [i for i, snapshot in snapshots.items() if stamps[i] != snapshot.trusted]
    doubts = {i: snapshots[i]._doubt_at(args[i], stamps[i]) for i in suspects}
    if holders := {i: exposure.holders(args[i]) for i in suspects if doubts[i] is _UNKNOWN}:
        for i, found in zip(holders, exposure.aliased([args[i] for i in holders]), strict=True):
            doubts[i] = snapshots[i]._searched(found, holders[i])
    different = {i for i in suspects if not snapshots[i].equals(args[i])}
    for i in set(suspects) - different:
        snapshots[i]._conclude(stamps[i], doubts[i])
    return different


def _is_recent(nanoseconds: int, periods: int = 1) -> bool:
    return time.monotonic_ns() - nanoseconds < periods * SETTLING_SECONDS * 1e9


def _may_be_mid_write(weight: Tensor, since: int) -> bool:
    """On a GPU, reading a weight waits for the kernels that write it."""
    return weight.is_cpu and _is_recent(since) and any(map(_may_write, threading.enumerate()))


def _may_write(thread: threading.Thread) -> bool:
    """fxsplit's own threads never write a weight."""
    return thread.ident != threading.get_ident() and not thread.name.startswith("fxsplit-")


def _digest(tensor: Tensor) -> bytes:
    """Of the memory from its first element to its last."""
    return xxhash.xxh3_128(memory.span_on_the_cpu(tensor)).digest()
