"""An ONNX Runtime session, and the bindings through which threads call it."""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fxsplit_backend.targets.ir.call import Allocate
from fxsplit_backend.targets.ir.program import Program
from fxsplit_backend.targets.kernels import KernelTime
from fxsplit_backend.targets.onnxruntime.emit import OnnxModel
from fxsplit_backend.targets.onnxruntime.engine import PROCESS, ort, session_options


class OnnxSession:
    def __init__(
        self, program: Program, providers: Sequence[Any], config: Mapping[str, Any]
    ) -> None:
        self._idle: list[Any] = []
        if not PROCESS.is_open:  # Every call is declined, with the reason.
            return
        model = OnnxModel(program)
        self._inputs, self._results = model.input_names, model.result_names
        self._origins = model.origins
        fixed = all(port.is_fixed for _, port in program.inputs())
        with PROCESS:
            PROCESS.adopt(self)
            options = session_options(config, fixed_shapes=fixed)
            # ONNX Runtime copies them, and frees those that it has packed.
            weights = [ort.OrtValue.ortvalue_from_numpy(a) for a in model.weights.values()]
            if weights:
                options.add_external_initializers(list(model.weights), weights)
            self._session = ort.InferenceSession(
                model.proto.SerializeToString(), options, providers
            )
            self._session.disable_fallback()

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        with PROCESS:
            try:
                binding = self._idle.pop()
            except IndexError:  # A binding serves one thread at a time.
                binding = self._session.io_binding()
            for name, array in zip(self._inputs, inputs, strict=True):
                binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            for name, result in zip(self._results, results, strict=True):
                if result is None:
                    binding.bind_output(name)
                else:
                    binding.bind_output(
                        name, "cpu", 0, result.dtype, result.shape, result.ctypes.data
                    )
            self._session.run_with_iobinding(binding)
            if unknown := [index for index, result in enumerate(results) if result is None]:
                made = binding.get_outputs()
                for index in unknown:
                    data = made[index].numpy()
                    allocate(index, data.shape)[...] = data
            self._idle.append(binding)

    def kernel_times(self, call: Callable[[], Any], calls: int) -> list[KernelTime]:
        """For a `profiled_session`. The first call, which is slow, is left out."""
        for _ in range(calls + 1):
            call()
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        kernels: dict[tuple[str, str], list[int]] = {}
        for event in events:
            if event["name"].endswith("_kernel_time"):
                kernels.setdefault((event["name"], event["args"]["op_name"]), []).append(
                    event["dur"]
                )
        times: list[KernelTime] = []
        for (name, op), microseconds in kernels.items():
            nodes = [n for found in re.findall(r"v\d+", name) for n in self._origins.get(found, ())]
            # A kernel that ONNX Runtime added, such as a change of layout, goes with the one before.
            nodes = nodes or list(times[-1].nodes if times else ())
            times.append(
                KernelTime(op, tuple(dict.fromkeys(nodes)), sum(microseconds[1:]) / calls / 1e6)
            )
        return times


@contextlib.contextmanager
def profiled_session(
    program: Program, providers: Sequence[Any], config: Mapping[str, Any]
) -> Iterator[OnnxSession]:
    with tempfile.TemporaryDirectory() as folder:
        profiling = {"enable_profiling": True, "profile_file_prefix": str(Path(folder, "kernels"))}
        yield OnnxSession(program, providers, {**config, **profiling})
