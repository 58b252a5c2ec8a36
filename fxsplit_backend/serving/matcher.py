"""Tests a frame against a trace's conditions, at a small part of what Dynamo's guards cost.

Most conditions are about the model. They are tested in full once, and from then on only what they
read is watched: dicts, by the version that Python keeps for each; cells; and tensors' addresses
and layouts.
"""

import gc
import operator
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CellType, MethodType
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend._torch.frames import layouts_check, modes, versions_reader
from fxsplit_backend.serving.conditions import Conditions, When, fill, function_of, names
from fxsplit_backend.serving.fingerprints import layout

#: One frame serves each instance of a class, such as all the layers of a model.
_MOST_INSTANCES = 1024
_FAILED = object()
_IMMUTABLE_TYPE = 1 << 8
_PER_CALL = (When.ARGUMENT, When.ANCHOR)
_contents = operator.attrgetter("cell_contents")


class Matcher:
    """`scope` has the frame's globals, and those that Dynamo had added to them."""

    def __init__(
        self, conditions: Conditions, scope: Mapping[str, Any], own: dict[str, Any]
    ) -> None:
        self.conditions, self._scope, self.own_globals = conditions, scope, own
        self._seen: dict[tuple[int, ...], _Watch] = {}
        self._fits = _generate(conditions)
        self._indices: dict[When, list[int]] = {when: [] for when in When}
        for index, step in enumerate(conditions.steps):
            self._indices[step.when].append(index)

    def fits(self, arguments: dict[str, Any]) -> bool:
        try:
            return modes() == self.conditions.modes and self._fits(arguments, self._watch)
        except Exception:  # A path leads through something that these arguments do not have.
            return False

    def _watch(self, arguments: dict[str, Any], *anchors: Any) -> "_Watch":
        key = tuple(map(id, anchors))
        watch = self._seen.get(key)
        if watch is None or not watch.is_current():
            if len(self._seen) >= _MOST_INSTANCES:
                self._seen.clear()
            watch = self._seen[key] = _Watch(self, arguments)
        return watch

    def indices(self, *whens: When) -> list[int]:
        return sorted(index for when in whens for index in self._indices[when])

    def take(self, index: int, values: Sequence[Any], arguments: dict[str, Any]) -> Any:
        template, operands, _ = self.conditions.steps[index]
        try:
            given = [values[operand] for operand in operands]
            return function_of(template, len(given))(arguments, self._scope, *given)
        except Exception:  # As in `fits`.
            return _FAILED

    def fill(self, values: list[Any], arguments: dict[str, Any], *whens: When) -> str | None:
        """Takes these steps, up to the first that fails its test, and says how that one fails."""
        tests = self.conditions.tests
        for index in self.indices(*whens):
            values[index] = self.take(index, values, arguments)
            if index in tests and values[index] != tests[index]:
                return _difference(self.conditions, index, values)
        return None

    def why_not(self, arguments: dict[str, Any]) -> str:
        if modes() != self.conditions.modes:
            return "grad mode, autocast, the default dtype or a torch function mode differs"
        values: list[Any] = [None] * len(self.conditions.steps)
        if problem := self.fill(values, arguments, *_PER_CALL):
            return problem
        watch = self._watch(arguments, *(values[i] for i in self.indices(When.ANCHOR)))
        problem = watch.problem or self.fill([*watch.values], arguments, *_PER_CALL, When.MIXED)
        return problem or "one tensor is given twice"


def _difference(conditions: Conditions, index: int, values: Sequence[Any]) -> str:
    [operand], aspect = conditions.steps[index].operands, conditions.steps[index].template
    source = conditions.source(operand)
    if values[operand] is _FAILED:
        return f"there is no {source}"
    if aspect.startswith("bool"):
        return f"{source} does not hold"
    if aspect.startswith("id("):
        return f"{source} is another object"
    if aspect.startswith("len") and isinstance(found := values[operand], Mapping):
        keys = reprlib.repr(list(found))
        return f"{source} has the keys {keys}, and had {conditions.tests[index]} key(s)"
    is_tensor = aspect.startswith("layout") and values[index] is not _FAILED
    now = _in_words(layout(values[operand], ()) if is_tensor else values[index], aspect)
    then = _in_words(conditions.tests[index], aspect)
    return f"{'the length of ' * aspect.startswith('len')}{source} is {now}, and was {then}"


def _in_words(value: Any, template: str) -> str:
    if not template.startswith("layout"):
        return str(value)
    if value is _FAILED:
        return "no tensor"
    dtype, device, numbers, oddity = value
    shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    words = f"{str(dtype).removeprefix('torch.')} {list(shape)} with strides {list(strides)}"
    return re.sub("None", "any", words) + f" on {device}" + " (not a plain tensor)" * oddity


class _Watch:
    """The `values` of the steady steps for one set of anchors, and the `problem` with them."""

    def __init__(self, matcher: Matcher, arguments: dict[str, Any]) -> None:
        steps, self._matcher = matcher.conditions.steps, matcher
        values: list[Any] = [None] * len(steps)
        self.problem = matcher.fill(values, arguments, *_PER_CALL, When.STEADY)
        for index in matcher.indices(When.ARGUMENT):
            values[index] = None
        self.values, dicts, readers = values, {}, defaultdict(list)
        found: dict[int, list[dict[Any, Any]]] = {}
        for index in matcher.indices(When.STEADY):
            template, operands, _ = steps[index]
            owners = [values[i] for i in operands if not steps[i].template.startswith("(dict(")]
            for owner in owners if operands else [matcher.own_globals]:
                if isinstance(owner, dict) or template.startswith("("):
                    if id(owner) not in found:
                        found[id(owner)] = _dicts_of(owner)
                    for read in found[id(owner)]:
                        dicts[id(read)] = read
                        readers[id(read)].append(index)
        # Most are for hooks, and asking whether they are still empty is several times quicker.
        self._empty = [read for read in dicts.values() if not read]
        self._dicts = [read for read in dicts.values() if read]
        self._readers = [readers[id(read)] for read in self._dicts]
        self._versions_now = versions_reader(self._dicts)
        self._versions = self._versions_now()
        # `to()` and `half()` change a parameter's data, and no dict.
        tensors = {id(v): v for v in values if isinstance(v, torch.Tensor) and not v.is_sparse}
        self._tensors = list(tensors.values())
        self._cells = [v for v in values if isinstance(v, CellType)]
        self._addresses = self._addresses_now()
        self._layouts_hold = layouts_check(self._tensors)

    def _addresses_now(self) -> list[int]:
        return [*map(_torch.address, self._tensors), *map(id, map(_contents, self._cells))]

    def is_current(self) -> bool:
        versions = self._versions_now()
        if versions.tobytes() != self._versions.tobytes():
            [places] = (versions != self._versions).nonzero()
            changed = (i for place in places for i in self._readers[place])
            if not all(map(self._is_as_it_was, changed)):
                return False
            self._versions = versions
        if any(self._empty) or self._addresses_now() != self._addresses:
            return False
        return self._layouts_hold(*self._tensors)

    def _is_as_it_was(self, index: int) -> bool:
        now, before = self._matcher.take(index, self.values, {}), self.values[index]
        is_made_anew = index in self._matcher.conditions.tests or isinstance(now, MethodType)
        return now is before or (is_made_anew and bool(now == before))


def _dicts_of(thing: Any) -> list[dict[Any, Any]]:
    """Those that its items or attributes come from. A class shows its own only to the collector."""
    if isinstance(thing, dict):
        return [thing]
    if isinstance(thing, torch.Tensor):
        return []
    kinds: Iterable[type] = (thing if isinstance(thing, type) else type(thing)).__mro__
    own = getattr(thing, "__dict__", None)
    classes = gc.get_referents(*(vars(k) for k in kinds if not k.__flags__ & _IMMUTABLE_TYPE))
    return [own, *classes] if isinstance(own, dict) else classes


def _generate(conditions: Conditions) -> Callable[..., bool]:
    """A function of the frame's locals and of `Matcher._watch`, which takes all other steps."""
    steps, tests = conditions.steps, conditions.tests

    def name(index: int) -> str:
        return f"steady[{index}]" if steps[index].when is When.STEADY else f"v{index}"

    def lines_for(*whens: When) -> list[str]:
        lines = []
        for index, (template, operands, when) in enumerate(steps):
            if when in whens:
                lines.append(f"v{index} = {fill(template, list(map(name, operands)))}")
                lines += [f"if v{index} != tests[{index}]: return False"] * (index in tests)
        return lines

    anchors = [f"v{index}" for index, step in enumerate(steps) if step.when is When.ANCHOR]
    identities = "".join(f"id(v{index}), " for index in conditions.tensors)
    lines = [
        "def fits(L, watch_for):",
        *lines_for(When.ARGUMENT, When.ANCHOR),
        f"if (watch := watch_for(L, {', '.join(anchors)})).problem: return False",
        "steady = watch.values",
        *lines_for(When.MIXED),
        f"return len(set(({identities}))) == {len(conditions.tensors)}",
    ]
    scope = {**names(), "tests": tests}
    exec("\n    ".join(lines), scope)
    fits: Callable[..., bool] = scope["fits"]
    return fits
