"""Writes the files that users save.

A file is written as a draft beside it, which its writer keeps locked. So the next writer in that
folder can tell a draft that a killed process has left, and deletes it.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_DRAFT = ".fxsplit-{}.tmp"
#: Of the folder that may go with a draft.
_FOLDER = ".d"


@contextlib.contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    """The file takes the place of `path` when the block ends well, so no reader sees half of it.

    It keeps the earlier file's mode and owner. A link is followed, and a pipe or a device is
    written to.
    """
    if path.exists() and not path.is_file():
        with _opened_in_place(path) as pipe, tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            shutil.copyfileobj(file, pipe)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = None
    with contextlib.suppress(FileNotFoundError):
        earlier = path.stat()
    with _draft_in(path.parent, 0o666 if earlier is None else 0o600) as (draft, file):
        if earlier is not None:
            _make_like(draft, path, earlier)
        yield file
        file.flush()
        if sys.platform == "win32":  # It renames no open file.
            file.close()
        draft.replace(path)


def write_whole(path: Path, text: str) -> None:
    with writing_whole(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A private temporary folder. If its process is killed, the next one deletes it."""
    with _draft_in(parent, 0o600) as (draft, _):
        (folder := draft.with_suffix(_FOLDER)).mkdir(0o700)
        yield folder


@contextlib.contextmanager
def _draft_in(folder: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    for abandoned in folder.glob(_DRAFT.format("*")):
        with contextlib.suppress(OSError):
            _delete_unless_in_use(abandoned)
    while True:
        draft = folder / _DRAFT.format(uuid.uuid4().hex)
        try:
            with open(draft, "xb", opener=lambda name, how: os.open(name, how, mode)) as file:
                with contextlib.suppress(OSError):  # Where there are no locks, none is deleted.
                    _lock(file, wait=True)
                if draft.exists():  # Otherwise another writer took it for abandoned.
                    yield draft, file
                    return
        finally:
            _delete(draft)


def _lock(file: BinaryIO, *, wait: bool) -> None:
    """Windows needs none, since it deletes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)


def _delete_unless_in_use(draft: Path) -> None:
    if stat.S_ISREG(draft.lstat().st_mode):
        with draft.open("rb") as file:
            _lock(file, wait=False)
            if sys.platform == "win32":
                file.close()
            _delete(draft)


def _delete(draft: Path) -> None:
    draft.unlink(missing_ok=True)
    shutil.rmtree(draft.with_suffix(_FOLDER), ignore_errors=True)


def _make_like(draft: Path, path: Path, earlier: os.stat_result) -> None:
    """If it cannot have the earlier file's group, its own group gets no rights."""
    if sys.platform == "win32":
        return
    for owner, group in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(draft, owner, group)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        shutil.copystat(path, draft)  # With its access control list.
        os.utime(draft)
        if draft.stat().st_gid != earlier.st_gid:
            draft.chmod(stat.S_IMODE(earlier.st_mode) & ~stat.S_IRWXG)


def _opened_in_place(path: Path) -> BinaryIO:
    """A pipe that nobody reads is an error, where `open` would wait for good."""
    if not path.is_fifo():
        return path.open("wb")
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise OSError(error.errno, "No process is reading this pipe", str(path)) from None
        raise
    os.set_blocking(descriptor, True)
    return open(descriptor, "wb")
