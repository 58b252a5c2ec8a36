"""Tells cheaply that nothing which the guards on a model read has changed.

It repeats each distinct read, so layers that share a config or a decorator cost one read of it.
Reads of a dict are repeated only once Python gives that dict a new version.
"""

import contextlib
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from fxsplit_backend._torch import guards
from fxsplit_backend.guards import kinds
from fxsplit_backend.guards.reads import OF_DICTS, Reads, is_fixed, same

#: A function, its operands and its result.
_Call = tuple[Callable[..., Any], list[Any], Any]


class Changed(Exception):
    pass


class Watch:
    """Raises Changed unless it reads of `model` what the guards were built from.

    It judges by the very values that it keeps, so it needs no lock against other threads.
    """

    def __init__(self, reads: Reads, model: Any) -> None:
        versions: dict[int, int] = {}
        calls = _take(reads, model, versions)
        of_dicts, of_others, tensors = defaultdict(list), defaultdict(list), {}
        for call in calls:
            function, operands, _ = call
            if function in OF_DICTS:
                of_dicts[id(operands[0])].append(call)
            elif function is kinds.layout_of:
                tensors[id(operands[0])] = call
            elif not is_fixed(function, operands):
                of_others[function].append(call)
        # Most dicts are for hooks, and asking whether they are still empty is quicker.
        empty = {key for key, found in of_dicts.items() if all(map(_finds_nothing, found))}
        self._empty = [of_dicts[key][0][1][0] for key in empty]
        self._of_dicts = [found for key, found in of_dicts.items() if key not in empty]
        self._dicts = [found[0][1][0] for found in self._of_dicts]
        self._versions = [versions[id(each)] for each in self._dicts]
        self._columns: list[Any] = [
            (f, *zip(*(c[1] for c in found), strict=True)) for f, found in of_others.items()
        ]
        self._results = [result for found in of_others.values() for _, _, result in found]
        self._tensors = [operands[0] for _, operands, _ in tensors.values()]
        self._layouts_hold = guards.layouts_check(self._tensors)
        if not _are_as_before(tensors.values()):
            raise Changed

    def is_current(self) -> bool:
        with contextlib.suppress(Exception):  # A read may be any property.
            versions = list(map(guards.dict_version, self._dicts))
            if versions != (before := self._versions):
                changed = map(operator.ne, versions, before)
                if not all(
                    _are_as_before(c)
                    for c, is_new in zip(self._of_dicts, changed, strict=True)
                    if is_new
                ):
                    return False
                self._versions = versions  # They were read before the values.
            results = chain.from_iterable([map(*column) for column in self._columns])
            if all(map(operator.is_, results, self._results)) and not any(self._empty):
                return self._layouts_hold(*self._tensors)
        return False


def _take(reads: Reads, model: Any, versions: dict[int, int]) -> list[_Call]:
    """Each distinct call. `versions` gets each dict's, from before any read of that dict."""
    values, calls = [model], dict[tuple[Any, ...], _Call]()
    try:
        for function, operands in reads.reads[1:]:
            if function is None:
                values.append(operands)
                continue
            given = [values[place] for place in operands]
            if (key := (function, *map(id, given))) not in calls:
                if function in OF_DICTS and id(given[0]) not in versions:
                    versions[id(given[0])] = guards.dict_version(given[0])
                calls[key] = function, given, function(*given)
            values.append(calls[key][2])
    except Exception as error:  # As in `is_current`.
        raise Changed from error
    if not all(same(values[place], value) for place, value in reads.observed.items()):
        raise Changed
    return list(calls.values())


def _finds_nothing(call: _Call) -> bool:
    function, operands, result = call
    return function is dict.__len__ and result == 0 and type(operands[0]) in (dict, OrderedDict)


def _are_as_before(calls: Iterable[_Call]) -> bool:
    return all(same(function(*operands), result) for function, operands, result in calls)
