"""A server that starts a thread for each request."""

import os
import subprocess
import sys

SERVER = """
import threading
import torch

model = torch.nn.Linear(8, 8).eval()

def in_a_thread(work, *args):
    thread = threading.Thread(target=torch.no_grad()(work), args=args)
    thread.start()
    thread.join()

def load():
    global fast
    fast = torch.compile(model, backend="fxsplit", options={"require_full": True})

def serve(rows):
    x = torch.randn(rows, 8)
    torch.testing.assert_close(fast(x), model(x))
    print(rows)

in_a_thread(load)
for rows in (2, 3, 1):
    in_a_thread(serve, rows)
"""


def test_a_model_recompiles_after_the_thread_that_first_traced_it_has_ended():
    environment = {**os.environ, "MALLOC_PERTURB_": "90"}  # glibc overwrites what is freed.
    done = subprocess.run(
        [sys.executable, "-c", SERVER], env=environment, capture_output=True, text=True, timeout=150
    )
    assert (done.returncode, done.stdout.split()) == (0, ["2", "3", "1"]), done.stderr
