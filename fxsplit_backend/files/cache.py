"""Compiled pieces and tuning results on disk. Traces lie in a private folder inside it.

An entry is one file: its contents, then a trailer with the format's version, the length and a
checksum. It is written under another name and renamed, so processes never see half of one.
"""

import contextlib
import functools
import hashlib
import os
import platform
import struct
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import platformdirs
import torch
import xxhash

from fxsplit_backend._torch.precompile import artifact_kind
from fxsplit_backend.errors import warn
from fxsplit_backend.files.places import note_place
from fxsplit_backend.files.private import private_folder

DEFAULT_MAX_BYTES = 4 << 30

_TRAILER = struct.Struct("<8sQI")
_FORMAT = b"fxsplit1"
ENTRY, UNFINISHED = ".fxsplit", ".fxsplit-unfinished"
_MAX_ENTRIES = 2000
_CHUNK = 1 << 16
_ABANDONED_SECONDS = 3600

_warned_of: set[tuple[Path, str]] = set()
#: The entries for `torch.compiler.save_cache_artifacts`, and the contents that its counterpart has
#: brought. Those wait for the first cache that is asked for them, since no folder is known before.
_used: dict[str, Path] = {}
_brought: dict[str, bytes] = {}


def _contents(key: str) -> bytes:
    with contextlib.suppress(OSError):  # It may have been evicted since.
        return _used[key].read_bytes()[: -_TRAILER.size]
    return b""


_record_artifact = artifact_kind("fxsplit", _contents, _brought.__setitem__)


def default_folder() -> Path:
    return platformdirs.user_cache_path("fxsplit")


def key_of(parts: Iterable[Any]) -> str:
    """A digest of each part's `repr`, and of this kind of machine."""
    hashed = hashlib.sha256(_machine().encode())
    for part in parts:
        hashed.update(repr(part).encode() + b"\0")
    return hashed.hexdigest()


def digest(array: np.ndarray) -> tuple[Any, ...]:
    """Equal only for arrays with equal contents. It reads at the speed of memory."""
    transposed = array.ndim > 1 and array.T.flags.c_contiguous
    dense = np.ascontiguousarray(array.T if transposed else array)
    return array.dtype.str, array.shape, transposed, xxhash.xxh3_128_digest(dense.data)


@functools.cache
def _machine() -> str:
    """Engines choose their kernels and layouts by the CPU's model and instructions."""
    facts = [platform.machine(), platform.processor(), torch.backends.cpu.get_cpu_capability()]
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        facts += [line for line in lines if line.startswith(("model", "flags", "Features"))]
    return repr(facts)


@dataclass(frozen=True)
class Cache:
    """No failure of the disk is an error: it costs a recompile, and one warning of its kind."""

    folder: Path
    max_bytes: int = DEFAULT_MAX_BYTES

    def get(self, key: str) -> np.ndarray | None:
        """The entry's bytes, mapped into memory."""
        if (contents := _brought.pop(key, None)) and not (self.folder / (key + ENTRY)).exists():
            self.put(key, lambda draft: draft.write_bytes(contents))
        if (data := self._mapped(key)) is not None:
            self._offer(key)
            note_place(data, key)
        return data

    def shared_copy(
        self, key: str, size: int, write: Callable[[Path], object]
    ) -> np.ndarray | None:
        """Of a saved model: one entry that all processes map, and that the first of them writes."""
        if (data := self._mapped(key)) is not None:
            return data
        try:
            if size + _TRAILER.size > self.max_bytes:
                raise OSError("it is larger than cache_max_bytes")
            self._write(key, write, is_copy=True)
        except OSError as error:
            self.warn_once(
                "sharing",
                f"A saved model cannot be copied to the cache in {self.folder} "
                f"({error.strerror or error}), so each process that loads it holds its own "
                f"{size / 1e6:,.0f} MB. To accept that, set cache_dir to None.",
            )
        return self._mapped(key)

    def _mapped(self, key: str) -> np.ndarray | None:
        path = self.folder / (key + ENTRY)
        try:
            with path.open("rb") as file:
                if _trailer(file, file.seek(0, os.SEEK_END) - _TRAILER.size) != file.read():
                    raise ValueError("it is truncated or damaged")
                data = np.memmap(file, np.uint8, "c")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            self.reject(key, error)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data[: -_TRAILER.size]

    def reject(self, key: str, error: Exception) -> None:
        """Drop an entry that cannot be used."""
        with contextlib.suppress(OSError):
            (self.folder / (key + ENTRY)).unlink()
        self.warn_once(
            "reading",
            f"An entry of the cache in {self.folder} cannot be used ({error}), so it is made anew.",
        )

    def put(self, key: str, write: Callable[[Path], object]) -> bool:
        """`write` fills a file, or raises OSError. Returns whether the entry is there."""
        try:
            if self._write(key, write):
                self._offer(key)
                return True
        except OSError as error:
            self.warn_once(
                "writing",
                f"The cache in {self.folder} cannot be written ({error.strerror or error}), so "
                "each process compiles anew. Set cache_dir to another folder, or to None.",
            )
        return False

    def _write(self, key: str, write: Callable[[Path], object], *, is_copy: bool = False) -> bool:
        """Returns whether it fits. A copy is private, and yields to one that has come meanwhile."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry, path = self.folder / (key + ENTRY), self.folder / (uuid.uuid4().hex + UNFINISHED)
        try:
            path.touch(0o600 if is_copy else 0o666, exist_ok=False)
            write(path)
            with path.open("r+b") as file:
                file.write(_trailer(file, path.stat().st_size))
            fits = path.stat().st_size <= self.max_bytes
            if fits and not (is_copy and entry.exists()):
                with _unless_in_use():
                    path.replace(entry)
                self.trim()
            return fits
        finally:
            with contextlib.suppress(OSError):
                path.unlink()

    def _offer(self, key: str) -> None:
        _used[key] = self.folder / (key + ENTRY)
        _record_artifact(key)

    def entries(self, suffix: str = ENTRY) -> list[tuple[Path, os.stat_result]]:
        """The most recently used first. Other files in the folder are never touched."""
        found, paths = [], list(self.folder.glob("*" + suffix))
        if private := private_folder(self.folder):
            with contextlib.suppress(OSError):
                paths += [private.path / name for name in private.names() if name.endswith(suffix)]
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                found.append((path, path.stat()))
        return sorted(found, key=lambda entry: -entry[1].st_mtime_ns)

    def clear(self) -> None:
        for path, _ in self.entries() + self.entries(UNFINISHED):
            _remove(path)

    def trim(self) -> None:
        total = 0
        for count, (path, status) in enumerate(self.entries()):
            total += status.st_size
            if total > self.max_bytes or count >= _MAX_ENTRIES:
                _remove(path)
        for path, status in self.entries(UNFINISHED):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)

    def warn_once(self, kind: str, problem: str) -> None:
        if (self.folder, kind) not in _warned_of:
            _warned_of.add((self.folder, kind))
            warn(problem)


def _unless_in_use() -> contextlib.AbstractContextManager[None]:
    """Windows neither replaces nor deletes a file that a process has open or mapped."""
    return contextlib.suppress(PermissionError)


def _remove(path: Path) -> None:
    with _unless_in_use():
        path.unlink(missing_ok=True)


def _trailer(file: BinaryIO, length: int) -> bytes:
    """For the first `length` bytes. Reading them through a mapping would make them all resident."""
    file.seek(0)
    checksum = 0
    for start in range(0, length, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, length - start)), checksum)
    return _TRAILER.pack(_FORMAT, file.tell(), checksum)
