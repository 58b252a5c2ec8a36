"""A child of a process whose engine has threads. The other tests give each engine only one."""

import os
import subprocess
import sys

import pytest

FORKS = """
import gc, os, signal, sys, warnings
import torch
import fxsplit_backend as fxsplit
from fxsplit_backend.targets import OnnxRuntime, OpenVINO

torch.set_num_threads(1)  # torch's own threads do not survive a fork either.
target = {
    "openvino": lambda: OpenVINO(config={"INFERENCE_NUM_THREADS": 2}),
    "onnxruntime": lambda: OnnxRuntime(config={"intra_op_num_threads": 2}),
}[sys.argv[1]]()
torch.set_grad_enabled(False)
model, x = torch.nn.Linear(256, 256), torch.randn(512, 256)
fast = torch.compile(model, backend="fxsplit", options={"targets": [target]})
fast(x)
if (child := os.fork()) == 0:
    signal.alarm(30)
    with warnings.catch_warnings(record=True) as caught:
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    print(*(warning.message for warning in caught), flush=True)
    del fast, model
    torch.compiler.reset()
    gc.collect()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_a_forked_child_neither_uses_nor_frees_an_engine_with_threads(engine):
    command = [sys.executable, "-c", FORKS, engine]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "this process was forked after" in done.stdout
