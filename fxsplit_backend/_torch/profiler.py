"""torch.profiler across threads, and where a call of a compiled model ends."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig
from torch.autograd import profiler as _state


def is_recording() -> bool:
    """Whether torch.profiler is on, whichever thread started it."""
    return _state._is_profiler_enabled


def new_profile(*, all_threads: bool, **settings: Any) -> torch.profiler.profile:
    """One of all threads may be stopped by any of them, but sees no allocations."""
    threads = _ExperimentalConfig(profile_all_threads=all_threads)
    return torch.profiler.profile(experimental_config=threads, **settings)


def after_compiled_call(action: Callable[[], None]) -> bool:
    """Run `action` when the outermost running torch.compile call returns or raises.

    False if this thread is in no such call.
    """
    cleanups = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper":
            cleanups = frame.f_locals.get("cleanups", cleanups)
        frame = frame.f_back
    if cleanups is not None:
        cleanups.append(action)
    return cleanups is not None
