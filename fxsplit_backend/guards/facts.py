"""What a trace's guards saw, in a form that another process can compare with its own frames."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fxsplit_backend._torch import guards
from fxsplit_backend._torch.guards import Guard, GuardSet
from fxsplit_backend._torch.sources import LocalSource, Source, root_of
from fxsplit_backend.guards.code import named, names_in
from fxsplit_backend.guards.describe import Describer, Incomparable, Signature
from fxsplit_backend.guards.kinds import Observation, Observer
from fxsplit_backend.guards.words import in_words, plainly


class Fact(NamedTuple):
    """One observation of a guard: its exact description, and `words` for a message."""

    description: str
    words: str


@dataclass(frozen=True)
class Facts:
    """`seen` has the facts of each guard, or None where they cannot be compared.

    `identities` tells which of the objects that are guarded by identity are one and the same.
    `inlined` has each function that the trace ran, and whether its module has it by its name.
    `names` are those that their code mentions.
    `obstacle` says why another process could not prove the trace, if it could not.
    """

    seen: Sequence[tuple[Fact, ...] | None]
    identities: Sequence[int]
    inlined: Mapping[Signature, bool]
    names: frozenset[str]
    modules: Mapping[str, ModuleType]
    obstacle: str | None

    def describer(self) -> Describer:
        return Describer(self.modules, self.inlined, self.names)

    def edited(self) -> str | None:
        """The name of a function that the trace ran and that now has other code."""
        describe = self.describer()
        for signature, is_named in self.inlined.items():
            if is_named and not _is_named(signature, describe):
                return signature.name
        return None


def _is_named(signature: Signature, describe: Describer) -> bool:
    module = describe.modules.get(signature.module)
    return module is not None and signature in describe.meet(named(module, signature.name))


def facts_of(frame: Observer, own: CodeType, inlined: Mapping[FunctionType, CodeType]) -> Facts:
    """For the frame that was traced, whose code is `own`."""
    namer = Describer({}, (), frozenset())
    signatures = (namer.signature(function, code) for function, code in inlined.items())
    # Dynamo's own stand-ins for built-in functions go with torch's version.
    ours = dict.fromkeys(s for s in signatures if not s.module.startswith("torch._dynamo"))
    names = frozenset(name for code in (own, *inlined.values()) for name in names_in(code))
    describe = Describer(namer.modules, ours, names)
    reading, obstacles = _Reading(frame, describe), []
    seen: list[tuple[Fact, ...] | None] = []
    for guard in frame.whole.guards:
        try:
            seen.append(tuple(fact for _, fact in reading.facts(guard)))
        except Exception as error:  # Describing runs the value's code, and Dynamo can do without.
            what = error if isinstance(error, Incomparable) else f"beyond description ({error!r})"
            obstacles.append(f"it depends on {plainly(guard.source.name)}, which is {what}")
            seen.append(None)
    found = {signature: _is_named(signature, describe) for signature in describe.inlined}
    for signature in found.keys() - describe.functions.values():
        obstacles.append(f"it ran {signature.name}, which another process could not find")
    return Facts(
        seen, reading.identities(), found, names, describe.modules, next(iter(obstacles), None)
    )


class _Reading:
    """The facts of one frame."""

    def __init__(self, frame: Observer, describe: Describer) -> None:
        self._frame, self._describe = frame, describe
        self._objects: dict[int, list[Any]] = {}

    def facts(self, guard: Guard) -> Iterator[tuple[Observation, Fact]]:
        """Raises Incomparable, or whatever reading a source raises."""
        if (observations := self._frame.observations(guard)) is None:
            raise Incomparable(f"guarded by {guard.kind}, which only Dynamo can evaluate")
        objects = self._objects[id(guard)] = []
        for observation in observations + self._implied(guard):
            value = observation.of(self._frame.values)
            objects += [value] * observation.by_identity
            if type(value) is FunctionType or observation.steps == ((getattr, "__code__"),):
                self._describe.meet(self._frame.values[observation.source])
            yield observation, Fact(self._describe(value), in_words(value))

    def _implied(self, guard: Guard) -> list[Observation]:
        """A dict whose entries are guarded by position has to keep its length too."""
        is_ordered = guard.kind == "TYPE_MATCH" and guard.source in self._frame.whole.ordered
        return [Observation("the length of {}", guard.source, ((len,),))] * is_ordered

    def identities(self) -> list[int]:
        numbers: dict[int, int] = {}
        objects = (
            o for guard in self._frame.whole.guards for o in self._objects.get(id(guard), ())
        )
        return [numbers.setdefault(id(each), len(numbers)) for each in objects]


class Comparison:
    """Compares frames with the facts of a trace."""

    def __init__(self, whole: GuardSet, facts: Facts) -> None:
        self._whole, self._facts = whole, facts
        known = [index for index, seen in enumerate(facts.seen) if seen is not None]
        self._of_call = [i for i in known if _is_of_the_call(whole.guards[i].source)]
        self._of_model = [i for i in known if not _is_of_the_call(whole.guards[i].source)]

    def difference(self, frame: Observer, describe: Describer) -> str | None:
        """What the call gives is compared first, and then what differed last time."""
        reading = _Reading(frame, describe)
        for index in self._of_call:
            if found := self._of_guard(index, reading):
                return found
        for condition in self._whole.shape_conditions():
            if not _holds(condition, frame):
                return f"{condition} does not hold"
        for index in self._of_model:
            if found := self._of_guard(index, reading):
                self._of_model = list(dict.fromkeys([index, *self._of_model]))
                return found
        if self._facts.obstacle is None and reading.identities() != self._facts.identities:
            return "two objects that were one are not, or the reverse"
        for signature in self._facts.inlined.keys() - describe.functions.values():
            if self._facts.obstacle is None and not _is_named(signature, describe):
                return f"the code of {signature.name} has changed"
        return None

    def _of_guard(self, index: int, reading: _Reading) -> str | None:
        guard, facts = self._whole.guards[index], self._facts.seen[index] or ()
        try:
            found = list(reading.facts(guard))
        except Incomparable:
            return f"{guard.source.name} is another object"
        except Exception:  # Reading a source runs any property on the way.
            return f"there is no {guard.source.name}"
        for (observation, now), then in zip(found, facts, strict=False):
            if now.description != then.description:
                name = observation.source.name if observation.source else ""
                subject = observation.subject.replace("{}", name, 1)
                if now.words == then.words:
                    return f"{subject}, {now.words}, has changed"
                return f"{subject} is {now.words}, and was {then.words}"
        return None if len(found) == len(facts) else f"{guard.source.name} has changed"


def _holds(condition: str, frame: Observer) -> bool:
    with contextlib.suppress(Exception):  # As for any source.
        return guards.holds(condition, frame.values)
    return False


def _is_of_the_call(source: Source) -> bool:
    root = root_of(source)
    return not source.name or (isinstance(root, LocalSource) and root.local_name != "self")
