"""Checks a trace's guards on each call: all by Dynamo, or most of them by a watch."""

import contextlib
import operator
import weakref
from collections.abc import Mapping
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

from fxsplit_backend._torch import guards
from fxsplit_backend._torch.guards import Manager
from fxsplit_backend.frontend.guards import reads
from fxsplit_backend.frontend.guards.kinds import Observer
from fxsplit_backend.frontend.guards.watch import Changed, Watch

#: The locals of the frames that `Watches` can be used for. The first is the model.
_WATCHED_LOCALS = ("self", "args", "kwargs")
_parts_of = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class Managers:
    """Dynamo's manager of all the guards, and one of those that a watch does not stand in for."""

    def __init__(
        self,
        code: CodeType,
        frame: Observer,
        inlined: Mapping[FunctionType, CodeType],
    ) -> None:
        whole, values = frame.whole, frame.values
        chosen = [guard for guard in whole.guards if guard.kind != "GLOBAL_STATE"]
        self.whole = Manager(code, whole, chosen, values)
        self._others: Manager | None = None
        if code.co_varnames == _WATCHED_LOCALS and guards.HAS_DICT_VERSIONS:
            self.reads, others = reads.split(frame, self.whole.compared_tensors)
            others = [guard for guard in others if guard.kind != "GLOBAL_STATE"]
            self._others = Manager(code, whole, others, values)
        # Dynamo guards the code of a function that it finds by a name, but not that of a method.
        by_code = [g.source for g in chosen if g.kind in ("CLOSURE_MATCH", "CONSTANT_MATCH")]
        guarded = {id(values[source]) for source in by_code}
        self._methods = [f for f in inlined if guarded.isdisjoint((id(f), id(inlined[f])))]
        self._parts = [p for f in self._methods for p in (inlined[f], *_parts_of(f)[1:])]

    def has_its_code(self) -> bool:
        parts = chain.from_iterable(map(_parts_of, self._methods))
        return all(map(operator.is_, parts, self._parts))

    def check(self, arguments: dict[str, Any], watches: "Watches | None") -> bool:
        if watches is None or self._others is None:
            return self.whole.check(arguments)
        if not self._others.check(arguments):
            return False
        if watches.is_current(self):
            return self.whole.is_alive
        fits = self.whole.check(arguments)
        if fits:
            watches.renew(self, arguments["self"])
        return fits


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
