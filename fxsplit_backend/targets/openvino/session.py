"""A compiled OpenVINO model, and the requests through which threads call it."""

import io
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fxsplit_backend.ir.program import Port, Program
from fxsplit_backend.target import KernelTime
from fxsplit_backend.targets.ir_target.cache_entry import Entry
from fxsplit_backend.targets.ir_target.call import Allocate
from fxsplit_backend.targets.openvino import halves, shared
from fxsplit_backend.targets.openvino.emit import OpenVinoModel, stored_type, type_of
from fxsplit_backend.targets.openvino.engine import (
    PROCESS,
    core,
    device_name,
    ov,
    settings,
)

#: Up to this many elements, copying a tensor is quicker than handing its memory over.
_SMALL = 1 << 14


class OpenVinoSession:
    def __init__(
        self, program: Program, device: str, config: Mapping[str, Any], entry: Entry
    ) -> None:
        self._input_ports = [port for _, port in program.inputs()]
        self._result_ports = program.result_ports
        entry = entry.for_size(program.size_of("constant") + shared.packed_size(program))
        shared.fill(program, entry.cache)
        self._shared = [(value.attrs["array"], stored_type(value)) for value in program.shared()]
        self._idle: list[_Request] = []
        self._loaded_from: np.ndarray | None = None
        self._can_export = device.partition(".")[0] in ("CPU", "GPU", "NPU")  # No virtual one can.
        if PROCESS.is_open:  # Otherwise every call is declined, with the reason.
            with PROCESS:
                PROCESS.adopt(self)
                config = settings(device, {**dict(program.settings), **config})
                self._compile(program, device, config, entry)

    def _compile(self, program: Program, device: str, config: dict[str, Any], entry: Entry) -> None:
        def load(stored: np.ndarray) -> Any:
            compiled = core().import_model(ov.Tensor(stored, True), device, config)
            self._loaded_from = stored  # The model points into it.
            return compiled

        def make(path: Path | None) -> Any:
            model = OpenVinoModel(program)
            self._memory, self._origins = model.memory, model.origins
            try:
                compiled = core().compile_model(model.model, device, config)
            except RuntimeError as error:
                if "not enough registers" not in str(error):  # AVX2 has 16, for a fused kernel.
                    raise
                unfused = {**config, "SNIPPETS_MODE": "DISABLE"}
                compiled = core().compile_model(model.model, device, unfused)
            if path is not None:
                _export(compiled, path)
            return compiled

        if not self._can_export:
            entry = Entry()
        if entry.cache is not None and halves.widens_in_the_kernel(program):
            entry = Entry()  # Once loaded, it would hold them in float32.
        engine = ov.get_version(), device, entry.cache and device_name(device), config
        self._compiled = entry.load_or_make(program, engine, load, make)
        for output, port in zip(self._compiled.outputs, self._result_ports, strict=True):
            if not output.partial_shape.compatible(ov.PartialShape(port.engine_shape)):
                raise _misshapen(output.partial_shape, port.engine_shape)

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        with PROCESS:
            try:
                request = self._idle.pop()
            except IndexError:  # A request serves one thread at a time.
                request = _Request(self._compiled, self._input_ports, self._result_ports)
                for index, (array, kind) in enumerate(self._shared, len(self._input_ports)):
                    tensor = ov.Tensor(array, ov.Shape(array.shape), kind)
                    request.request.set_input_tensor(index, tensor)
            request.run(inputs, results, allocate)
            self._idle.append(request)

    def export(self) -> np.ndarray | None:
        """A loaded model gives the bytes that it came from, since a second export may not load."""
        if self._loaded_from is not None or not (self._can_export and PROCESS.is_open):
            return self._loaded_from
        with PROCESS:
            self._compiled.export_model(stream := io.BytesIO())
        return np.frombuffer(stream.getbuffer(), np.uint8)

    def kernel_times(self, call: Callable[[], Any], calls: int) -> list[KernelTime]:
        """OpenVINO's counters are means over all of a request's calls, the slow first one too.

        They are cut to whole microseconds, so a quick kernel may show in the first call alone.
        """
        call()
        first = self._counters()
        for _ in range(calls):
            call()
        last = self._counters()
        times = []
        for node in self._compiled.get_runtime_model().get_ordered_ops():
            name, info = node.get_friendly_name(), node.get_rt_info()
            if first.get(name) or last.get(name):
                seconds = max(last[name] * (calls + 1) - first[name], 0) / calls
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


def _export(compiled: Any, path: Path) -> None:
    """OpenVINO takes only a `BytesIO`, which would hold the weights in memory once more."""
    failures: list[OSError] = []
    with path.open("wb") as file:

        class ToFile(io.BytesIO):
            seek, tell = staticmethod(file.seek), staticmethod(file.tell)

            def write(self, data: Any) -> int:
                try:
                    return file.write(data)
                except OSError as error:  # The C++ stream in between would swallow it.
                    failures.append(error)
                    return len(data)

        compiled.export_model(ToFile())
    if failures:
        raise failures[0]


class _Request:
    """Small tensors of a fixed shape go through the request's own memory. The others are shared."""

    def __init__(self, compiled: Any, inputs: list[Port], results: list[Port]) -> None:
        self.request = request = compiled.create_infer_request()
        self._inputs = [_own(request.get_input_tensor, *entry) for entry in enumerate(inputs)]
        self._results = [_own(request.get_output_tensor, *entry) for entry in enumerate(results)]
        self._types = list(map(type_of, inputs))
        #: A table or a cache's buffer is the same array for many calls, and stays bound.
        self._bound: list[np.ndarray | None] = [None] * len(inputs)
        native: Any = super(ov.InferRequest, request)  # Without the wrapper that converts inputs.
        self._infer = native.infer

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        request = self.request
        for index, (own, array) in enumerate(zip(self._inputs, inputs, strict=True)):
            if own is not None:
                own[...] = array
            elif array is not self._bound[index]:
                tensor = ov.Tensor(array, ov.Shape(array.shape), self._types[index])
                request.set_input_tensor(index, tensor)
                self._bound[index] = array
        bound = {}
        for index, (own, result) in enumerate(zip(self._results, results, strict=True)):
            if own is None and result is not None:
                bound[index] = ov.Tensor(result, True)
                request.set_output_tensor(index, bound[index])
        self._infer({}, True, False)
        for index, (own, result) in enumerate(zip(self._results, results, strict=True)):
            if result is None:
                data = request.get_output_tensor(index).data
                allocate(index, data.shape)[...] = data
            elif own is not None:
                result[...] = own
            elif (shape := bound[index].data.shape) != result.shape:
                raise _misshapen(shape, result.shape)


def _misshapen(compiled: Any, traced: Any) -> RuntimeError:
    return RuntimeError(f"it gives a result of shape {compiled}, and PyTorch one of {traced}")


def _own(tensor_at: Callable[[int], Any], index: int, port: Port) -> np.ndarray | None:
    """The engine may not know that a result's shape is fixed, and then has no memory for it yet."""
    small = port.is_fixed and math.prod(port.engine_shape) <= _SMALL
    array = tensor_at(index).data if small else None
    return array if array is not None and list(array.shape) == port.engine_shape else None
