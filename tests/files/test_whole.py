"""How the files that users save reach the disk."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from fxsplit_backend.files import whole

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="modes, pipes and signals")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_file_keeps_its_mode_and_its_draft_has_no_looser_one(tmp_path, mode):
    (path := tmp_path / "file").write_text("old")
    path.chmod(mode)
    with whole.writing_whole(path) as file:
        assert not stat.S_IMODE(os.fstat(file.fileno()).st_mode) & ~mode
        file.write(b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_a_file_keeps_its_owner(tmp_path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (path := tmp_path / "file").touch()
    os.chown(path, 1234, 5678)
    whole.write_whole(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_new_file_has_the_usual_mode(tmp_path):
    whole.write_whole(tmp_path / "ours", "")
    (tmp_path / "usual").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_is_followed(tmp_path, exists):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    if exists:
        target.touch(0o600)
    whole.write_whole(link, "new")
    assert link.is_symlink() and target.read_text() == "new"
    assert not exists or stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_is_written_to_or_is_an_error(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(OSError, match="No process is reading"):
        whole.write_whole(path, "new")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with whole.writing_whole(path) as file:
            file.write(b"...")
            file.seek(0)
            file.write(b"new")
        assert reader.read() == b"new" and path.is_fifo()


def test_a_folder_is_an_error(tmp_path):
    with pytest.raises(IsADirectoryError):
        whole.write_whole(tmp_path, "new")


def test_the_next_writer_deletes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    script = f"""
import os, pathlib, runpy
whole, here = runpy.run_path({whole.__file__!r}), pathlib.Path()
with whole["writing_whole"](pathlib.Path("file")), whole["scratch_folder"](here) as folder:
    (folder / "engine").touch()
    os.kill(os.getpid(), 9)
"""
    (path := tmp_path / "file").write_text("old")
    killed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) > 1
    with whole.writing_whole(path) as live, whole.scratch_folder(tmp_path) as folder:
        whole.write_whole(path, "between")
        assert folder.exists()
        live.write(b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"
