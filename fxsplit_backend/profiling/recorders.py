"""The profilers that a session starts and stops, and the files that they leave."""

import bisect
import contextlib
import json
import math
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.autograd import DeviceType

from fxsplit_backend._torch.profiler import is_recording, new_profile
from fxsplit_backend.errors import FxsplitError
from fxsplit_backend.options.profiler import ProfilerSettings

#: The range around each call of a compiled graph while a session is open.
GRAPH_RANGE = "fxsplit graph"


class CudaRecorder:
    """The calls that `nsys profile --capture-range=cudaProfilerApi` waits for."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise FxsplitError(
                "profiler 'cuda' needs a GPU, and PyTorch finds no CUDA device. Use profiler "
                "'torch', or run Nsight Systems with no capture range: NVTX ranges need no GPU."
            )

    def start(self) -> None:
        torch.cuda.profiler.start()

    def sees_this_thread(self) -> bool:
        return True

    def stop(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The last iteration's kernels belong in the capture.
        torch.cuda.profiler.stop()

    def discard(self) -> None:
        """A forked child cannot use its parent's CUDA context, so it has nothing to stop."""


class TorchRecorder:
    def __init__(self, config: ProfilerSettings) -> None:
        self._config = config
        self._only_thread: threading.Thread | None = None
        import fsspec

        try:
            self._files, self._folder = fsspec.url_to_fs(config.torch_profiler_dir)
            self._files.makedirs(self._folder, exist_ok=True)
            probe = f"{self._folder}/.{_unique_name()}"
            self._files.pipe_file(probe, b"")
            self._files.rm_file(probe)
        except Exception as error:  # Each of fsspec's stores has errors of its own.
            raise FxsplitError(
                f"torch_profiler_dir {config.torch_profiler_dir} cannot be written: {error}"
            ) from error

    def start(self) -> None:
        if is_recording():
            raise FxsplitError("torch.profiler is already recording, and only one can at a time")
        if self._config.torch_profiler_with_memory:
            self._only_thread = threading.current_thread()
        self._profile = new_profile(
            all_threads=self._only_thread is None,
            with_stack=self._config.torch_profiler_with_stack,
            with_flops=self._config.torch_profiler_with_flops,
            record_shapes=self._config.torch_profiler_record_shapes,
            profile_memory=self._config.torch_profiler_with_memory,
        )
        self._profile.start()

    def sees_this_thread(self) -> bool:
        return self._only_thread in (None, threading.current_thread())

    def stop(self) -> None:
        if not self.sees_this_thread():
            raise FxsplitError(
                "with torch_profiler_with_memory, only the thread that started the profiler can "
                "stop it; set max_iterations, and it will"
            )
        self._profile.stop()
        name = _unique_name()
        suffix = ".gz" if self._config.torch_profiler_use_gzip else ""
        with self._created(f"{name}.pt.trace.json{suffix}") as file:
            if self._config.ignore_frontend:
                trace = trace_of(self._profile)
                trace["traceEvents"] = _without_frontend(trace["traceEvents"])
                file.write(json.dumps(trace).encode())
            else:
                with _exported(self._profile) as path, path.open("rb") as exported:
                    shutil.copyfileobj(exported, file)
        if self._config.torch_profiler_dump_cuda_time_total:
            with self._created(f"{name}.summary.txt") as file:
                file.write(self._summary().encode())

    def discard(self) -> None:
        if self.sees_this_thread():
            self._profile.stop()

    def _summary(self) -> str:
        events = self._profile.events()
        if self._config.ignore_frontend:
            inside = _covered_by(
                (e.thread, e.time_range.start, e.time_range.end)
                for e in events
                if e.name == GRAPH_RANGE
            )
            events[:] = [
                e
                for e in events
                if e.device_type != DeviceType.CPU or inside(e.thread, e.time_range.start)
            ]
        order = "self_cuda_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        return str(events.key_averages().table(sort_by=order, row_limit=100))

    @contextlib.contextmanager
    def _created(self, name: str) -> Iterator[BinaryIO]:
        path = f"{self._folder}/{name}"
        try:
            self._files.makedirs(self._folder, exist_ok=True)
            with self._files.open(path, "wb", compression="infer") as file:
                yield file
        except Exception as error:
            raise FxsplitError(f"{path} cannot be written: {error}") from error


def trace_of(profile: torch.profiler.profile) -> dict[str, Any]:
    """A stopped profile in the Chrome trace format, which Perfetto opens."""
    with _exported(profile) as path:
        trace: dict[str, Any] = json.loads(path.read_text("utf-8", "replace"), strict=False)
    trace.pop("traceName", None)  # The temporary file's path.
    return trace


@contextlib.contextmanager
def _exported(profile: torch.profiler.profile) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        yield path


def _unique_name() -> str:
    """Containers can share both a host name and a process id, hence the random part."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = f"rank{torch.distributed.get_rank()}_" if distributed else ""
    when = time.strftime("%Y%m%d-%H%M%S")
    return f"{rank}{socket.gethostname()}_{os.getpid()}.{when}-{uuid.uuid4().hex[:8]}"


def _without_frontend(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drops the host's events outside the graphs, and those of the device that they launched."""
    inside = _covered_by(
        (e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e.get("name") == GRAPH_RANGE
    )
    kept = {id(e) for e in events if e["ph"] == "M" or inside(e.get("tid"), e.get("ts", 0))}
    launches = {_launch(e) for e in events if id(e) in kept} - {None}
    return [e for e in events if id(e) in kept or _launch(e) in launches]


def _launch(event: dict[str, Any]) -> int | None:
    """The number that a launch, its kernel and the arrow between them share."""
    return event["id"] if event.get("cat") == "ac2g" else event.get("args", {}).get("correlation")


def _covered_by(
    spans: Iterable[tuple[Hashable, float, float]],
) -> Callable[[Hashable, float], bool]:
    """Whether a moment on a thread lies in one of the spans: (thread, start, end)."""
    by_thread: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)
    for thread, start, end in sorted(spans, key=lambda span: span[1]):
        if not by_thread[thread] or end > by_thread[thread][-1][1]:
            by_thread[thread].append((start, end))

    def covered(thread: Hashable, moment: float) -> bool:
        index = bisect.bisect(by_thread[thread], (moment, math.inf))
        return index > 0 and moment <= by_thread[thread][index - 1][1]

    return covered
