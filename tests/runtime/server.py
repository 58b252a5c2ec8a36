"""A server's whole life: it imports, compiles for both engines, and exits while threads serve."""

import sys
import threading
import time

import torch

import fxsplit_backend as fxsplit

print("engines loaded by the import:", {"openvino", "onnxruntime"} & sys.modules.keys() or None)

model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(2))).eval()
x = torch.randn(512, 256)


@torch.no_grad()
def serve(fast, busy):
    while True:
        fast(x)
        busy.set()


with fxsplit.record() as report:
    for engine in ("openvino", "onnxruntime"):
        fast = torch.compile(
            model, backend="fxsplit", options={"targets": [engine], "progress": False}
        )
        for _ in range(2):
            threading.Thread(
                target=serve, args=(fast, busy := threading.Event()), daemon=True
            ).start()
            busy.wait()
pieces = [piece for graph in report.to_dict()["graphs"] for piece in graph["pieces"]]
print("served by:", *(piece["target"] for piece in pieces if piece["calls"]["engine"]))


class SlowToFree:
    """Draws the shutdown out, so that any thread still inside an engine comes back during it."""

    def __del__(self, sleep=time.sleep):
        sleep(0.3)


sys.slow_to_free = SlowToFree()
