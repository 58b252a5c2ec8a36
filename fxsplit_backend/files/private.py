"""The cache's folder for traces. Reading one runs code, so only its user may have written it."""

import contextlib
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import xxhash

_FORMAT = b"fxtrace1"


class Untrusted(OSError):
    """Someone other than the user may have written it."""


def private_folder(parent: Path) -> "PrivateFolder | None":
    """None on Windows, where a file's mode does not show who may write to it."""
    if sys.platform == "win32":
        return None
    return PrivateFolder(parent / f"fxsplit-traces-{os.geteuid()}")


class PrivateFolder:
    """Its methods raise OSError. All checks are of what has been opened, and not of its path."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._opened() as folder:
            return sorted(os.listdir(folder))
        return []

    def read(self, name: str) -> bytes:
        with self._opened() as folder:
            # Opening a pipe would wait for its writer.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=folder), "rb") as file:
                if not stat.S_ISREG(_own_status(file.fileno(), "the file").st_mode):
                    raise Untrusted("it is no plain file")
                head, contents = file.read(len(_head(name, b""))), file.read()
        if head != _head(name, contents):
            raise OSError("it is truncated or damaged")
        return contents

    def write(self, name: str, contents: bytes, draft_suffix: str) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(mode=0o700)
        draft, flags = uuid.uuid4().hex + draft_suffix, os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with self._opened() as folder:
            try:
                with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
                    file.writelines([_head(name, contents), contents])
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def lies_in_a_private_one(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(_own_status(self.path.parent, "its folder"))
        return False

    def touch(self, name: str) -> None:
        with self._opened() as folder:
            os.utime(name, dir_fd=folder, follow_symlinks=False)

    def remove(self, name: str) -> None:
        with self._opened() as folder:
            os.unlink(name, dir_fd=folder)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _own_status(folder, "the folder")
            yield folder
        finally:
            os.close(folder)


def _own_status(file: int | Path, what: str) -> os.stat_result:
    status = os.stat(file)
    if status.st_uid != os.geteuid():
        raise Untrusted(f"{what} belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise Untrusted(f"others may write to {what}")
    return status


def _head(name: str, contents: bytes) -> bytes:
    """The checksum covers the name, so that a file does not hold under another key."""
    return _FORMAT + xxhash.xxh3_128_digest(contents, xxhash.xxh3_64_intdigest(name.encode()))
