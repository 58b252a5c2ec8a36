"""A serving process, watched from outside."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD and a C compiler"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def watched_python(home, tmp_path_factory):
    """Runs Python with the network refused, as a new user who has opted out of no telemetry."""
    library = tmp_path_factory.mktemp("library") / "no_network.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "no_network.c", "-o", library], check=True)
    names = "PATH", "PYTHONPATH", "OMP_NUM_THREADS"
    kept = {name: os.environ[name] for name in names if name in os.environ}
    environment = {**kept, "HOME": str(home), "LD_PRELOAD": str(library)}
    return lambda *args: subprocess.run(
        [sys.executable, *args], env=environment, capture_output=True, text=True, timeout=150
    )


@pytest.fixture(scope="module")
def server(watched_python):
    return watched_python(HERE / "server.py")


def test_importing_the_package_loads_no_engine(server):
    assert "engines loaded by the import: None" in server.stdout


def test_compiling_and_running_use_no_network(server):
    assert "served by: openvino onnxruntime" in server.stdout, server.stderr
    assert "NETWORK" not in server.stderr


def test_only_the_cache_is_written_to_the_home_folder(server, home):
    """ONNX Runtime's telemetry stores an id there at once, and connects only after some seconds."""
    files = [path for path in home.rglob("*") if path.is_file()]
    assert files and all(path.is_relative_to(home / ".cache/fxsplit") for path in files)


def test_the_watch_sees_a_connection(watched_python):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.socket().connect({listener.getsockname()})"
        assert "NETWORK: connect" in watched_python("-c", code).stderr


def test_the_process_exits_cleanly_while_threads_serve(server):
    assert (server.returncode, server.stderr) == (0, "")
