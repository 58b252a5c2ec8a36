"""Decides whether a trace fits a frame, by Dynamo's own guards.

Dynamo builds a guard from the value that a frame has. So a trace from another process first has to
find a frame of which its `Facts` are true. From then on it is like a trace of this process.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from fxsplit_backend._torch import guards, sources
from fxsplit_backend._torch.frames import Frame
from fxsplit_backend._torch.guards import GuardSet, Manager, checking
from fxsplit_backend._torch.recording import Recording
from fxsplit_backend._torch.sources import Values
from fxsplit_backend._torch.tracing import unless_tracing
from fxsplit_backend.frontend.guards.code import is_named
from fxsplit_backend.frontend.guards.describe import Describer
from fxsplit_backend.frontend.guards.facts import Comparison, Facts, facts_of
from fxsplit_backend.frontend.guards.kinds import Observer
from fxsplit_backend.frontend.guards.managers import Managers, Watches, can_be_watched
from fxsplit_backend.frontend.guards.paths import Paths
from fxsplit_backend.frontend.guards.relaxed import GlobalState, with_registries_by_key
from fxsplit_backend.frontend.guards.words import other_setting

__all__ = ["Guards", "StoredGuards", "Watches"]


@dataclass(frozen=True)
class StoredGuards:
    """A trace's guards and what they saw. It can be pickled, unless the facts have an obstacle.

    `distinct` has the numbers of the guards whose tensors Dynamo also compares with each other. It
    is None if no watch stands in for any guard.
    """

    whole: GuardSet
    facts: Facts
    distinct: frozenset[int] | None

    def globals(self) -> set[str]:
        """The names of the globals that the guards start from."""
        others = (each for guard in self.whole.guards for each in guard.options.values())
        found = [*(guard.source for guard in self.whole.guards), *self.whole.ordered, *others]
        names = (sources.global_name(s) for s in found if isinstance(s, sources.Source))
        return set(filter(None, names))

    def with_globals_renamed(self, names: Mapping[str, str]) -> "StoredGuards":
        def rename(source: Any) -> Any:
            if (name := vars(source).get("global_name")) in names:
                return dataclasses.replace(source, global_name=names[name])
            return None

        texts = {f"G[{old!r}]": f"G[{new!r}]" for old, new in names.items()}
        whole = self.whole.rewritten(sources.rewriter(rename), texts)
        return dataclasses.replace(self, whole=whole)


class Guards:
    """The guards of one trace, for frames with the globals `scope`."""

    def __init__(self, stored: StoredGuards, scope: dict[str, Any]) -> None:
        self.stored, self._scope = stored, scope
        self._comparison = Comparison(stored.whole, stored.facts)
        self._global_state = GlobalState(stored.whole.global_state)
        self._built: Managers | None = None

    @staticmethod
    def of(recording: Recording, frame: Frame, code: CodeType, *, has_shortcut: bool) -> "Guards":
        """For the frame of which Dynamo has just made `code`. Only a shortcut has watches."""
        assert recording.guards is not None
        values = Values(frame.f_locals, frame.f_globals, recording.constants)
        whole = recording.guards.without(lambda guard: guard.kind == "GLOBAL_STATE", ())
        whole = with_registries_by_key(whole, values, code)
        whole = _with_named_functions_by_identity(whole, values, recording.inlined)
        observer = Observer(whole, values)
        facts = facts_of(observer, frame.f_code, recording)
        manager = Manager(frame.f_code, whole, whole.guards, values)
        distinct = manager.distinct if has_shortcut and can_be_watched(frame.f_code) else None
        made = Guards(StoredGuards(whole, facts, distinct), frame.f_globals)
        made._build(frame, observer, recording.inlined, manager)
        return made

    def adopt(self, frame: Frame) -> bool:
        """Whether the guards are built, which they are from the first frame that has the facts."""
        is_provable = self.stored.facts.obstacle is None and frame.f_globals is self._scope
        if self._built is None and is_provable:
            observer, describe = self._reading(frame)
            if self._difference(frame, observer, describe) is None:
                met = describe.functions.items()
                inlined = {f: f.__code__ for f, found in met if found in self.stored.facts.inlined}
                whole, manager = self.stored.whole, None
                if self.stored.distinct is None:
                    manager = Manager(frame.f_code, whole, whole.guards, observer.values)
                self._build(frame, observer, inlined, manager)
        return self._built is not None and frame.f_globals is self._scope

    def _build(
        self,
        frame: Frame,
        observer: Observer,
        inlined: Mapping[FunctionType, CodeType],
        whole: Manager | None,
    ) -> None:
        built = Managers(frame.f_code, observer, inlined, self.stored.distinct, whole)
        self._built = built if built.is_sound else None

    def fits(self, arguments: dict[str, Any], watches: Watches | None = None) -> bool:
        built = self._built
        if built is None or not self._global_state.guard().check():
            return False
        fits = built.has_its_code() and checking(built.check, arguments, watches)
        if fits and built.lacks_whole:
            unless_tracing(built.complete, arguments)
        return fits

    def why_not(self, frame: Frame) -> str:
        """A short phrase, in terms of the call's arguments and the model's attributes."""
        if frame.f_globals is not self._scope:
            return "it is a function of another module"
        if found := self._difference(frame, *self._reading(frame)):
            return found
        if self._built is None:
            return "something that it reads changed while it was traced"
        if not self._built.has_its_code():
            return "the code or a default of a method has changed"
        return checking(self._built.complaint, frame.f_locals, Paths(frame.f_code, frame.f_locals))

    def _reading(self, frame: Frame) -> tuple[Observer, Describer]:
        observer = Observer(self.stored.whole, Values(frame.f_locals, frame.f_globals))
        return observer, self.stored.facts.describer()

    def _difference(self, frame: Frame, observer: Observer, describe: Describer) -> str | None:
        if not (state := self._global_state.guard()).check():
            return other_setting(state.reason().split())
        return self._comparison.difference(observer, describe, Paths(frame.f_code, frame.f_locals))


def _with_named_functions_by_identity(
    whole: GuardSet, values: Values, inlined: Mapping[FunctionType, CodeType]
) -> GuardSet:
    """Dynamo guards only the code of a function that it puts in the graph. `max_pool1d` and
    `max_pool2d`, among others, differ only in their closures."""
    functions = (g.source for g in whole.guards if g.kind == "CLOSURE_MATCH")
    found = [s for s in functions if is_named(values[s]) and values[s] not in inlined]
    return dataclasses.replace(whole, guards=[*whole.guards, *map(guards.on_identity, found)])
