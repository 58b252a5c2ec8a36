"""Dynamo's sources: the paths from a frame's locals and globals to the values that it guards."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo import guards
from torch._dynamo.source import (
    AttrSource,
    ConstDictKeySource,
    DictGetItemSource,
    DictSubclassGetItemSource,
    GlobalSource,
    GlobalWeakRefSource,
    LocalSource,
)
from torch._guards import ChainedSource, Source

__all__ = [
    "ITEMS",
    "AttrSource",
    "ConstDictKeySource",
    "GlobalSource",
    "LocalSource",
    "Source",
    "Values",
    "assemble",
    "fields_of",
    "global_name",
    "item_source",
    "rewriter",
    "root_of",
]

ITEMS = (DictGetItemSource, DictSubclassGetItemSource)


class Values:
    """The value of each source in one frame. Each is read once, so later changes do not show."""

    def __init__(
        self, arguments: dict[str, Any], scope: dict[str, Any], known: Mapping[Source, Any] = {}
    ) -> None:
        self.arguments, self.scope, self.known = arguments, scope, dict(known)
        self._roots, self._names = {"L": arguments, "G": scope}, dict(guards._get_closure_vars())

    def __getitem__(self, source: Any) -> Any:
        if source not in self.known:
            base: Any = self[source.base] if isinstance(source, ChainedSource) else None
            if isinstance(source, ITEMS):  # As its guard does, past any `__missing__`.
                key = self[source.index] if isinstance(source.index, Source) else source.index
                if not dict.__contains__(base, key):
                    raise KeyError(key)
                self.known[source] = dict.__getitem__(base, key)
            else:
                source.get_value(self._roots, self._names, self.known)
        return self.known[source]


def root_of(source: Source) -> Source:
    return source.get_base() if isinstance(source, ChainedSource) else source


def global_name(source: Source) -> str | None:
    root = root_of(source)
    return root.global_name if isinstance(root, GlobalSource | GlobalWeakRefSource) else None


def fields_of(source: Source) -> dict[str, Any]:
    return {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}


def assemble(kind: type, fields: Mapping[str, Any]) -> Any:
    """A source with these fields. Its constructor would not take them all."""
    source: Any = object.__new__(kind)
    vars(source).update(fields)
    return source


def item_source(base: Source, key: Any) -> Source:
    """Dynamo itself finds a key that is no literal by its position."""
    return assemble(DictGetItemSource, {"base": base, "index": key})


def rewriter(change: Callable[[Any], Source | None]) -> Callable[[Any], Any]:
    """Returns a function that replaces each part of a source for which `change` gives another."""
    done: dict[Source, Source] = {}

    def rewrite(source: Any) -> Any:
        if not isinstance(source, Source):
            return source
        if source not in done:
            if (changed := change(source)) is None:
                fields = fields_of(source)
                parts = {name: rewrite(part) for name, part in fields.items()}
                is_same = all(parts[name] is part for name, part in fields.items())
                changed = source if is_same else assemble(type(source), parts)
            done[source] = changed
        return done[source]

    return rewrite
