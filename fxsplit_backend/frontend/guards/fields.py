"""Finds the word of CPython's memory that has the result of a read, for the reads that have one.

After an engine has run, the model's objects are out of the CPU's caches. NumPy fetches a thousand
such words side by side, where a loop of reads would wait for each in turn.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from fxsplit_backend._torch import cells, guards

_WORD = 8
#: Not so in a build without the GIL, for one.
_IS_USUAL = object().__sizeof__() == 2 * _WORD and sys.maxsize > 2**32
_TYPE, _DICT_LENGTH, _DICT_VERSION, _MANAGED_DICT = _WORD, 2 * _WORD, 3 * _WORD, -3 * _WORD
_HAS_MANAGED_DICT = 1 << 4


class Field(NamedTuple):
    """The read has its result for as long as the word at `address` is `word`."""

    address: int
    word: int


def reader(addresses: Sequence[int]) -> Callable[[], bytes]:
    """Of the words at these addresses. The caller keeps their objects alive."""
    indices = cells.at(addresses, _WORD)
    return lambda: cells.read(indices, _WORD).tobytes()


def packed(words: Sequence[int]) -> bytes:
    return np.array(words, np.uint64).tobytes()


def _offset(owner: Any, name: str) -> int:
    offsets = range(0, type(owner).__basicsize__, _WORD)
    words = np.frombuffer(reader([id(owner) + offset for offset in offsets])(), np.uint64)
    return offsets[words.tolist().index(id(getattr(owner, name)))]


def _sample(default: Any = 1, *, keyword: Any = 2) -> None:
    pass


_SAMPLES = [(CellType(_sample), "cell_contents"), (_sample, "__code__"), (_sample, "__defaults__")]
_ATTRIBUTES = {(type(o), name): _offset(o, name) for o, name in _SAMPLES if _IS_USUAL}


def field_of(function: Callable[..., Any], operands: Sequence[Any], result: Any) -> Field | None:
    """The caller keeps the result alive, so that no other object gets its address."""
    owner, kind, word = operands[0], type(operands[0]), id(result)
    if not _IS_USUAL:
        return None
    if function is type:
        offset = _TYPE
    elif function is dict.__len__ and result == 0 and kind in (dict, OrderedDict):
        offset, word = _DICT_LENGTH, 0
    elif function is object.__getattribute__ and kind.__flags__ & _HAS_MANAGED_DICT:
        offset = _MANAGED_DICT
    elif function is getattr and kind in (FunctionType, CellType):
        offset = _ATTRIBUTES.get((kind, operands[1]), 0)
    else:
        return None
    field = Field(id(owner) + offset, word)
    return field if reader([field.address])() == packed([word]) else None


def versions_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], bytes]:
    """Of Dynamo's version of each dict, which up to Python 3.11 is a word of the dict."""
    if _IS_USUAL and sys.version_info < (3, 12):
        return reader([id(each) + _DICT_VERSION for each in dicts])
    return lambda: np.fromiter(map(guards.dict_version, dicts), np.uint64, len(dicts)).tobytes()
