"""Keeps torch 2.11 from using a device guard after it is freed.

In a CUDA build that sees no GPU, the first thread that traces makes a stand-in guard for the whole
process, and frees it when it ends. The next trace, in any thread, then crashes.
"""

import threading

import torch


def keep_device_guard_alive() -> None:
    """Have a thread that never ends make the guard. It must run before the first trace."""
    # Unlike `is_available`, `device_count` leaves a GPU usable after a fork.
    if torch.__version__ >= "2.12" or not torch.version.cuda or torch.cuda.device_count():
        return
    made = threading.Event()

    def own() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            made.set()
        threading.Event().wait()

    threading.Thread(target=own, name="fxsplit-device-guard", daemon=True).start()
    made.wait()
