"""A compiled program in the cache, under a key of all that can change it."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fxsplit_backend.files.cache import Cache, digest, key_of
from fxsplit_backend.ir.program import Program

Compiled = TypeVar("Compiled")

_ROOM_FOR_GRAPH = 1 << 20


class _WrittenMeanwhile(Exception):
    """Constants are on the model's own memory, which another thread may write after the key."""


@dataclass(frozen=True)
class Entry:
    """`notes` says, for the report, whether the cache had the program. `keys` gets its key."""

    cache: Cache | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)

    def reader(self) -> Callable[[], np.ndarray | None] | None:
        """A function that gives the compiled program's bytes, if the cache still has them."""
        return functools.partial(self.cache.get, *self.keys) if self.cache and self.keys else None

    def for_size(self, size: int) -> "Entry":
        """Without the cache, if a piece whose weights take `size` bytes there would not fit."""
        if self.cache is None or size + _ROOM_FOR_GRAPH <= self.cache.max_bytes:
            return self
        self.notes["cache"] = "not used: the piece is larger than cache_max_bytes"
        return Entry()

    def load_or_make(
        self,
        program: Program,
        engine: Any,
        load: Callable[[np.ndarray], Compiled],
        make: Callable[[Path | None], Compiled],
    ) -> Compiled:
        """`engine` is its version and settings. `make` also writes to the path, if it gets one."""
        if self.cache is None:
            return make(None)
        key = key_of(itertools.chain([engine], _fingerprint(program)))
        if (stored := self.cache.get(key)) is not None:
            try:
                compiled = load(stored)
            except Exception as error:
                self.cache.reject(key, error)
            else:
                self.notes["cache"], self.keys[:] = "hit", [key]
                return compiled
        self.notes["cache"] = "miss"
        made: list[Compiled] = []

        def write(path: Path) -> None:
            try:
                made.append(make(path))
            except Exception as error:
                made.append(make(None))  # If this fails too, the cache is not to blame.
                raise error if isinstance(error, OSError) else OSError(str(error)) from None
            if key_of(itertools.chain([engine], _fingerprint(program))) != key:
                raise _WrittenMeanwhile

        with contextlib.suppress(_WrittenMeanwhile):
            self.keys[:] = [key] * self.cache.put(key, write)
        return made[0] if made else make(None)


def _fingerprint(program: Program) -> Iterator[Any]:
    yield code_version()
    numbers = {value: number for number, value in enumerate(program.values())}
    for value in numbers:
        settings = {key: setting for key, setting in value.attrs.items() if key != "array"}
        yield value.op, int(value.kind), [numbers[source] for source in value.inputs], settings
        yield value.fixed_sizes
        if value.op == "constant":
            yield digest(value.attrs["array"])
    yield [numbers[result] for result in program.results]
    symbols: dict[Any, int] = {}
    for port in [*(port for _, port in program.inputs()), *program.result_ports]:
        sizes = [
            s if type(s) is int else -symbols.setdefault(s, len(symbols) + 1) for s in port.sizes
        ]
        yield port.carrier, sizes, port.order


@functools.cache
def code_version() -> str:
    """The code that makes models and packs weights, which a version number tracks less well."""
    package = Path(__file__).parents[2]
    patterns = "targets/*/*.py", "ir/**/*.py", "kv_cache/*.py"
    sources = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
