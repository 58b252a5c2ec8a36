"""The file that `save` writes: a preamble, arrays that are mapped where they lie, and JSON.

The preamble has the format's version, where the JSON starts, the file's length and a checksum of
all that follows. Every later release has to read the preamble and the JSON's "models".
"""

import contextlib
import json
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from fxsplit_backend.cache import digest
from fxsplit_backend.saving import draft_of

FORMAT = 1
_MAGIC = b"\x89fxsplit"
_PREAMBLE = struct.Struct("<8sIQQQ")
_PAGE = 4096

#: An array's offset, dtype and shape.
Place = tuple[int, str, tuple[int, ...]]


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self.header: dict[str, Any] = {}
        self._file, self._checksum = file, xxhash.xxh3_64()
        self._places: dict[Any, Place] = {}
        file.seek(_PREAMBLE.size)

    def add(self, array: np.ndarray) -> Place:
        """Equal arrays are written once."""
        if (key := digest(array)) not in self._places:
            self._write(bytes(-self._file.tell() % _PAGE))
            self._places[key] = self._file.tell(), array.dtype.str, array.shape
            self._write(np.ascontiguousarray(array).data)
        return self._places[key]

    def _write(self, data: Any) -> None:
        self._file.write(data)
        self._checksum.update(data)

    def finish(self) -> None:
        start = self._file.tell()
        self._write(json.dumps(self.header).encode())
        numbers = FORMAT, start, self._file.tell(), self._checksum.intdigest()
        self._file.seek(0)
        self._file.write(_PREAMBLE.pack(_MAGIC, *numbers))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Writer]:
    with draft_of(path) as draft, draft.open("wb") as file:
        yield (writer := Writer(file))
        writer.finish()


class Archive:
    """Raises ValueError for a file that is not a whole one of ours."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            preamble = file.read(_PREAMBLE.size)
            if not preamble or not _MAGIC.startswith(preamble[: len(_MAGIC)]):
                raise ValueError("it was not written by fxsplit_backend.save")
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        _, version, start, length, checksum = _PREAMBLE.unpack(
            preamble.ljust(_PREAMBLE.size, b"\0")
        )
        if version > FORMAT:
            raise ValueError(
                f"it has format {version}, from a later fxsplit; this one reads {FORMAT}"
            )
        if len(self._memory) < max(length, _PREAMBLE.size):
            raise ValueError(f"it is truncated, at {len(self._memory):,} bytes")
        if xxhash.xxh3_64_intdigest(memoryview(self._memory)[_PREAMBLE.size :]) != checksum:
            raise ValueError("it is damaged: its checksum is wrong")
        self.header: dict[str, Any] = json.loads(self._memory[start:])

    def array(self, place: Place) -> np.ndarray:
        """Processes that map one file share this memory."""
        offset, dtype, shape = place
        return np.ndarray(shape, dtype, self._memory, offset)
