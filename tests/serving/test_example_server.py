import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from fxsplit_backend.cli import main
from tests.serving import checkpoints
from tests.serving.checkpoints import BATCHES

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def ask(tmp_path, file):
    """Of two workers, which start from what `fxsplit build` wrote. Their log has no warning."""
    folder, log = checkpoints.embedder(tmp_path), tmp_path / "log"
    assert main(["build", folder, "-o", str(file)]) == 0

    def request(method, path, body=None):
        connection = HTTPConnection(*listener.getsockname(), timeout=60)
        connection.request(method, path, body)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "embedding_server:app"]
        command += ["--workers", "2", "--timeout-worker-healthcheck", "120"]
        server = subprocess.Popen(
            [*command, "--fd", str(listener.fileno())],
            env={**os.environ, "MODEL": folder, "FXSPLIT_FILE": str(file), "OMP_NUM_THREADS": "1"},
            pass_fds=[listener.fileno()],
            stderr=output,
        )
        try:
            deadline = time.monotonic() + 180
            while (text := log.read_text()).count("startup complete") < 2:
                assert "Traceback" not in text and time.monotonic() < deadline, text
                time.sleep(0.1)
            yield request
        finally:
            server.terminate()
            server.wait(60)
    assert "FxsplitWarning" not in log.read_text()


@pytest.mark.slow
def test_two_workers_serve_mixed_requests_on_the_engine(ask, tmp_path):
    from sentence_transformers import SentenceTransformer

    plain, batches = SentenceTransformer(str(tmp_path / "embedder")), [*BATCHES, ["naïve 猫"]] * 8
    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(lambda b: ask("POST", "/embed", json.dumps(b)), batches))
        counts = {c["worker"]: c for _, c in clients.map(ask, ["GET"] * 200, ["/stats"] * 200)}
    for (status, vectors), batch in zip(answers, batches, strict=True):
        assert status == 200
        np.testing.assert_allclose(vectors, plain.encode(batch), atol=1e-4)
    assert all(worker["engine"] and not worker["host"] for worker in counts.values())
    assert ask("POST", "/embed", "[]") == (200, [])
    assert [ask("POST", "/embed", body)[0] for body in ("[1]", "{", b"\xff")] == [400] * 3
