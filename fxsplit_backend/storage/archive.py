"""The file that `save` writes: a preamble, arrays that each start a page, and JSON.

The preamble has the format's version, where the JSON starts, the file's length and a checksum of
all that follows. docs/reference/formats.md says what every later release has to read.
"""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from fxsplit_backend.files.cache import Cache, digest, key_of
from fxsplit_backend.files.whole import writing_whole

FORMAT = 3
_MAGIC = b"\x89fxsplit"
_PREAMBLE = struct.Struct("<8sIQQQ")
_PAGE, _CHUNK = 4096, 1 << 20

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
    with writing_whole(path) as file:
        yield (writer := Writer(file))
        writer.finish()


class Archive:
    """Raises ValueError for a file that is not a whole one of ours.

    The file itself is never mapped: writing over it would then crash the process.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._stamp = file, _stamp(file)
        self._memory: np.ndarray | None = None
        preamble = file.read(_PREAMBLE.size)
        if not preamble or not _MAGIC.startswith(preamble[: len(_MAGIC)]):
            raise ValueError("it was not written by fxsplit_backend.save")
        self._preamble = preamble.ljust(_PREAMBLE.size, b"\0")
        _, self.format, start, self._length, self._checksum = _PREAMBLE.unpack(self._preamble)
        if self.format > FORMAT:
            raise ValueError(
                f"it has format {self.format}, from a later fxsplit; this one reads {FORMAT}"
            )
        if (size := self._stamp[0]) < max(self._length, _PREAMBLE.size):
            raise ValueError(f"it is truncated, at {size:,} bytes")
        if not start < self._length == size:
            raise ValueError("it is damaged: its preamble is wrong")
        self._read_whole(len)
        self.header: dict[str, Any] = json.loads(
            self.read((start, "u1", (size - start,))).tobytes()
        )

    def _read_whole(self, write: Callable[[bytes], object]) -> None:
        checksum = xxhash.xxh3_64()
        write(self._preamble)
        self._file.seek(_PREAMBLE.size)
        for start in range(_PREAMBLE.size, self._length, _CHUNK):
            write(chunk := self._file.read(min(_CHUNK, self._length - start)))
            checksum.update(chunk)
        if checksum.intdigest() != self._checksum:
            self._require_unchanged()
            raise ValueError("it is damaged: its checksum is wrong")

    def _require_unchanged(self) -> None:
        if _stamp(self._file) != self._stamp:
            raise ValueError("it was written to while it was being read")

    def read(self, place: Place) -> np.ndarray:
        """A copy of the array, while the file is open."""
        offset, dtype, shape = place
        array = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        self._require_unchanged()
        return array

    def lasting(self, cache: Cache | None) -> Callable[[Place], np.ndarray]:
        """Gives arrays after the file is closed, or gone. They lie in a copy of it in the cache,
        whose memory all processes share, or else in this process's own memory."""

        def write(path: Path) -> None:
            with path.open("wb") as copy:
                self._read_whole(copy.write)

        if self._memory is None and cache is not None:
            key = key_of(["saved model", self._preamble])
            self._memory = cache.shared_copy(key, self._length, write)
        if self._memory is None:
            own = mmap.mmap(-1, self._length, access=mmap.ACCESS_COPY)
            self._read_whole(own.write)
            self._memory = np.frombuffer(own, np.uint8)
        memory = self._memory

        def array(place: Place) -> np.ndarray:
            offset, dtype, shape = place
            size = np.dtype(dtype).itemsize * int(np.prod(shape))
            return memory[offset : offset + size].view(dtype).reshape(shape)

        return array


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
