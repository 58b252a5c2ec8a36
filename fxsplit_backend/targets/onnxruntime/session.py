"""An ONNX Runtime session, and the bindings through which threads call it."""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fxsplit_backend.errors import FxsplitError, warn
from fxsplit_backend.ir.program import Program
from fxsplit_backend.target import KernelTime
from fxsplit_backend.targets.ir_target.cache_entry import Entry
from fxsplit_backend.targets.ir_target.call import Allocate
from fxsplit_backend.targets.onnxruntime import storage
from fxsplit_backend.targets.onnxruntime.emit import OnnxModel
from fxsplit_backend.targets.onnxruntime.engine import PROCESS, onnx, ort, session_options


class OnnxSession:
    def __init__(
        self, program: Program, providers: Sequence[Any], config: Mapping[str, Any], entry: Entry
    ) -> None:
        self._idle: list[Any] = []
        #: Another provider copies an input to its device when that is bound.
        self._reads_in_place = list(providers) == ["CPUExecutionProvider"]
        self._export: np.ndarray | None = None
        self._why_no_export: str | None = None
        if PROCESS.is_open:  # Otherwise every call is declined, with the reason.
            with PROCESS:
                PROCESS.adopt(self)
                self._session = self._compile(program, providers, config, entry)
                self._session._model_bytes = None  # Kept only to fall back to the CPU.
                self._inputs = [declared.name for declared in self._session.get_inputs()]
                self._results = [declared.name for declared in self._session.get_outputs()]

    def _compile(
        self, program: Program, providers: Sequence[Any], config: Mapping[str, Any], entry: Entry
    ) -> Any:
        fixed = all(port.is_fixed for _, port in program.inputs())

        def load(stored: Any) -> Any:
            options = session_options(config, fixed_shapes=fixed)
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            session = _session(storage.read(stored, options), options, providers)
            self._export = stored
            return session

        def optimize(path: Path | None) -> Any:
            model, options = OnnxModel(program), session_options(config, fixed_shapes=fixed)
            self._origins = model.origins
            # ONNX Runtime copies them, and frees those that it has packed.
            weights = [ort.OrtValue.ortvalue_from_numpy(a) for a in model.weights.values()]
            if weights:
                options.add_external_initializers(list(model.weights), weights)
            with contextlib.nullcontext() if path is None else storage.writing(path, options):
                return _session(model.proto.SerializeToString(), options, providers)

        def through(path: Path) -> Any:
            """The session that writes a file keeps its weights both plain and packed, so it is
            dropped for one that maps the file."""
            optimize(path)
            return load(storage.mapped(path))

        def make(path: Path | None) -> Any:
            """ONNX Runtime exports only while it makes a session, so `save` needs a file now."""
            if path is not None:
                return through(path)
            try:
                with storage.scratch_file() as scratch:
                    return through(scratch)
            except Exception as error:
                self._why_no_export = " ".join(str(error).split())
            return optimize(None)  # If this fails too, the file was not to blame.

        # Other providers compile their nodes in ways that a saved model cannot hold.
        if not self._reads_in_place or "optimized_model_filepath" in config:
            return optimize(None)
        entry = entry.for_size(2 * program.size_of("constant"))  # Both plain and packed.
        return entry.load_or_make(program, (ort.__version__, dict(config)), load, make)

    def run(
        self, inputs: list[np.ndarray], results: list[np.ndarray | None], allocate: Allocate
    ) -> None:
        with PROCESS:
            try:
                binding, bound = self._idle.pop()
            except IndexError:  # A binding serves one thread at a time.
                binding, bound = self._session.io_binding(), {}
            for name, array in zip(self._inputs, inputs, strict=True):
                if bound.get(name) is not array:  # A table is the same array on every call.
                    binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
                    bound[name] = array if self._reads_in_place else None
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
            self._idle.append((binding, bound))

    def export(self) -> np.ndarray | None:
        if self._why_no_export is not None:
            warn(
                "An engine of ONNX Runtime is not saved, so a process that loads the file will "
                f"compile it: its temporary file could not be written ({self._why_no_export}). "
                "Set cache_dir or TMPDIR to a folder with room, and compile the model again."
            )
        return self._export

    def kernel_times(self, call: Callable[[], Any], calls: int) -> list[KernelTime]:
        """For a `profiled_session`. The first call, which is slow, is left out."""
        for _ in range(calls + 1):
            call()
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        saved = self._session.get_session_options().optimized_model_filepath
        # A fused kernel gets a new name, and keeps the name of its result.
        results = {n.name: n.output for n in onnx.load(saved, load_external_data=False).graph.node}
        kernels: dict[tuple[str, str], list[int]] = {}
        for event in events:
            if (name := event["name"].removesuffix("_kernel_time")) != event["name"]:
                kernels.setdefault((name, event["args"]["op_name"]), []).append(event["dur"])
        times: list[KernelTime] = []
        for (name, op), microseconds in kernels.items():
            found = re.findall(r"v\d+", " ".join([name, *results.get(name, ())]))
            nodes = [node for value in found for node in self._origins.get(value, ())]
            # A kernel that ONNX Runtime added, such as a change of layout, goes with the last one.
            nodes = nodes or list(times[-1].nodes if times else ())
            seconds = sum(microseconds[1:]) / calls / 1e6
            times.append(KernelTime(op, tuple(dict.fromkeys(nodes)), seconds))
        return times


def _session(model: bytes, options: Any, providers: Sequence[Any]) -> Any:
    """Unasked, ONNX Runtime goes on with the CPU if a provider fails, or its library is missing."""
    session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    for name in (p if isinstance(p, str) else p[0] for p in providers):
        if name not in session.get_providers():
            raise FxsplitError(f"ONNX Runtime could not start its {name}")
    return session


@contextlib.contextmanager
def profiled_session(
    program: Program, providers: Sequence[Any], config: Mapping[str, Any]
) -> Iterator[OnnxSession]:
    with tempfile.TemporaryDirectory() as folder:
        profiling = {
            "enable_profiling": True,
            "profile_file_prefix": str(Path(folder, "kernels")),
            "optimized_model_filepath": str(Path(folder, "model.onnx")),
            "session.optimized_model_external_initializers_file_name": "weights",
        }
        yield OnnxSession(program, providers, {**config, **profiling}, Entry())
