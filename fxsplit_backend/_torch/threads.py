"""Restrains the OpenMP threads behind torch's CPU operators, for the calling thread alone.

`set_num_threads` would not do: a thread that first uses torch meanwhile keeps that count.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

#: A library's symbols include those of the libraries that it links, except on Windows.
_LIBRARIES = [
    ctypes.PyDLL(str(path))
    for path in (torch._C.__file__, *Path(torch.__file__).with_name("lib").glob("libiomp5md.dll"))
]
_PAUSE_SOFT = 1
_PROCESS = os.getpid()


def _function(name: str) -> Callable[[int], Any]:
    """A build of torch without OpenMP or MKL has no such threads to restrain."""
    found = (getattr(library, name) for library in _LIBRARIES if hasattr(library, name))
    return next(found, lambda argument: 0)


_set_openmp_threads = _function("omp_set_num_threads")
_set_mkl_threads = _function("MKL_Set_Num_Threads_Local")
_pause = _function("omp_pause_resource_all")


def on_one_thread(function: Callable[..., Any], *args: Any) -> Any:
    count = torch.get_num_threads()  # A thread's first use of torch sets its count, so do that now.
    _set_openmp_threads(1)
    mkl_count = _set_mkl_threads(1)
    try:
        return function(*args)
    finally:
        _set_mkl_threads(mkl_count)
        _set_openmp_threads(count)


def dismiss_threads() -> None:
    """End the workers, which spin for milliseconds after an operator. The next one starts them."""
    if os.getpid() == _PROCESS:  # A forked child would wait for workers that it does not have.
        _pause(_PAUSE_SOFT)
