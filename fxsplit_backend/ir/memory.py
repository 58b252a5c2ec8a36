"""NumPy views of tensors. `Tensor.numpy` would pin the caller's storage and count as a write."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fxsplit_backend import _torch

#: bfloat16 travels as its bits.
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.bool: np.dtype(np.bool_),
    torch.uint8: np.dtype(np.uint8),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
    torch.bfloat16: np.dtype(np.uint16),
    torch.float16: np.dtype(np.float16),
    torch.float32: np.dtype(np.float32),
}

# One buffer over the whole address space makes a view five times cheaper than one buffer each.
_EVERYTHING: Any = (ctypes.c_char * (sys.maxsize - 1)).from_address(1)
_MEMORY = np.frombuffer(_EVERYTHING, np.uint8)


def dense_view(tensor: torch.Tensor, shape: Sequence[int]) -> np.ndarray:
    """The tensor's memory as a C array. The caller keeps the tensor alive."""
    return np.ndarray(shape, NUMPY_DTYPES[tensor.dtype], _MEMORY, _torch.address(tensor) - 1)


def strided_view(tensor: torch.Tensor) -> np.ndarray:
    """The caller keeps the tensor alive."""
    dtype = NUMPY_DTYPES[tensor.dtype]
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, _MEMORY, _torch.address(tensor) - 1, strides)


def trim_heap() -> None:
    """Gives freed memory, such as a compiler's copies of the weights, back to the system."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_uniform(tensor: torch.Tensor, number: float | None = None) -> bool:
    """Whether all its elements have the same bits, or none of them is `number`."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.cpu().contiguous()
    data = ctypes.string_at(_torch.address(tensor), tensor.nbytes) if tensor.numel() else b""
    if data.startswith(data[tensor.element_size() :]):
        return True
    return number is not None and number not in np.frombuffer(data, NUMPY_DTYPES[tensor.dtype])
