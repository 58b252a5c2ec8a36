"""A torch.compile that leaves Dynamo as it found it."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import BackendCompilerFailed

from fxsplit_backend._torch.breaks import BreakLog
from fxsplit_backend._torch.dynamo_cache import (
    discard_graphs,
    dropping_weak_references,
    without_history,
)

_lock = threading.RLock()
_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters


@contextlib.contextmanager
def isolated_compile(
    model: Callable[..., Any], backend: Callable[..., Any], dynamic: bool | None = None
) -> Iterator[Callable[..., Any]]:
    """`model` as its first compilation would make it. The backend's errors are raised unwrapped."""
    if isinstance(model, OptimizedModule):
        model = model._orig_mod
    settings: dict[str, Any] = {"backend": backend, "dynamic": dynamic}
    if _CAN_ISOLATE:
        settings["isolate_recompiles"] = True
    with _lock, without_history(), dropping_weak_references():
        log = BreakLog()
        try:
            yield torch.compile(model, **settings)
        except BackendCompilerFailed as failure:
            raise failure.inner_exception from failure.inner_exception.__cause__
        finally:
            tried = {(entry.co_filename, entry.co_firstlineno) for entry in log.compilations()}
            discard_graphs(backend, lambda c: (c.co_filename, c.co_firstlineno) in tried)
