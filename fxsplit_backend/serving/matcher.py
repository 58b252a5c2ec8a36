"""Tests a frame against stored conditions, at a small part of what Dynamo's guards cost.

Most conditions are about the model. They are tested in full once, and from then on only the dicts
that they read are watched, by the version that Python keeps for each.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend._torch.frames import dict_version, modes
from fxsplit_backend.serving.conditions import Conditions, When, fill, function_of, names

#: One frame serves each instance of a class, such as all the layers of a model.
_MOST_INSTANCES = 1024
_FAILED = object()


class Matcher:
    """`scope` has the frame's globals, and those that Dynamo had added to them."""

    def __init__(
        self, conditions: Conditions, scope: Mapping[str, Any], own: dict[str, Any]
    ) -> None:
        self._conditions, self._scope, self._own_globals = conditions, scope, own
        self._seen: dict[tuple[int, ...], _Watch] = {}
        self._fits = _generate(conditions)

    def fits(self, arguments: dict[str, Any]) -> bool:
        try:
            return modes() == self._conditions.modes and self._fits(arguments, self._steady)
        except Exception:  # A path leads through something that these arguments do not have.
            return False

    def _steady(self, arguments: dict[str, Any], *anchors: Any) -> Sequence[Any] | None:
        """The values of the steady steps, or None if one of their tests fails."""
        key = tuple(map(id, anchors))
        watch = self._seen.get(key)
        if watch is None or not watch.is_current():
            if len(self._seen) >= _MOST_INSTANCES:
                self._seen.clear()
            watch = self._seen[key] = _Watch(self, arguments)
        return watch.values if watch.holds else None

    def take(self, index: int, values: Sequence[Any], arguments: dict[str, Any]) -> Any:
        template, operands, _ = self._conditions.steps[index]
        try:
            given = [values[operand] for operand in operands]
            return function_of(template, len(given))(arguments, self._scope, *given)
        except Exception:  # As in `fits`.
            return _FAILED

    def take_all(self, arguments: dict[str, Any]) -> list[Any]:
        values: list[Any] = []
        for index in range(len(self._conditions.steps)):
            values.append(self.take(index, values, arguments))
        return values

    def why_not(self, arguments: dict[str, Any]) -> str:
        conditions, values = self._conditions, self.take_all(arguments)
        if modes() != conditions.modes:
            return "grad mode, autocast, the default dtype or a torch function mode differs"
        for index, expected in conditions.tests.items():
            if values[index] != expected:
                [operand] = conditions.steps[index].operands
                source, aspect = conditions.source(operand), conditions.steps[index].template
                if values[operand] is _FAILED:
                    return f"there is no {source}"
                if aspect.startswith("bool"):
                    return f"{source} does not hold"
                now, then = (_in_words(value, aspect) for value in (values[index], expected))
                source = f"the length of {source}" if aspect.startswith("len") else source
                return f"{source} is {now}, and was {then}"
        return "one tensor is given twice"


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
    """The steady steps for one set of anchors."""

    def __init__(self, matcher: Matcher, arguments: dict[str, Any]) -> None:
        conditions, self._matcher = matcher._conditions, matcher
        steps, values = conditions.steps, matcher.take_all(arguments)
        kept = (When.STEADY, When.ANCHOR)
        self.values = [v if s.when in kept else None for s, v in zip(steps, values, strict=True)]
        steady = [index for index, step in enumerate(steps) if step.when is When.STEADY]
        tests = conditions.tests
        self.holds = all(values[index] == tests[index] for index in steady if index in tests)
        dicts, readers = {}, defaultdict(list)
        for index in steady:
            operands = steps[index].operands
            owners = [values[i] for i in operands if not steps[i].template.startswith("(dict(")]
            for read in filter(
                _is_dict, map(_dict_of, owners if operands else [matcher._own_globals])
            ):
                dicts[id(read)] = read
                readers[id(read)].append(index)
        self._dicts, self._readers = list(dicts.values()), list(readers.values())
        self._versions = list(map(dict_version, self._dicts))
        # `to()` and `half()` change a parameter's data, and no dict.
        self._tensors = [v for v in self.values if isinstance(v, torch.Tensor) and not v.is_sparse]
        self._addresses = list(map(_torch.address, self._tensors))

    def is_current(self) -> bool:
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions:
            rows = zip(self._readers, versions, self._versions, strict=True)
            if not all(
                map(self._is_as_it_was, (i for r, new, old in rows if new != old for i in r))
            ):
                return False
            self._versions = versions
        return list(map(_torch.address, self._tensors)) == self._addresses

    def _is_as_it_was(self, index: int) -> bool:
        now, before = self._matcher.take(index, self.values, {}), self.values[index]
        is_made_anew = index in self._matcher._conditions.tests or isinstance(now, MethodType)
        return now is before or (is_made_anew and bool(now == before))


def _dict_of(thing: Any) -> Any:
    if isinstance(thing, type | FunctionType | torch.Tensor):
        return None
    return thing if isinstance(thing, dict) else getattr(thing, "__dict__", None)


def _is_dict(thing: Any) -> bool:
    return isinstance(thing, dict)


def _generate(conditions: Conditions) -> Callable[..., bool]:
    """A function of the frame's locals and of `Matcher._steady`, which takes all other steps."""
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
        "def fits(L, steady_values):",
        *lines_for(When.ARGUMENT, When.ANCHOR),
        f"if (steady := steady_values(L, {', '.join(anchors)})) is None: return False",
        *lines_for(When.MIXED),
        f"return len(set(({identities}))) == {len(conditions.tensors)}",
    ]
    scope = {**names(), "tests": tests}
    exec("\n    ".join(lines), scope)
    fits: Callable[..., bool] = scope["fits"]
    return fits
