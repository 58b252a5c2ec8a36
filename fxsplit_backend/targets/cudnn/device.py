"""Handles, plans and execution: the only part of the target that touches the device."""

import collections
import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fxsplit_backend import _torch
from fxsplit_backend.targets.cudnn import frontend
from fxsplit_backend.targets.cudnn.graph import OpGraph
from fxsplit_backend.targets.cudnn.pattern import Unfit


class _Lease:
    """One thread's use of a handle. To destroy one stops the device, so the next thread gets it."""

    def __init__(self, device: torch.device) -> None:
        try:
            self.handle = _idle[device].pop()
        except IndexError:
            self.handle = frontend.load().create_handle()
        weakref.finalize(self, _idle[device].append, self.handle)


_idle: dict[torch.device, list[int]] = collections.defaultdict(list)
_thread = threading.local()


def _handle(device: torch.device) -> int:
    """This thread's handle for `device`, which is current, set to torch's current stream."""
    leases = vars(_thread).setdefault("leases", {})
    if device not in leases:
        leases[device] = _Lease(device)
    handle: int = leases[device].handle
    frontend.load().set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    return handle


class Plan:
    """A graph that is ready to execute, from any thread."""

    def __init__(
        self, graph: OpGraph, device: torch.device, heuristics: Sequence[str], avoid: Sequence[str]
    ) -> None:
        cudnn = frontend.load()
        with torch.cuda.device(device):
            built = frontend.operation_graph(graph, handle=_handle(device))
            built.create_execution_plans([getattr(cudnn.heur_mode, name) for name in heuristics])
            built.deselect_numeric_notes([getattr(cudnn.numerical_note, name) for name in avoid])
            built.check_support()
            built.build_plans()
        self._built, self._device = built, device
        self._workspace_bytes = built.get_workspace_size()
        self._uids = [tensor.uid for tensor in (*graph.inputs, graph.output)]
        self._numbers = {
            n.uid: ctypes.c_float(n.value) for n in graph.numbers if n.value is not None
        }
        self._on_host = {uid: ctypes.addressof(number) for uid, number in self._numbers.items()}

    def __call__(self, memory: Sequence[torch.Tensor]) -> None:
        # Addresses, not tensors: the frontend's `data_ptr()` would count as a write.
        pointers = dict(zip(self._uids, map(_torch.address, memory), strict=True))
        with torch.cuda.device(self._device):
            # torch's allocator reuses this only for work that comes later on the same stream.
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
            self._built.execute(
                pointers | self._on_host, workspace.data_ptr(), handle=_handle(self._device)
            )


def build(graph: OpGraph, device: torch.device, heuristics: tuple[str, ...]) -> Plan:
    """Raises `Unfit` with cuDNN's reason. Equal graphs, as in a model's layers, share a plan."""
    plan = _plan_or_reason(graph, device, heuristics, notes_to_avoid(graph))
    if isinstance(plan, str):
        raise Unfit(plan)
    return plan


@functools.lru_cache(maxsize=1024)
def _plan_or_reason(
    graph: OpGraph, device: torch.device, heuristics: tuple[str, ...], avoid: tuple[str, ...]
) -> Plan | str:
    refusal = frontend.load().cudnnGraphNotSupportedError  # Other errors may pass, or be our fault.
    try:
        return Plan(graph, device, heuristics, avoid)
    except refusal as error:
        return f"cuDNN declines it: {' '.join(str(error).split())[:400]}"


def notes_to_avoid(graph: OpGraph) -> tuple[str, ...]:
    """The kinds of engine that torch's own settings rule out."""
    notes = ["DOWN_CONVERT_INPUTS"]
    if torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic:
        notes.append("NONDETERMINISTIC")
    backends: Any = torch.backends
    settings = {"conv_fprop": backends.cudnn.conv, "matmul": backends.cuda.matmul}
    setting = settings.get(graph.operations[0].kind)
    if graph.output.dtype == torch.float32 and setting and setting.fp32_precision != "tf32":
        notes.append("TENSOR_CORE")
    return tuple(notes)
