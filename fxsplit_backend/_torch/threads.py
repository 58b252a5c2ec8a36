"""Restrains the OpenMP threads behind torch's CPU operators, for the calling thread alone.

`set_num_threads` would not do: a thread that first uses torch meanwhile keeps that count.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

#: A library's symbols include those of the libraries that it links, except on Windows.
_LIBRARIES = [
    ctypes.PyDLL(str(path))
    for path in (torch._C.__file__, *Path(torch.__file__).with_name("lib").glob("libiomp5md.dll"))
]
_PAUSE_SOFT = 1
_PROCESS = os.getpid()


def _function(name: str) -> Callable[..., Any]:
    """A build of torch without OpenMP or MKL has no such threads to restrain."""
    found = (getattr(library, name) for library in _LIBRARIES if hasattr(library, name))
    return next(found, lambda *arguments: 0)


_set_openmp_threads = _function("omp_set_num_threads")
_set_mkl_threads = _function("MKL_Set_Num_Threads_Local")
_pause = _function("omp_pause_resource_all")
_default_count = _function("_ZN2at27intraop_default_num_threadsEv")
_HAS_MKL = any(hasattr(library, "MKL_Set_Num_Threads_Local") for library in _LIBRARIES)


def on_one_thread(function: Callable[..., Any], *args: Any) -> Any:
    return on_threads(1, function, *args)


def keep_process_to_one_thread() -> None:
    """For a forked child, where OpenMP would wait for workers that it does not have."""
    torch.set_num_threads(1)


def on_threads(count: int, function: Callable[..., Result], *args: Any) -> Result:
    usual = torch.get_num_threads()  # A thread's first use of torch sets its count, so do that now.
    _set_openmp_threads(count)
    mkl_count = _set_mkl_threads(count)
    try:
        return function(*args)
    finally:
        _set_mkl_threads(mkl_count)
        _set_openmp_threads(usual)


def is_count_set() -> bool:
    """Whether this thread's count comes from torch's `set_num_threads`.

    That gives each thread its own count for MKL. Without MKL, only a number that differs from
    torch's default shows.
    """
    count = torch.get_num_threads()
    if not _HAS_MKL:
        return bool(count != _default_count())
    _set_mkl_threads(mkl_count := _set_mkl_threads(0))
    return bool(mkl_count)


def in_a_new_thread(count: Callable[[], int]) -> int:
    """Only a new thread is sure to have the process's latest count, and no limit of its own."""
    found: list[int] = []
    thread = threading.Thread(target=lambda: found.append(count()), name="fxsplit-count")
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it exits.
        return count()
    thread.join()
    return found[0]


def dismiss_threads() -> None:
    """End the workers, which spin for milliseconds after an operator. The next one starts them."""
    if os.getpid() == _PROCESS:  # A forked child would wait for workers that it does not have.
        _pause(_PAUSE_SOFT)
