import os
import stat

import pytest

from fxsplit_backend.files.cache import ENTRY, UNFINISHED, Cache
from fxsplit_backend.files.private import private_folder

NAME = "key" + ENTRY


@pytest.fixture
def folder(tmp_path):
    usual = os.umask(0)
    try:
        (made := private_folder(tmp_path)).write(NAME, b"contents", UNFINISHED)
    finally:
        os.umask(usual)
    return made


def test_it_is_private_whatever_the_umask(folder):
    assert folder.names() == [NAME] and folder.read(NAME) == b"contents"
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.path, folder.path / NAME)]
    assert modes == [0o700, 0o600]


def behind_a_link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def as_a_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


def of_another_user(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize("part", [NAME, ""])
@pytest.mark.parametrize(
    "change",
    [lambda p: p.chmod(0o720), lambda p: p.chmod(0o702), behind_a_link, of_another_user],
)
def test_what_another_user_may_have_written_is_not_read(folder, part, change):
    change(folder.path / part)
    with pytest.raises(OSError):
        folder.read(NAME)


@pytest.mark.parametrize(
    "change",
    [
        as_a_pipe,
        lambda p: p.write_bytes(p.read_bytes()[:-1]),
        lambda p: p.write_bytes(p.read_bytes().replace(b"fxtrace1", b"fxtrace2")),
    ],
)
def test_nor_is_what_is_not_a_whole_file_of_this_format(folder, change):
    change(folder.path / NAME)
    with pytest.raises(OSError):
        folder.read(NAME)


def test_a_file_does_not_hold_under_another_name(folder):
    (folder.path / NAME).rename(folder.path / "other")
    with pytest.raises(OSError, match="damaged"):
        folder.read("other")


def test_the_cache_counts_trims_and_clears_it(folder, tmp_path):
    assert [path.name for path, _ in Cache(tmp_path).entries()] == [NAME]
    Cache(tmp_path, max_bytes=4).trim()
    assert not folder.names()
    folder.write(NAME, b"contents", UNFINISHED)
    Cache(tmp_path).clear()
    assert not folder.names()
