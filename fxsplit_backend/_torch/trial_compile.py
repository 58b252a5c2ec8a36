"""A compiled model for the length of a block, which leaves Dynamo as it found it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import BackendCompilerFailed

from fxsplit_backend._torch import throwaway


@contextlib.contextmanager
def compiled_for_now(
    model: Callable[..., Any], backend: Callable[..., Any]
) -> Iterator[Callable[..., Any]]:
    """The backend's errors are raised unwrapped."""
    if isinstance(model, OptimizedModule):
        model = model._orig_mod
    settings: dict[str, Any] = {"backend": backend}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        settings["isolate_recompiles"] = True
    with throwaway._lock, throwaway._without_history(), throwaway._discarding_entries_of(backend):
        try:
            yield torch.compile(model, **settings)
        except BackendCompilerFailed as failure:
            raise failure.inner_exception from failure.inner_exception.__cause__
