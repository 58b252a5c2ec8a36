"""What a trace's guards saw, in a form that another process can compare with its own frames."""

import contextlib
import functools
import os
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from fxsplit_backend._torch import guards
from fxsplit_backend._torch.guards import Guard, GuardSet
from fxsplit_backend._torch.recording import Recording
from fxsplit_backend._torch.sources import LocalSource, Source, root_of
from fxsplit_backend.frontend.guards.code import named, names_in
from fxsplit_backend.frontend.guards.conditions import why_it_fails
from fxsplit_backend.frontend.guards.describe import PLAIN, Describer, Incomparable, Signature
from fxsplit_backend.frontend.guards.kinds import Observation, Observer, positions_in_order
from fxsplit_backend.frontend.guards.paths import Given, Paths
from fxsplit_backend.frontend.guards.words import Summary, change, other_arguments, summary_of


class Fact(NamedTuple):
    """One observation of a guard: its exact description, and a `summary` for a message."""

    description: str
    summary: Summary


@dataclass(frozen=True)
class Facts:
    """`seen` has the facts of each guard, or None where they cannot be compared.

    `of_the_call` numbers the guards that are about the call, and not about the model or a global.
    `given` names the call's arguments.
    `identities` tells which of the objects that are guarded by identity are one and the same.
    `inlined` has each function that the trace ran, and whether its module has it by its name.
    `names` are those that their code mentions, and `defaults` describes those of their defaults
    that have no guard. `environment` says of each variable that they looked up whether it was set.
    `obstacle` says why another process could not prove the trace, if it could not.
    """

    seen: Sequence[tuple[Fact, ...] | None]
    of_the_call: frozenset[int]
    given: Given
    identities: Sequence[int]
    inlined: Mapping[Signature, bool]
    names: frozenset[str]
    defaults: Mapping[Signature, frozenset[str]]
    environment: Mapping[str, bool]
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


def facts_of(frame: Observer, own: CodeType, recording: Recording) -> Facts:
    """For the frame that was traced, whose code is `own`."""
    inlined = recording.inlined
    namer = Describer({}, (), frozenset())
    signatures = (namer.signature(function, code) for function, code in inlined.items())
    # Dynamo's own stand-ins for built-in functions go with torch's version.
    ours = dict.fromkeys(s for s in signatures if not s.module.startswith("torch._dynamo"))
    names = frozenset(name for code in (own, *inlined.values()) for name in names_in(code))
    describe = Describer(namer.modules, ours, names)
    reading, obstacles = _Reading(frame, describe), []
    paths = Paths(own, frame.values.arguments)
    seen: list[tuple[Fact, ...] | None] = []
    for guard in frame.whole.guards:
        try:
            seen.append(tuple(Fact(describe(v), summary_of(v)) for _, v in reading.values(guard)))
        except Exception as error:  # Describing runs the value's code, and Dynamo can do without.
            what = error if isinstance(error, Incomparable) else f"beyond description ({error!r})"
            obstacles.append(f"it depends on {paths.name(guard.source.name)}, which is {what}")
            seen.append(None)
    found = {signature: _is_named(signature, describe) for signature in describe.inlined}
    lost = _lost(found, describe)
    obstacles += [f"it ran {each.name}, which another process could not find" for each in lost]
    return Facts(
        seen=seen,
        of_the_call=frozenset(i for i, g in enumerate(frame.whole.guards) if _is_of_the_call(g)),
        given=paths.given,
        identities=reading.identities(),
        inlined=found,
        names=names,
        defaults=reading.defaults(),
        environment={name: name in os.environ for name in recording.environment},
        modules=describe.modules,
        obstacle=next(iter(obstacles), None),
    )


def _lost(inlined: Mapping[Signature, bool], describe: Describer) -> list[Signature]:
    """Those that no name or guarded value leads to, nor Python's version stands for."""
    met = set(describe.functions.values())
    unmet = (s for s in inlined if s not in met and not _is_named(s, describe))
    return [s for s in unmet if inlined[s] or s.module.split(".")[0] not in sys.stdlib_module_names]


class _Reading:
    """The facts of one frame."""

    def __init__(self, frame: Observer, describe: Describer) -> None:
        self._frame, self._describe = frame, describe
        self._objects: dict[int, list[Any]] = {}

    def values(self, guard: Guard) -> Iterator[tuple[Observation, Any]]:
        """Each observation, and its value.

        Raises Incomparable, or whatever reading a source raises.
        """
        if (observations := self._frame.observations(guard)) is None:
            raise Incomparable(f"guarded by {guard.kind}, which only Dynamo can evaluate")
        objects = self._objects[id(guard)] = []
        for observation in observations + self._implied(guard):
            value = observation.of(self._frame.values)
            objects += [value] * observation.by_identity
            if observation.steps == ((getattr, "__code__"),):
                self._describe.meet(self._frame.values[observation.source])
            yield observation, value

    def _implied(self, guard: Guard) -> list[Observation]:
        """A dict whose entries are guarded by position has to keep its length and order too."""
        if guard.kind != "TYPE_MATCH" or guard.source not in self._frame.whole.ordered:
            return []
        found = [Observation("the length of {}", guard.source, ((len,),))]
        if isinstance(self._frame.values[guard.source], OrderedDict):
            found.append(Observation("the order of {}", guard.source, ((positions_in_order,),)))
        return found

    def defaults(self) -> dict[Signature, frozenset[str]]:
        """Dynamo guards no default of a function that it reaches through a new object."""
        found, guarded = defaultdict(set), self._frame.guarded_functions
        for function, signature in list(self._describe.functions.items()):
            if signature in self._describe.inlined and function not in guarded:
                values = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()
                found[signature].add(repr(list(map(self._default, values))))
        return {signature: frozenset(each) for signature, each in found.items()}

    def _default(self, value: Any) -> str:
        """Dynamo makes no constant of one that has no description."""
        try:
            return self._describe(value)
        except Incomparable:
            return self._describe(type(value))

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
        self._known = [index for index, seen in enumerate(facts.seen) if seen is not None]
        self._of_model = [i for i in self._known if i not in facts.of_the_call]

    @functools.cached_property
    def _of_call(self) -> list[int | str]:
        """Guards by their numbers, and conditions on sizes. An argument itself tells more than what
        lies inside an object, and its sizes more than its strides."""

        def rank(check: int | str) -> tuple[bool, bool]:
            text = check if isinstance(check, str) else self._whole.guards[check].source.name
            is_inside = re.search(r"\]\.(?!size\(|stride\(|storage_offset\()", text) is not None
            return is_inside, ".stride(" in text

        own = [i for i in self._known if i in self._facts.of_the_call]
        return sorted([*own, *self._whole.shape_conditions()], key=rank)

    def difference(self, frame: Observer, describe: Describer, paths: Paths) -> str | None:
        """What the call gives is compared first, and then what differed last time."""
        reading = _Reading(frame, describe)
        evaluate = functools.partial(guards.evaluate, values=frame.values)
        for check in self._of_call:
            if isinstance(check, int):
                found = self._of_guard(check, reading, describe, paths)
            else:
                found = None if _holds(check, frame) else why_it_fails(check, paths, evaluate)
            if found:
                return other_arguments(paths.given, self._facts.given) or found
        for index in self._of_model:
            if found := self._of_guard(index, reading, describe, paths):
                self._of_model = list(dict.fromkeys([index, *self._of_model]))
                return found
        return self._beyond_guards(reading, describe) if self._facts.obstacle is None else None

    def _beyond_guards(self, reading: _Reading, describe: Describer) -> str | None:
        facts = self._facts
        if reading.identities() != facts.identities:
            return "two objects that were one are not, or the reverse"
        if lost := _lost(facts.inlined, describe):
            return f"the code of {lost[0].name} has changed"
        for signature, defaults in reading.defaults().items():
            if defaults != facts.defaults.get(signature, defaults):
                return f"a default of {signature.name} has changed"
        for name, was_set in facts.environment.items():
            if (name in os.environ) != was_set:
                return f"the environment variable {name} is {'no longer ' * was_set}set"
        return None

    def _of_guard(
        self, index: int, reading: _Reading, describe: Describer, paths: Paths
    ) -> str | None:
        guard, facts = self._whole.guards[index], self._facts.seen[index] or ()
        try:
            found = list(reading.values(guard))
            for (observation, value), then in zip(found, facts, strict=False):
                # Describing an object takes long, and it cannot equal a number or None.
                is_other = then.description == then.summary and type(value) not in PLAIN
                if is_other or describe(value) != then.description:
                    return change(_subject(observation, paths), summary_of(value), then.summary)
        except Incomparable:
            return f"{paths.name(guard.source.name)} is another object"
        except Exception:  # Reading a source runs any property on the way.
            return f"{paths.name(guard.source.name)} is missing"
        return None if len(found) == len(facts) else f"{paths.name(guard.source.name)} has changed"


def _subject(observation: Observation, paths: Paths) -> str:
    parts = observation.source, *(part for step in observation.steps for part in step)
    names = (paths.name(part.name) for part in parts if isinstance(part, Source))
    return re.sub(r"\{\}", lambda found: next(names, found[0]), observation.subject)


def _holds(condition: str, frame: Observer) -> bool:
    with contextlib.suppress(Exception):  # As for any source.
        return bool(guards.evaluate(condition, frame.values))
    return False


def _is_of_the_call(guard: Guard) -> bool:
    root = root_of(guard.source)
    return not guard.source.name or (isinstance(root, LocalSource) and root.local_name != "self")
