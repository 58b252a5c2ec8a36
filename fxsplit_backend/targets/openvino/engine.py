"""Imports OpenVINO with its telemetry off, and holds its one `Core`."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fxsplit_backend.errors import nearest
from fxsplit_backend.locks import ForkSafeLock
from fxsplit_backend.targets.ir_target.process import EngineProcess, default_in_environment
from fxsplit_backend.targets.threads import engine_threads


def _import_openvino() -> Any:
    """Importing it sends a usage event, unless its telemetry package seems to be missing."""
    blocked = "openvino_telemetry" not in sys.modules
    if blocked:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise ImportError("the openvino target needs OpenVINO: pip install openvino") from error
    finally:
        if blocked:
            del sys.modules["openvino_telemetry"]
    return openvino


ov = _import_openvino()
PROCESS = EngineProcess("OpenVINO")

_VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")
_starting = ForkSafeLock()


def core() -> Any:
    with _starting():
        return _core()


@functools.cache
def _core() -> Any:
    return ov.Core()


def start_cpu() -> int:
    """Before any model is compiled for it. Returns how many threads OpenVINO would choose."""
    with _starting():
        return _start_cpu()


@functools.cache
def _start_cpu() -> int:
    """Runs a tiny model, since a process's first inferences can deadlock if they overlap.

    The oneDNN inside OpenVINO would also keep 1,024 kernels, over 100 MB, that outlive their
    models. It reads the size of that cache for its first kernel. Each model has a cache of its own.
    """
    x = ov.opset15.parameter([2, 2], ov.Type.f32)
    model = ov.Model([ov.opset15.softmax(x, 0)], [x])
    device_name("CPU")  # Loads the plug-in, so that the variable is set only for a moment.
    with default_in_environment("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0"):
        config = {**_SETTINGS, **_CPU_SETTINGS, "SNIPPETS_MODE": "DISABLE"}
        compiled = core().compile_model(model, "CPU", config)
    compiled(np.zeros((2, 2), np.float32))
    return int(compiled.get_property("INFERENCE_NUM_THREADS"))


def describe() -> str:
    return (
        f"OpenVINO {ov.get_version().split('-')[0]}; devices: {', '.join(core().available_devices)}"
    )


def device_name(device: str) -> str:
    return str(core().get_property(device, "FULL_DEVICE_NAME"))


def has_instructions(device: str, precision: str) -> bool:
    if device.partition(":")[0] in _VIRTUAL_DEVICES:
        return False
    capability = {"bf16": "BF16", "f16": "FP16"}[precision]
    return capability in core().get_property(device, "OPTIMIZATION_CAPABILITIES")


def check_settings(device: str, config: Mapping[str, Any]) -> None:
    if device == "CPU" and not config:
        return  # Listing devices loads every plug-in.
    present = core().available_devices
    family, _, parts = str(device).partition(":")
    names = [name for name in parts.split(",") if name] if family in _VIRTUAL_DEVICES else [device]
    for name in names:
        if not any(name in (found, found.partition(".")[0]) for found in present):
            raise ValueError(f"OpenVINO has no device {name!r} here; it has {', '.join(present)}")
    if family not in _VIRTUAL_DEVICES:
        known = [*core().get_property(device, "SUPPORTED_PROPERTIES"), *_HIDDEN_PROPERTIES]
        for key in config:
            if key not in known:
                raise ValueError(
                    f"OpenVINO's {device} has no property {key!r}.{nearest(key, known)}"
                )


_HIDDEN_PROPERTIES = ("CPU_RUNTIME_CACHE_CAPACITY", "SNIPPETS_MODE", "CACHE_DIR", "CACHE_MODE")


_SETTINGS = {"PERFORMANCE_HINT": "LATENCY", "EXECUTION_MODE_HINT": "ACCURACY"}
_CPU_SETTINGS = {
    # The default is bf16 or f16 where the CPU has it.
    "INFERENCE_PRECISION_HINT": "f32",
    # Pinned threads of several processes would all choose the same cores.
    "ENABLE_CPU_PINNING": False,
    # Kernels are kept for each shape, by default without a useful bound.
    "CPU_RUNTIME_CACHE_CAPACITY": 1000,
}


def settings(device: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The user's properties over ours. For the CPU, this starts it.

    OpenVINO keeps to one socket and to performance cores, so our count is only a ceiling.
    """
    if device != "CPU":
        return {**_SETTINGS, **config}
    count = engine_threads()
    threads = {"INFERENCE_NUM_THREADS": count} if count < start_cpu() else {}
    return {**_SETTINGS, **_CPU_SETTINGS, **threads, **config}
