"""A compiled OpenVINO model, and the requests through which threads call it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fxsplit_backend.targets.ir.call import Allocate
from fxsplit_backend.targets.ir.program import Port, Program
from fxsplit_backend.targets.kernels import KernelTime
from fxsplit_backend.targets.openvino.emit import emit
from fxsplit_backend.targets.openvino.engine import PROCESS, core, ov, settings

#: Up to this many elements, copying a tensor is quicker than handing its memory over.
_SMALL = 1 << 14


class OpenVinoSession:
    def __init__(self, program: Program, device: str, config: Mapping[str, Any]) -> None:
        self._input_ports = [port for _, port in program.inputs()]
        self._result_ports = program.result_ports
        self._constants = [value for value in program.values() if value.op == "constant"]
        self._idle: list[_Request] = []
        if PROCESS.is_open:  # Otherwise every call is declined, with the reason.
            with PROCESS:
                PROCESS.adopt(self)
                model, self._origins = emit(program)
                self._compiled = core().compile_model(model, device, settings(device, config))

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        with PROCESS:
            try:
                request = self._idle.pop()
            except IndexError:  # A request serves one thread at a time.
                request = _Request(self._compiled, self._input_ports, self._result_ports)
            request.run(inputs, results, allocate)
            self._idle.append(request)

    def kernel_times(self, call: Callable[[], Any], calls: int) -> list[KernelTime]:
        """OpenVINO's counters are means over all of a request's calls, the slow first one too."""
        call()
        first = self._counters()
        for _ in range(calls):
            call()
        last = self._counters()
        times = []
        for node in self._compiled.get_runtime_model().get_ordered_ops():
            name, info = node.get_friendly_name(), node.get_rt_info()
            seconds = (last.get(name, 0) * (calls + 1) - first.get(name, 0)) / calls
            if seconds > 0:
                times.append(KernelTime(info["layerType"].astype(str), self._nodes(node), seconds))
        return times

    def _counters(self) -> dict[str, float]:
        counters = self._idle[-1].request.get_profiling_info()
        return {counter.node_name: counter.real_time.total_seconds() for counter in counters}

    def _nodes(self, kernel: Any) -> tuple[str, ...]:
        """A kernel that OpenVINO added, such as a change of layout, goes with its input."""
        while True:
            names = kernel.get_rt_info()["originalLayersNames"].astype(str).split(",")
            nodes = [node for name in names for node in self._origins.get(name.split("/")[0], ())]
            if nodes or not kernel.inputs():
                return tuple(dict.fromkeys(nodes))
            kernel = kernel.input_value(0).get_node()


class _Request:
    """Small tensors of a fixed shape go through the request's own memory. The others are shared."""

    def __init__(self, compiled: Any, inputs: list[Port], results: list[Port]) -> None:
        self.request = request = compiled.create_infer_request()
        self._inputs = [_own(request.get_input_tensor, *entry) for entry in enumerate(inputs)]
        self._results = [_own(request.get_output_tensor, *entry) for entry in enumerate(results)]
        self._infer = super(ov.InferRequest, request).infer

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        request = self.request
        for index, (own, array) in enumerate(zip(self._inputs, inputs, strict=True)):
            if own is None:
                request.set_input_tensor(index, ov.Tensor(array, True))
            else:
                own[...] = array
        for index, (own, result) in enumerate(zip(self._results, results, strict=True)):
            if own is None and result is not None:
                request.set_output_tensor(index, ov.Tensor(result, True))
        self._infer({}, True, False)
        for index, (own, result) in enumerate(zip(self._results, results, strict=True)):
            if result is None:
                data = request.get_output_tensor(index).data
                allocate(index, data.shape)[...] = data
            elif own is not None:
                result[...] = own


def _own(tensor_at: Callable[[int], Any], index: int, port: Port) -> np.ndarray | None:
    small = port.is_fixed and math.prod(port.engine_shape) <= _SMALL
    return tensor_at(index).data if small else None
