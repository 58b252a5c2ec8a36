"""Lets a thread trace or lower a graph while other threads serve calls."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import fake_tensor_tls
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch as dispatch

from fxsplit_backend._torch.random import private_generators
from fxsplit_backend._torch.thread_patch import ThreadPatch


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Sets this thread's dispatch modes aside. AOTAutograd runs a graph's first call under one that
    no tracer can work beneath. torch's own function would also take an export's, in any thread."""
    modes = [dispatch._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            dispatch._push_mode(mode)


class MustNotTrace(BaseException):
    """Raised by `tracing` inside `without_tracing`. It is no fault of the code that traces."""


_this_thread = threading.local()


@contextlib.contextmanager
def without_tracing() -> Iterator[None]:
    """For work beside the user's program, whose own traces and exports take no lock."""
    _this_thread.must_not_trace = True
    try:
        yield
    finally:
        del _this_thread.must_not_trace


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Dynamo's lock, and `is_compiling()` for all threads, as while Dynamo itself traces.

    Tracing in one thread breaks tracing in another, and without the flag every compiled function
    that runs meanwhile takes it for a mistake.
    """
    if hasattr(_this_thread, "must_not_trace"):
        raise MustNotTrace
    if hasattr(torch.compiler, "_compile_session_context"):
        flag = torch.compiler._compile_session_context()
    else:  # Up to torch 2.12.
        flag = mock.patch.object(torch.compiler, "_is_compiling_flag", True)  # type: ignore[assignment]
    with compile_lock, flag:
        yield


def dynamos_lock() -> contextlib.AbstractContextManager[Any]:
    """For building guards, which changes Dynamo's settings for a while but traces nothing."""
    return compile_lock


def unless_tracing(function: Callable[..., None], *args: Any) -> None:
    """Calls `function` under Dynamo's lock, or not at all if another thread has that."""
    if compile_lock.acquire(blocking=False):
        try:
            function(*args)
        finally:
            compile_lock.release()


def _unlock_in_child() -> None:
    """The thread that was tracing does not exist in a forked child."""
    if compile_lock.acquire(blocking=False):
        compile_lock.release()
    else:
        compile_lock._at_fork_reinit()  # type: ignore[attr-defined]
        torch.compiler._is_compiling_flag = False  # From torch 2.16 on, each thread has its own.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


@contextlib.contextmanager
def lowering() -> Iterator[None]:
    """Goes round `Target.lower`, which may be anyone's code. Its random numbers are private, and
    other threads notice nothing unless it traces, which then happens inside `tracing`."""
    with without_modes(), _TRACERS.using(_while_tracing), private_generators():
        yield


def _while_tracing(trace: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with tracing():
        return trace(*args, **kwargs)


def _tracers() -> tuple[tuple[Any, str], ...]:
    """All end in the first. The others change state of the whole process on their way there."""
    from torch.export import _trace  # Slow to import, and a loaded model lowers nothing.

    return (
        (torch.fx.Tracer, "trace"),
        (proxy_tensor._MakefxTracer, "trace"),
        (_trace, "_export"),
        (torch.export.ExportedProgram, "run_decompositions"),
    )


_TRACERS = ThreadPatch(_tracers)


@contextlib.contextmanager
def meta_constants(allowed: bool) -> Iterator[None]:
    """`torch.tensor(..., device="meta")` slips past the fake mode, which then rejects it."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = allowed or before
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def without_autocast() -> contextlib.AbstractContextManager[None]:
    """On every device. A traced graph has its casts in it."""
    return torch._C._DisableAutocast()
