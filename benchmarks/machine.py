"""What the machine is, and the most that it was measured to do."""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from benchmarks import timing


def facts() -> dict[str, str]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    machine = {
        "cpu": f"{cpu} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": str(torch.get_num_threads()),
    }
    for package in ("torch", "openvino", "onnxruntime", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            machine[package] = metadata.version(package)
    return machine


def describe() -> str:
    return ", ".join(f"{key} {value}" for key, value in facts().items())


def read_rate() -> float:
    """Bytes a second, in the best of twenty sums over 512 MB on all threads."""
    data = torch.ones(1 << 27)
    return data.nbytes / min(timing.seconds_of(data.sum) for _ in range(20))


def peak_flops() -> float:
    """FLOPs a second, in the best of many float32 products through NumPy's BLAS."""
    a = np.ones((2048, 2048), np.float32)
    out = np.empty_like(a)
    best = min(timing.seconds_of(lambda: np.matmul(a, a, out=out)) for _ in range(12))
    timing.settle()
    return 2 * len(a) ** 3 / best
