"""Tells cheaply that nothing which the guards on a model read has changed.

It repeats each distinct read, so layers that share a config or a decorator cost one read of it.
Reads of a dict are repeated only once Python gives that dict a new version.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np

from fxsplit_backend._torch import guards
from fxsplit_backend.frontend.guards import fields, kinds
from fxsplit_backend.frontend.guards.reads import OF_DICTS, Reads, is_fixed, same


class _Call(NamedTuple):
    function: Callable[..., Any]
    operands: list[Any]
    result: Any


class Changed(Exception):
    pass


class Watch:
    """Raises Changed unless it reads of `model` what the guards were built from.

    It judges by the very values that it keeps, so it needs no lock against other threads.
    """

    def __init__(self, reads: Reads, model: Any) -> None:
        versions: dict[int, int] = {}
        self._calls = _take(reads, model, versions)
        of_dicts, of_others, tensors, words = defaultdict(list), defaultdict(list), {}, []
        for call in self._calls:
            function, operands, _ = call
            if is_fixed(function, operands):
                continue
            if field := fields.field_of(*call):
                words.append(field)
            elif function in OF_DICTS:
                of_dicts[id(operands[0])].append(call)
            elif function is kinds.layout_of:
                tensors[id(operands[0])] = call
            else:
                of_others[function].append(call)
        self._words_now = fields.reader([field.address for field in words])
        self._words = fields.packed([field.word for field in words])
        self._of_dicts = list(of_dicts.values())
        self._versions_now = fields.versions_reader([c[0].operands[0] for c in self._of_dicts])
        self._versions = fields.packed([versions[key] for key in of_dicts])
        self._columns: list[Any] = [
            (function, *zip(*(call.operands for call in calls), strict=True))
            for function, calls in of_others.items()
        ]
        self._results = [call.result for calls in of_others.values() for call in calls]
        self._tensors = [call.operands[0] for call in tensors.values()]
        self._layouts_hold = guards.layouts_check(self._tensors)
        if not _are_as_before(tensors.values()):
            raise Changed

    def is_current(self) -> bool:
        try:
            if self._words_now() != self._words:
                return False
            if (versions := self._versions_now()) != self._versions and not self._accept(versions):
                return False
            results = chain.from_iterable(starmap(map, self._columns))
            is_same = all(map(operator.is_, results, self._results))
            return is_same and self._layouts_hold(*self._tensors)
        except Exception:  # A read may be any property.
            return False

    def _accept(self, versions: bytes) -> bool:
        """Whether the dicts with new `versions`, which were read first, have changed elsewhere."""
        now, before = (np.frombuffer(each, np.uint64) for each in (versions, self._versions))
        if not all(_are_as_before(self._of_dicts[i]) for i in np.flatnonzero(now != before)):
            return False
        self._versions = versions
        return True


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
                calls[key] = _Call(function, given, function(*given))
            values.append(calls[key].result)
    except Exception as error:  # As in `is_current`.
        raise Changed from error
    if not all(same(values[place], value) for place, value in reads.observed.items()):
        raise Changed
    return list(calls.values())


def _are_as_before(calls: Iterable[_Call]) -> bool:
    return all(same(function(*operands), result) for function, operands, result in calls)
