import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", ["openvino", pytest.param("inductor", marks=pytest.mark.slow)])
def test_losses_and_gradients_equal_eagers_under_ddp_on_two_processes(target, tmp_path):
    script = Path(__file__).with_name("ddp_training.py")
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    finished = subprocess.run(
        [sys.executable, script, tmp_path / "store", target],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
