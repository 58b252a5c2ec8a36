"""Quick looks at the values of a call: whether inputs are flat or large, and results finite."""

import ctypes
import math
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from fxsplit_backend import _torch
from fxsplit_backend._torch.threads import on_one_thread
from fxsplit_backend.graph.values import CACHE, is_tensor, is_weight, value_of
from fxsplit_backend.ir.memory import dense_view

#: Of a larger input, this many bytes in the middle are looked at.
_SAMPLE = 1 << 16
#: Up to this many elements, two of NumPy's searches are quicker than one of PyTorch's sums.
_FEW = 1 << 17
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def data_inputs(module: GraphModule) -> list[int]:
    """The positions of the arguments that are dense tensors, and not weights."""
    placeholders = module.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(placeholders) if _has_data(node) and not is_weight(node)]


def has_a_magnitude(node: Node) -> bool:
    """Whether an input's peak is watched. A KV cache's is not: it is too long to read per token."""
    output = node.graph.output_node()
    is_cache = CACHE in node.meta and any(output in user.users for user in node.users)
    return value_of(node).dtype in _FLOATS and not is_cache


def peak_of(tensor: torch.Tensor) -> float:
    """The largest magnitude. In a mask, which holds the lowest float or -inf, that is 0."""
    low, high = ends_of(tensor)
    return 0.0 if high == 0 and low < -1e4 else max(high, -low)


def ends_of(tensor: torch.Tensor) -> tuple[float, float]:
    """The least element and the greatest. Both are NaN if any element is."""
    if (array := _few_floats(tensor)) is not None:
        return array.item(array.argmin()), array.item(array.argmax())
    if not tensor.numel():
        return 0.0, 0.0
    low, high = on_one_thread(torch.aminmax, tensor)
    return low.item(), high.item()


def _few_floats(tensor: torch.Tensor) -> np.ndarray | None:
    count = tensor.numel()
    is_plain = tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    return dense_view(tensor, (count,)) if is_plain and 0 < count <= _FEW else None


def scale_of(tensor: torch.Tensor) -> float:
    """The power of two that a sample of its floats reaches. It is infinite for zeros or NaNs."""
    sample = bytearray(sample_of(tensor))
    peak = peak_of(torch.frombuffer(sample, dtype=tensor.dtype)) if sample else 0.0
    return math.frexp(peak)[1] if 0 < peak < math.inf else math.inf if peak else -math.inf


def _has_data(node: Node) -> bool:
    if not is_tensor(node):
        return False
    tensor = value_of(node)
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def scanned_results(module: GraphModule) -> list[int]:
    """The positions of the results that are searched for NaNs and infinities."""
    results: Any = module.graph.output_node().args[0]
    return [position for position, node in enumerate(results) if _is_scanned(node)]


def _is_scanned(result: Node) -> bool:
    """Floats on the CPU are; reading a GPU's would wait for the device. A KV cache is not, since
    it would be read whole for each token, and its NaNs reach the other results."""
    if not (_has_data(result) and value_of(result).is_cpu and value_of(result).dtype in _FLOATS):
        return False
    extends = result.target is torch.ops.aten.cat.default and len(result.users) > 1
    return not (extends and result.all_input_nodes[0].op == "placeholder")


def total_of(tensor: torch.Tensor) -> float:
    """A number that is finite if all elements are, unless their sum overflows."""
    if (array := _few_floats(tensor)) is not None:
        return float(array.item(array.argmax()) + array.item(array.argmin()))
    return float(on_one_thread(_sum, tensor))


def _sum(tensor: torch.Tensor) -> float:
    return (tensor.float() if tensor.dtype is torch.float16 else tensor).sum().item()


def sample_of(tensor: torch.Tensor) -> bytes:
    """The bytes of a tensor, or those in the middle of a large one."""
    in_place = tensor.is_cpu and (tensor.is_contiguous() or _torch.is_dense(tensor))
    if not in_place:
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    count, size = tensor.numel(), tensor.element_size()
    length = min(count, _SAMPLE // size)
    start = (count - length) // 2
    if not in_place:
        tensor, start = tensor.reshape(-1)[start : start + length].cpu().contiguous(), 0
    address = _torch.address(tensor)  # Autograd's tensors of zeros have none.
    return ctypes.string_at(address + start * size, length * size) if address else b""


def is_flat(tensor: torch.Tensor, sample: bytes) -> bool:
    """Whether its sample repeats one value, or one row, as a layer's result for zeros does."""
    size = tensor.element_size()
    if sample.startswith(sample[size:]):
        return True
    row = size * min(filter((1).__lt__, tensor.stride()), default=0)
    return 0 < row < len(sample) and sample.startswith(sample[row:])
