"""Checks a trace's guards on each call: all by Dynamo, or most of them by a watch."""

import contextlib
import operator
import weakref
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

from fxsplit_backend._torch import guards
from fxsplit_backend._torch.guards import Guard, Manager
from fxsplit_backend._torch.sources import Values
from fxsplit_backend.frontend.guards import reads
from fxsplit_backend.frontend.guards.kinds import Observer
from fxsplit_backend.frontend.guards.paths import UNKNOWN, Paths
from fxsplit_backend.frontend.guards.watch import Changed, Watch
from fxsplit_backend.frontend.guards.words import complaint_in_words

#: The locals of the frames that `Watches` can be used for. The first is the model.
_WATCHED_LOCALS = ("self", "args", "kwargs")
#: Building the manager of all the guards takes about as long as repeating the reads this often.
_MOST_READINGS = 32
_parts_of = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


def can_be_watched(code: CodeType) -> bool:
    return code.co_varnames == _WATCHED_LOCALS and guards.HAS_DICT_VERSIONS


class Managers:
    """Dynamo's manager of all the guards, and one of those that a watch does not stand in for.

    `distinct` is as in `StoredGuards`. Without a `whole`, the watch's reads decide in its place,
    until they have been repeated so often that it pays to `complete` the managers.
    """

    def __init__(
        self,
        code: CodeType,
        frame: Observer,
        inlined: Mapping[FunctionType, CodeType],
        distinct: Collection[int] | None,
        whole: Manager | None,
    ) -> None:
        self._code, self._guards, self._scope = code, frame.whole, frame.values.scope
        self._distinct, self._whole = distinct or (), whole
        self._others: Manager | None = None
        if distinct is not None:
            self.reads, others = reads.split(frame, distinct)
            self._others = Manager(code, frame.whole, others, frame.values)
        #: Whether the managers can be used, which they cannot after a race with another thread.
        self.is_sound = _has_its_constants(frame, frame.whole.guards if whole else others)
        self._readings, self.lacks_whole = 0, False
        #: The reads that lead to the latest difference. They are repeated first.
        self._suspect: reads.Reads | None = None
        # Dynamo guards the code of a function that it finds by a name, but not that of a method.
        self._methods = [f for f in inlined if f not in frame.guarded_functions]
        self._parts = [p for f in self._methods for p in (inlined[f], *_parts_of(f)[1:])]

    def has_its_code(self) -> bool:
        parts = chain.from_iterable(map(_parts_of, self._methods))
        return all(map(operator.is_, parts, self._parts))

    def check(self, arguments: dict[str, Any], watches: "Watches | None") -> bool:
        whole, others = self._whole, self._others
        if others is None:
            return whole is not None and whole.check(arguments)
        if not others.check(arguments):
            return False
        if watches is not None and watches.is_current(self):
            return whole is None or whole.is_alive
        fits = whole.check(arguments) if whole else self._reads_hold(arguments["self"])
        if fits and watches is not None:
            watches.renew(self, arguments["self"])
        return fits

    def _reads_hold(self, model: Any) -> bool:
        if self._suspect is not None and self._suspect.difference(model) is not None:
            return False
        place = self.reads.difference(model)
        self._suspect = None if place is None else self.reads.leading_to({place})
        self._readings += 1
        self.lacks_whole = self._readings >= _MOST_READINGS
        return place is None

    def complete(self, arguments: dict[str, Any]) -> None:
        """Builds the manager of all the guards, from the arguments of a call that they accept."""
        self._readings, self.lacks_whole = 0, False
        frame = Observer(self._guards, Values(arguments, self._scope))
        with contextlib.suppress(Exception):  # Another thread may be changing the model.
            if reads.split(frame, self._distinct)[0].observes_as(self.reads):
                whole = Manager(self._code, frame.whole, frame.whole.guards, frame.values)
                is_unchanged = self.reads.difference(arguments["self"]) is None
                if is_unchanged and _has_its_constants(frame, frame.whole.guards):
                    self._whole = whole

    def complaint(self, arguments: dict[str, Any], paths: Paths) -> str:
        """Says why `check` has failed, for people to read."""
        if self._whole is None and (place := self.reads.difference(arguments["self"])) is not None:
            source = self.reads.sources.get(place)
            return f"{paths.name(source.name) if source else UNKNOWN} is another object"
        manager = self._whole or self._others
        assert manager is not None
        if not (complaint := manager.complaint(arguments)):
            return "an object that it was traced for is gone"
        return complaint_in_words(complaint, paths)


def _has_its_constants(frame: Observer, guarded: Iterable[Guard]) -> bool:
    """Whether the constants that a manager was built from are still in place.

    A manager trusts the constants of each dict that has not changed since it was built. So it is of
    no use if another thread had changed one of them before that.
    """
    then, now = frame.values, Values(frame.values.arguments, frame.values.scope)
    constants = (g.source for g in guarded if reads.is_immutable(then.known.get(g.source, then)))
    with contextlib.suppress(Exception):  # A source may be any property.
        return all(reads.same(now[source], then[source]) for source in constants)
    return False


class Watches:
    """Those of one model, for each of its traces. They keep its parts alive, so it owns them."""

    def __init__(self) -> None:
        self._watches = weakref.WeakKeyDictionary[Managers, Watch]()
        self._unwatched = weakref.WeakKeyDictionary[Managers, int]()

    def is_current(self, managers: Managers) -> bool:
        if (watch := self._watches.get(managers)) is None:
            return False
        if not watch.is_current():
            self._watches.clear()  # The others may hold what the model has let go of.
            return False
        if self._unwatched:
            self._unwatched.pop(managers, None)
        return True

    def renew(self, managers: Managers, model: Any) -> None:
        """Ever more seldom for a model that changes on each call, since it costs several checks."""
        calls = self._unwatched[managers] = self._unwatched.get(managers, 0) + 1
        if calls.bit_count() == 1:
            with contextlib.suppress(Changed):
                self._watches[managers] = Watch(managers.reads, model)
